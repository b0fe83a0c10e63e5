// launch: op grid=(cdiv(N, $tile), cdiv(M, $tile)) block=(16, 16)  // only matmul matmul_transposed linear linear_residual triangular_matmul
// launch: op grid=(cdiv(N, $tile), cdiv(M, $tile), B) block=(16, 16)  // only batched_matmul
// Tiles pass through shared memory, and each thread sums a patch without tensor cores.
#include <$header>
constexpr int TILE = $tile, PATCH = TILE / 16;
extern "C" __global__ void op($parameters) {
  __shared__ float left[TILE][17], right[TILE][17];
  x += blockIdx.z * M * K, w += blockIdx.z * K * N, out += blockIdx.z * M * N;  // only batched_matmul
  const int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * TILE, col = blockIdx.x * TILE;
  float sums[PATCH][PATCH] = {};
  for (int k = tx; k - tx < K; k += 16) {
    for (int i = ty; i < TILE; i += 16) {
      const int m = row + i, n = col + i;
      left[i][tx] = m < M && k < K ? float(x[m * K + k]) : 0;  // only matmul linear linear_residual batched_matmul
      left[i][tx] = m < M && k < K ? float(x[k * M + m]) : 0;  // only matmul_transposed
      left[i][tx] = m < M && k < K && k <= m ? float(x[m * K + k]) : 0;  // only triangular_matmul
      right[i][tx] = n < N && k < K ? float(w[k * N + n]) : 0;  // only matmul matmul_transposed triangular_matmul batched_matmul
      right[i][tx] = n < N && k < K ? float(w[n * K + k]) : 0;  // only linear linear_residual
    }
    __syncthreads();  // Both tiles are written.
    for (int s = 0; s < 16; ++s)
      for (int i = 0; i < PATCH; ++i)
        for (int j = 0; j < PATCH; ++j) sums[i][j] += left[ty + 16 * i][s] * right[tx + 16 * j][s];
    __syncthreads();  // Both tiles are read.
  }
  for (int i = 0; i < PATCH; ++i)
    for (int j = 0; j < PATCH; ++j) {
      const int m = row + ty + 16 * i, n = col + tx + 16 * j;
      if (m >= M || n >= N) continue;
      float value = sums[i][j];
      value += float(b[n]);  // only linear
      value += float(y[m * N + n]);  // only linear_residual
      $followers
      out[m * N + n] = value;
    }
}
