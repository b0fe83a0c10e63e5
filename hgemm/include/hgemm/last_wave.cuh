// Shares a persistent kernel's last, partial wave of tiles with the workers that it would leave idle.
//
// Each tile of that wave keeps an owner, which does the start of its K range. A helper does the end, for one tile after
// another, and hands the sums over through the workspace. Owners stay in step along K, as do helpers, so both go on
// sharing their loads: equal shares of a stream of steps would not. A helper waits for nobody, and starts before any
// owner, so the blocks need not all be resident.
#pragma once
#include <hgemm/barrier.cuh>
#include <hgemm/flag.cuh>
#include <hgemm/tiles.cuh>

namespace hgemm {

// What a worker does on one tile.
struct Stint {
  u32 tile;
  Range steps;
};

struct LastWave {
  u32 workers, whole, helpers;  // `whole` tiles fill the waves before it.
  int steps, tail;              // A helper does the last `tail` of a tile's `steps`.

  // One hand-over takes a helper as long as `handover_steps` steps.
  HGEMM_DEVICE LastWave(u32 tiles, u32 workers, int steps, int handover_steps)
      : workers(workers), whole(tiles - tiles % workers), steps(steps) {
    const u32 left = tiles - whole, idle = min(left, workers - left);
    const int each = cdiv(left, max(idle, 1u));
    tail = max(0, (steps - each * handover_steps) / (each + 1));
    helpers = tail ? idle : 0;
  }

  // `place` starts as the worker's number, and moves on by `next`. The worker is done when the tile does not exist.
  HGEMM_DEVICE Stint stint(u32 worker, u32 place) const {
    if (place < whole) return {place, {0, steps}};
    return worker < helpers ? Stint{place, {steps - tail, steps}} : Stint{place - helpers, {0, steps - tail}};
  }
  HGEMM_DEVICE u32 next(u32 worker, u32 place) const {
    return place + (place >= whole && worker < helpers ? helpers : workers);
  }
};

// From a helper's warp to the same warp of the owner.
template <int kWarps, int kFragments>
struct Handover {
  static constexpr int kTileBytes = kFlagBytes + kWarps * kFragments * 32 * sizeof(Fragment);

  Flag sent;
  Fragment* parts;

  HGEMM_DEVICE Handover(unsigned char* workspace, u32 slot, u32 warp)
      : sent{reinterpret_cast<u64*>(workspace + slot * kTileBytes) + warp},
        parts(reinterpret_cast<Fragment*>(workspace + slot * kTileBytes + kFlagBytes) + warp * kFragments * 32 +
              lane_index()) {}

  template <int kRows, int kColumns>
  HGEMM_DEVICE void give(const Fragment (&sums)[kRows][kColumns]) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) parts[32 * i] = sums[i / kColumns][i % kColumns];
    __syncwarp();  // The flag then covers every lane's stores.
    if (elect_one()) sent.raise();
  }

  template <int kRows, int kColumns>
  HGEMM_DEVICE void add_to(Fragment (&sums)[kRows][kColumns]) const {
    // The warp waits as one. A loop that might diverge would cost the main loop its uniform registers.
    while (!__all_sync(~0u, sent.raised())) continue;
    if (elect_one()) sent.lower();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) sums[i / kColumns][i % kColumns] += parts[32 * i];
  }
};

}  // namespace hgemm
