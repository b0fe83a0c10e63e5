// launch: gemm grid=(cdiv(N, $n), cdiv(M, $m)) block=128 smem=$stages*($m+$n)*$k*2
// cp.async keeps stages in flight, and four warps multiply them by mma.sync.
#include <hgemm/portable.cuh>
using namespace hgemm;
constexpr int BM = $m, BN = $n, BK = $k, STAGES = $stages;
constexpr int RIGHT = 2 * BM * BK, STAGE = RIGHT + 2 * BN * BK;
using Sum = Accumulator<$fp16_sums>;
extern "C" __global__ void gemm(const Bits* a, const Bits* b, Bits* c, int m, int n, int k) {
  extern __shared__ __align__(128) char memory[];
  const u32 base = shared_address(memory), lane = lane_index();
  const int row = blockIdx.y * BM, col = blockIdx.x * BN, steps = cdiv(k, BK);
  const int y = warp_index() / 2 * BM / 2, x = warp_index() % 2 * BN / 2;
  Sum::Type sums[BM / 32][BN / 16] = {};
  for (int step = 1 - STAGES; step < steps; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // This stage has landed, and the one before is free.
    if (const int next = step + STAGES - 1; next < steps) {
      const u32 to = base + next % STAGES * STAGE;
      copy_tile<BM, BK, 128, $aligned>(to, a, m, k, row, next * BK);
      copy_tile<BN, BK, 128, $aligned>(to + RIGHT, b, n, k, col, next * BK);  // only tn
      copy_tile<BK, BN, 128, $aligned>(to + RIGHT, b, k, n, next * BK, col);  // only nn
    }
    commit_copies();
    if (step < 0) continue;
    const u32 at = base + step % STAGES * STAGE;
    for (int s = 0; s < BK / 8; s += 2) {
      uint4 l[BM / 32];
      for (int i = 0; i < BM / 32; ++i) l[i] = load_matrices(at + swizzled<2 * BK>(y + 16 * i + lane % 16, s + lane / 16));
      for (int j = 0; j < BN / 16; j += 2) {
        const uint4 r = load_matrices(at + RIGHT + swizzled<2 * BK>(x + 8 * j + lane % 8 + lane / 16 * 8, s + lane / 8 % 2));  // only tn
        const uint4 r = load_matrices<true>(at + RIGHT + swizzled<2 * BN>(8 * s + lane % 16, x / 8 + j + lane / 16));  // only nn
        for (int i = 0; i < BM / 32; ++i) mma<$element>(sums[i][j], l[i], r.x, r.y), mma<$element>(sums[i][j + 1], l[i], r.z, r.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < BM / 32; ++i)
    for (int j = 0; j < BN / 16; ++j)
      Output<$element, $aligned>{c, m, n}.store(row + y + 16 * i, col + x + 8 * j, Sum::widen(sums[i][j]));
}
