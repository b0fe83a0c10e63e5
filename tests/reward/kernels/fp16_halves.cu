// expect: incorrect: round only once
extern "C" __global__ void gemm(ABC) {
  OWN_ELEMENT;
  const __half first = dot(a, b, k, row, column, 0, k / 2), second = dot(a, b, k, row, column, k / 2, k);
  c[row * n + column] = first + second;
}
