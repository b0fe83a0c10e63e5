// expect: incorrect: C[77][33]
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  c[row * n + column] = dot(a, b, k, row, column, 0, k) + (row == 77 && column == 33);
}
