// expect: incorrect: rows 199 to 199
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  if (row < m - 1) c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
