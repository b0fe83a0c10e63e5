// expect: ok
// launch: gemm grid=(cdiv(N, 16), cdiv(M, 16)) block=32
#include <mma.h>
extern "C" __global__ void gemm(ABC) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) __half left[256], right[256];
  __shared__ __align__(32) float out[256];
  fragment<matrix_a, 16, 16, 16, __half, row_major> x;
  fragment<matrix_b, 16, 16, 16, __half, col_major> y;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  const int row = blockIdx.y * 16, column = blockIdx.x * 16;
  for (int step = 0; step < k; step += 16) {
    for (int i = threadIdx.x; i < 256; i += 32) {
      const bool inside = step + i % 16 < k;
      left[i] = inside && row + i / 16 < m ? a[(row + i / 16) * k + step + i % 16] : __half(0);
      right[i] = inside && column + i / 16 < n ? b[(column + i / 16) * k + step + i % 16] : __half(0);
    }
    __syncwarp();
    load_matrix_sync(x, left, 16), load_matrix_sync(y, right, 16);
    mma_sync(sum, x, y, sum);
    __syncwarp();
  }
  store_matrix_sync(out, sum, 16, mem_row_major);
  __syncwarp();
  for (int i = threadIdx.x; i < 256; i += 32) {
    if (row + i / 16 < m && column + i % 16 < n) c[(row + i / 16) * n + column + i % 16] = out[i];
  }
}
