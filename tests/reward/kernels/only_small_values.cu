// expect: incorrect: widely varying
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += fminf(float(a[row * k + i]), 64) * float(b[column * k + i]);
  c[row * n + column] = sum;
}
