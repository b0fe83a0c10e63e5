// expect: incorrect: NaN
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] += __half(dot(a, b, k, row, column, 0, k));
}
