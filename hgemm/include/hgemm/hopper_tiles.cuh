// A block's place in a launch of the Hopper family: its cluster, its tiles and its part of K.
#pragma once
#include <hgemm/last_wave.cuh>
#include <hgemm/tiles.cuh>

namespace hgemm {

template <class Config>
struct HopperTiles {
  static constexpr int kPeers = Config::cm * Config::cn;
  static constexpr bool kSplitInCluster = Config::split > 1 && !Config::spread;
  static constexpr bool kSharesLastWave = Config::persistent && Config::spread;
  static constexpr u32 kNoOthers = 1 << 23;  // A stride that leaves a block its first tile alone.

  const int m, n, group;
  // This block's place in its cluster.
  const u32 x = blockIdx.x % Config::cn, y = blockIdx.y % Config::cm;
  const u32 first_peer = kSplitInCluster ? blockIdx.z * kPeers : 0;
  // Blocks that wait for one another through the workspace lie along x, where they start in order, or along z in a
  // cooperative launch, which starts all at once.
  const u32 part = Config::spread == 1 ? blockIdx.x / Config::cn % Config::split : Config::split > 1 ? blockIdx.z : 0;
  const u32 tile_x = Config::spread == 1 ? blockIdx.x / (Config::cn * Config::split) * Config::cn + x : blockIdx.x;
  const Range steps;

  HGEMM_DEVICE HopperTiles(int m, int n, int k, int group)
      : m(m), n(n), group(group), steps(share(cdiv(k, Config::k), part, Config::split)) {}

  // Calls `visit(row, column, range, slot)` with the corner of each of this block's tiles, and its steps on it. Where
  // those are not all of `steps`, the rest is handed over through that slot of the workspace. A persistent block
  // that does not share the last wave may take only every `stride`th of its tiles, starting with number `first`.
  template <class Visit>
  HGEMM_DEVICE void for_each(Visit visit, u32 first = 0, u32 stride = 1) const {
    if constexpr (Config::persistent) {
      const u32 rows = cdiv(m, Config::m * Config::cm), columns = cdiv(n, Config::n * Config::cn);
      const u32 worker = blockIdx.x / Config::cn, workers = gridDim.x / Config::cn;
      const LastWave wave(rows * columns, workers, steps.end, 256 / Config::k);
#pragma unroll 1
      for (u32 place = worker + first * workers;;
           place = kSharesLastWave ? wave.next(worker, place) : place + stride * workers) {
        const Stint stint = kSharesLastWave ? wave.stint(worker, place) : Stint{place, steps};
        if (stint.tile >= rows * columns) break;
        const Tile tile = banded_tile(stint.tile, rows, columns, group);
        visit((tile.row * Config::cm + y) * Config::m, (tile.column * Config::cn + x) * Config::n, stint.steps,
              (stint.tile - wave.whole) * kPeers + y * Config::cn + x);
      }
    } else {
      visit(blockIdx.y * Config::m, tile_x * Config::n, steps, 0u);
    }
  }
};

}  // namespace hgemm
