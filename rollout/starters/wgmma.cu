// launch: gemm grid=(cdiv(N, $n), cdiv(M, $m)) block=2*$m+32 smem=$stages*(($m+$n)*128+16) args=(tma(A, $m, 64), tma(B, $n, 64), C, M, N, K)
// TMA keeps a ring of stages full, and warpgroups multiply out of it by WGMMA.
#include <hgemm/hopper.cuh>
using namespace hgemm;
constexpr int BM = $m, BN = $n, STAGES = $stages;
constexpr int WARPS = BM / 16, RIGHT = 128 * BM, STAGE = RIGHT + 128 * BN;
extern "C" __global__ void __launch_bounds__(2 * BM + 32)
gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, Bits* c, int m, int n, int k) {
  extern __shared__ __align__(1024) char memory[];
  const u32 base = shared_address(memory), warp = warp_index();
  const int row = blockIdx.y * BM, col = blockIdx.x * BN, steps = cdiv(k, 64);
  Pipeline<STAGES, WARPS, 1> ring = {base + STAGES * STAGE};
  if (threadIdx.x == 0) ring.init(), publish_barriers();
  __syncthreads();  // The barriers exist.
  if (warp == WARPS) {
    if (elect_one())
      for (int step = 0; step < steps; ++step, ring.advance()) {
        ring.wait_until_empty();
        const Barrier full = ring.full(ring.stage);
        full.arrive_expecting(STAGE);
        tma_load(base + ring.stage * STAGE, a, row, 64 * step, full);
        tma_load(base + ring.stage * STAGE + RIGHT, b, col, 64 * step, full);
      }
    return;
  }
  Fragment sums[BN / 8];
  int step = 0;
  do {
    const u32 at = base + ring.stage * STAGE;
    ring.wait_until_full();
    wgmma_begin();
    for (int s = 0; s < 128; s += 32)
      wgmma<$element, true, true>(sums, matrix_descriptor(at + warp / 4 * 8192 + s), matrix_descriptor(at + RIGHT + s), s || step);
    wgmma_commit();
    wgmma_wait<1>();  // The step before has read its stage.
    if (step) ring.release_previous(0);
    ring.advance();
  } while (++step < steps);
  wgmma_wait<0>();
  for (Fragment& sum : sums) pin(sum);
  Output<$element>{c, m, n}.store(row + 16 * warp, col, sums);
}
