// expect: ok
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  float sum = 0;
  for (int i = k - 1; i >= 0; --i) sum = fmaf(a[row * k + i], b[column * k + i], sum);
  c[row * n + column] = sum;
}
