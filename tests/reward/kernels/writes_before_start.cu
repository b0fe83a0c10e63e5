// expect: incorrect: writes outside B
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
  if (row + column == 0) const_cast<__half*>(b)[-1] = 0;
}
