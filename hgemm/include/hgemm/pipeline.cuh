// A ring of shared-memory stages between one producer and the consumer warps of kPeers blocks.
#pragma once
#include <hgemm/barrier.cuh>

namespace hgemm {

// Each role keeps its own copy, which tracks its place in the ring.
template <int kStages, int kConsumerWarps, int kPeers>
struct Pipeline {
  static constexpr int kBytes = 16 * kStages;

  u32 barriers;
  u32 stage = 0, parity = 0;

  // Completes when the stage's loads have landed: consumers may read it.
  HGEMM_DEVICE Barrier full(u32 index) const { return {barriers + 16 * index}; }
  // Completes when every warp has read the stage, here and in the peers that this block's loads also write to.
  HGEMM_DEVICE Barrier empty(u32 index) const { return {barriers + 16 * index + 8}; }

  // Called by one thread.
  HGEMM_DEVICE void init() const {
#pragma unroll
    for (int i = 0; i < kStages; ++i) full(i).init(1), empty(i).init(kConsumerWarps * kPeers);
  }

  HGEMM_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  HGEMM_DEVICE void wait_until_empty() const { empty(stage).wait(parity ^ 1); }
  HGEMM_DEVICE void wait_until_full() const { full(stage).wait(parity); }

  // A consumer warp hands back the stage before its current one. The peers' ranks start at `first_peer`.
  HGEMM_DEVICE void release_previous(u32 first_peer) const {
    const Barrier barrier = empty(stage ? stage - 1 : kStages - 1);
    if constexpr (kPeers == 1) {
      if (lane_index() == 0) barrier.arrive();
    } else {
      if (lane_index() < kPeers) barrier.arrive_in_block(first_peer + lane_index());
    }
  }

  // Keeps the producer, and so this block's barriers, alive until the peers' last arrivals have come.
  HGEMM_DEVICE void outlast_peers() {
    if constexpr (kPeers > 1) {
#pragma unroll 1
      for (int i = 0; i < kStages; ++i, advance()) wait_until_empty();
    }
  }
};

}  // namespace hgemm
