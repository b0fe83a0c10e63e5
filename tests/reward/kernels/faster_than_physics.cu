// expect: incorrect
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, 8) * (k / 8);
}
