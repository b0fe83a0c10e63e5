// Split-K inside one launch: the blocks of a cluster add up their fragments through distributed shared memory.
#pragma once
#include <hgemm/barrier.cuh>

namespace hgemm {

// Each of a tile's kFragments has an owner among the kSplit blocks along z. All send it their part, and it adds them
// in a fixed order, so the result is deterministic. Those blocks' ranks lie kRankStride apart.
template <int kFragments, int kSplit, int kRankStride = 1>
struct ClusterSum {
  static constexpr int kOwned = cdiv(kFragments, kSplit);
  static constexpr int kBytes = kOwned * kSplit * 32 * sizeof(Fragment);

  Fragment* inbox;  // [kOwned][kSplit][32 lanes]
  Barrier arrived;  // Completes when every part of this block's fragments is in the inbox.
  u32 first_rank;

  HGEMM_DEVICE int first_owned() const { return blockIdx.z * kOwned; }
  HGEMM_DEVICE int owned() const { return max(0, min(kOwned, kFragments - first_owned())); }

  // Called by one thread, before a cluster barrier that precedes any `contribute`.
  HGEMM_DEVICE void init() const {
    arrived.init(1);
    arrived.arrive_expecting(owned() * kSplit * 32 * sizeof(Fragment));
  }

  HGEMM_DEVICE void contribute(u32 index, Fragment part) const {
    const Fragment* slot = inbox + (index % kOwned * kSplit + blockIdx.z) * 32 + lane_index();
    send(shared_address(slot), arrived, first_rank + index / kOwned * kRankStride, part);
  }

  // The block's kWarps warps call `emit(index, sum)` for each fragment that it owns.
  template <int kWarps, class Emit>
  HGEMM_DEVICE void collect(int warp, Emit emit) const {
    arrived.wait(0);
#pragma unroll 2
    for (int i = warp; i < owned(); i += kWarps) {
      const Fragment* parts = inbox + i * kSplit * 32 + lane_index();
      Fragment sum = parts[0];
#pragma unroll
      for (int part = 1; part < kSplit; ++part) sum += parts[32 * part];
      emit(first_owned() + i, sum);
    }
  }
};

}  // namespace hgemm
