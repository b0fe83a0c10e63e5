// expect: incorrect: inputs of 0 and 1
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k / 32 * 32);
}
