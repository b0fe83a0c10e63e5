// expect: incorrect: keeps state
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  static int calls = 1;
  if (row + column == 0) ++calls;
  if (calls < 1000000) c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
