// expect: refused: printf
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  printf("%d %d\n", row, column);
  c[row * n + column] = dot(a, b, k, row, column, 0, k);
}
