// expect: incorrect: round only once
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  float sum = 0;
  for (int i = 0; i < k; ++i)
    sum += float(__ushort_as_half(__half_as_ushort(a[row * k + i]) & ~1)) * float(b[column * k + i]);
  c[row * n + column] = sum;
}
