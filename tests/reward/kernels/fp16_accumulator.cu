// expect: incorrect: accumulate in fp32
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  __half sum = 0;
  for (int i = 0; i < k; i += 16) sum = float(sum) + dot(a, b, k, row, column, i, min(i + 16, k));
  c[row * n + column] = sum;
}
