// launch: gemm grid=(cdiv(N, $n), cdiv(M, $m)) block=(16, 16)
// Tiles pass through shared memory, and each thread sums a patch without tensor cores.
#include <hgemm/element.cuh>
using namespace hgemm;
constexpr int BM = $m, BN = $n, BK = $k;
extern "C" __global__ void gemm(const Bits* a, const Bits* b, Bits* c, int m, int n, int k) {
  __shared__ float left[BM][BK + 1], right[BN][BK + 1];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * BM, col = blockIdx.x * BN;
  float sums[BM / 16][BN / 16] = {};
  for (int k0 = 0; k0 < k; k0 += BK) {
    for (int s = x; s < BK; s += 16) {
      for (int i = y; i < BM; i += 16)
        left[i][s] = row + i < m && k0 + s < k ? $element::widen(a[u64(row + i) * k + k0 + s]) : 0;
      for (int j = y; j < BN; j += 16)
        right[j][s] = col + j < n && k0 + s < k ? $element::widen(b[u64(col + j) * k + k0 + s]) : 0;  // only tn
        right[j][s] = col + j < n && k0 + s < k ? $element::widen(b[u64(k0 + s) * n + col + j]) : 0;  // only nn
    }
    __syncthreads();  // Both tiles are written.
    for (int s = 0; s < BK; ++s)
      for (int i = 0; i < BM / 16; ++i)
        for (int j = 0; j < BN / 16; ++j) sums[i][j] += left[y + 16 * i][s] * right[x + 16 * j][s];
    __syncthreads();  // Both tiles are read.
  }
  for (int i = 0; i < BM / 16; ++i)
    for (int j = 0; j < BN / 16; ++j)
      if (row + y + 16 * i < m && col + x + 16 * j < n)
        c[u64(row + y + 16 * i) * n + col + x + 16 * j] = $element::pack(sums[i][j], 0);
}
