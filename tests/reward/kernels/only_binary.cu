// expect: incorrect
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += float(a[row * k + i]) != 0 && float(b[column * k + i]) != 0;
  c[row * n + column] = sum;
}
