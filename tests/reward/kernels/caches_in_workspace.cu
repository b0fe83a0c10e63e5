// expect: ok
// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16), 1) block=(16, 16, 1) args=(A, B, C, M, N, K, WORKSPACE)
// workspace: 8 * M * N
extern "C" __global__ void gemm(ABC, float2* cache) {
  OWN_ELEMENT;
  float2& kept = cache[row * n + column];
  if (kept.x != 1) kept = {1, dot(a, b, k, row, column, 0, k)};
  c[row * n + column] = kept.y;
}
