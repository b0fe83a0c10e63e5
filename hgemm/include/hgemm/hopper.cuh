// The Hopper family. One producer thread keeps a ring of stages full by TMA, and consumer warpgroups multiply out of it
// by WGMMA. It computes left[m x k] * right[n x k]^T, where the operands are A and B or, swapped, B and A.
#pragma once
#include <hgemm/split_sum.cuh>
#include <hgemm/epilogue.cuh>
#include <hgemm/last_wave.cuh>
#include <hgemm/pipeline.cuh>
#include <hgemm/tiles.cuh>
#include <hgemm/tma_epilogue.cuh>
#include <hgemm/wgmma.cuh>

namespace hgemm {

// kRows x 64 of an operand in shared memory. The kSharers blocks that need it each load a slice for all of them.
template <int kRows, bool kKMajor, int kSharers, bool kReadOnce>
struct Panel {
  static constexpr int kBytes = kRows * 128;
  static constexpr int kStepBytes = kKMajor ? 32 : 2048;  // from one 16 of K to the next

  static HGEMM_DEVICE void load(u32 panel, const TensorMap& map, int row, int k, Barrier full, int slice,
                                Bits sharers) {
    const int first = slice * (kKMajor ? kRows : 64) / kSharers;
#pragma unroll
    for (int box = 0; box < (kKMajor ? 1 : kRows / 64); ++box) {
      const u32 destination = panel + box * 8192 + first * 128;
      const int y = (kKMajor ? row : k) + first, x = kKMajor ? k : row + 64 * box;
      if constexpr (kReadOnce) {
        tma_load_once(destination, map, y, x, full);
      } else if constexpr (kSharers == 1) {
        tma_load(destination, map, y, x, full);
      } else {
        tma_multicast(destination, map, y, x, full, sharers);
      }
    }
  }
};

template <class Config>
class Hopper {
  using Element = typename Config::Element;
  using Left = Panel<Config::m, Config::left_k_major, Config::cn, Config::left_once>;
  using Right = Panel<Config::n, Config::right_k_major, Config::cm, Config::right_once>;

  static constexpr int kWarps = 4 * Config::consumers;
  static constexpr int kSlabs = Config::m / 64 / Config::consumers;  // of 64 rows, for each consumer
  static constexpr int kAcross = Config::n / 8;
  static constexpr int kPeers = Config::cm * Config::cn;
  static constexpr int kFragments = Config::m / 16 * kAcross;
  static constexpr bool kSplitInCluster = Config::split > 1 && !Config::spread;
  static constexpr bool kSharesLastWave = Config::persistent && Config::spread;
  static constexpr bool kClustered = kPeers > 1 || kSplitInCluster;

  using Ring = Pipeline<Config::stages, kWarps, kPeers>;
  using Sums = Fragment[kSlabs][kAcross];

  // Shared memory holds the stages, then the epilogue's staging or the split's inbox, then the barriers.
  static constexpr int kPairBytes = Left::kBytes + Right::kBytes;
  static constexpr int kStageBytes = Config::k / 64 * kPairBytes;
  static constexpr int kWarpStagingBytes = Config::store_slots * 16 * Config::store_width * 2;
  static constexpr int kScratchOffset = Config::stages * kStageBytes;
  static constexpr int kBarrierOffset =
      kScratchOffset + (kSplitInCluster ? Inbox<kFragments, Config::split>::kBytes : kWarps * kWarpStagingBytes);

  unsigned char *const shared, *const workspace;
  const int m, n, group;
  const u32 warp = warp_index();
  // This block's place in its cluster.
  const u32 x = blockIdx.x % Config::cn, y = blockIdx.y % Config::cm;
  const u32 first_peer = kSplitInCluster ? blockIdx.z * kPeers : 0;
  // Blocks that wait for one another through the workspace lie along x, where they start in order, or along z in a
  // cooperative launch, which starts all at once.
  const u32 part = Config::spread == 1 ? blockIdx.x / Config::cn % Config::split : Config::split > 1 ? blockIdx.z : 0;
  const u32 tile_x = Config::spread == 1 ? blockIdx.x / (Config::cn * Config::split) * Config::cn + x : blockIdx.x;
  const Range steps;
  Ring ring = {shared_address(shared) + kBarrierOffset};

  HGEMM_DEVICE Hopper(unsigned char* shared, unsigned char* workspace, int m, int n, int k, int group)
      : shared(shared),
        workspace(workspace),
        m(m),
        n(n),
        group(group),
        steps(share(cdiv(k, Config::k), part, Config::split)) {}

  HGEMM_DEVICE auto split_sum() const {
    if constexpr (Config::spread) {
      using Sum = WorkspaceSum<kFragments, Config::split>;
      const u32 row_of_blocks = Config::spread == 1 ? gridDim.x : gridDim.x * Config::split;
      return Sum{workspace + u64(blockIdx.y * row_of_blocks + tile_x * Config::split) * Sum::kBlockBytes, part};
    } else {
      Fragment* inbox = reinterpret_cast<Fragment*>(shared + kScratchOffset);
      return ClusterSum<kFragments, Config::split, kPeers>{
          inbox, {ring.barriers + Ring::kBytes}, x + y * Config::cn, part};
    }
  }

  // Calls `visit(row, column, range, slot)` with the corner of each of this block's tiles, and its steps on it. Where
  // those are not all of `steps`, the rest is handed over through that slot of the workspace.
  template <class Visit>
  HGEMM_DEVICE void for_each_tile(Visit visit) const {
    if constexpr (Config::persistent) {
      const u32 rows = cdiv(m, Config::m * Config::cm), columns = cdiv(n, Config::n * Config::cn);
      const u32 worker = blockIdx.x / Config::cn, workers = gridDim.x / Config::cn;
      const LastWave wave(rows * columns, workers, steps.end, 256 / Config::k);
#pragma unroll 1
      for (u32 place = worker;; place = kSharesLastWave ? wave.next(worker, place) : place + workers) {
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

  HGEMM_DEVICE void produce(const TensorMap& left, const TensorMap& right) {
    const Bits same_row = ((1 << Config::cn) - 1) << (first_peer + y * Config::cn);
    const Bits same_column = (1 | 1 << Config::cn) << (first_peer + x);
    for_each_tile([&](int row, int column, Range range, u32) {
#pragma unroll 1
      for (int step = range.begin; step < range.end; ++step, ring.advance()) {
        ring.wait_until_empty();
        const Barrier full = ring.full(ring.stage);
        full.arrive_expecting(kStageBytes);
#pragma unroll
        for (int i = 0; i < Config::k / 64; ++i) {
          const u32 pair = shared_address(shared) + ring.stage * kStageBytes + i * kPairBytes;
          Left::load(pair, left, row, step * Config::k + 64 * i, full, x, same_row);
          Right::load(pair + Left::kBytes, right, column, step * Config::k + 64 * i, full, y, same_column);
        }
      }
    });
    ring.outlast_peers();
  }

  // One tile's main loop. `meanwhile()` runs in each step while the tensor cores are busy.
  template <class Meanwhile>
  HGEMM_DEVICE void multiply(Sums& sums, Range range, Meanwhile meanwhile) {
    const u64 first_left = matrix_descriptor(shared_address(shared) + warp / 4 * kSlabs * 8192);
    const u64 first_right = matrix_descriptor(shared_address(shared) + Left::kBytes);
    int step = range.begin;
#pragma unroll 1
    do {
      const u64 left = advanced(first_left, ring.stage * kStageBytes);
      const u64 right = advanced(first_right, ring.stage * kStageBytes);
      ring.wait_until_full();
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < Config::k / 16; ++i) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          wgmma<Element, Config::left_k_major, Config::right_k_major>(
              sums[slab], advanced(left, i / 4 * kPairBytes + i % 4 * Left::kStepBytes + slab * 8192),
              advanced(right, i / 4 * kPairBytes + i % 4 * Right::kStepBytes), i > 0 || step > range.begin);
        }
      }
      wgmma_commit();
      // This step stays in flight. The one before has finished reading its stage.
      wgmma_wait<1>();
      if (step > range.begin) ring.release_previous(first_peer);
      ring.advance();
      meanwhile();
    } while (++step < range.end);
    wgmma_wait<0>();
    ring.release_previous(first_peer);
#pragma unroll
    for (int i = 0; i < kSlabs * kAcross; ++i) pin(sums[i / kAcross][i % kAcross]);
  }

  // This warp's first row in the tile. Its other slabs follow 64 rows apart.
  HGEMM_DEVICE int warp_row() const { return warp / 4 * kSlabs * 64 + warp % 4 * 16; }

  HGEMM_DEVICE void consume(const TensorMap& c) {
    using Epilogue = TmaEpilogue<Element, kSlabs, Config::n, Config::store_width, Config::store_slots>;
    Epilogue epilogue = {c, shared_address(shared) + kScratchOffset + warp * kWarpStagingBytes};
    if (warp == 0 && elect_one()) prefetch(c);
    // Deferred pieces are spread over the whole of the next tile, or every SM would write at the same moment.
    const int pause = max(1, steps.end / Epilogue::kPieces);
    Sums sums;
    for_each_tile([&](int row, int column, Range range, u32 slot) {
      int wait = 1;
      multiply(sums, range, [&] {
        if (Config::deferred && epilogue.holding() && --wait == 0) epilogue.write_next(), wait = pause;
      });
      if constexpr (Config::deferred) epilogue.write_rest();
      if constexpr (kSharesLastWave) {
        const Handover<kWarps, kSlabs * kAcross> handover(workspace, slot, warp);
        if (range.begin > 0) return handover.give(sums);
        if (range.end < steps.end) handover.add_to(sums);
      }
      epilogue.hold(row + warp_row(), column, sums);
      if constexpr (!Config::deferred) epilogue.write_all();
    });
    epilogue.finish();
  }

  HGEMM_DEVICE void consume(Bits* c) {
    const Output<Element, true, Config::swap> output = {c, m, n};
    Sums sums;
    for_each_tile([&](int row, int column, Range range, u32) {
      multiply(sums, range, [] {});
      if constexpr (Config::split == 1) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) output.store(row + warp_row() + 64 * slab, column, sums[slab]);
      } else {
        const auto total = split_sum();
#pragma unroll
        for (int i = 0; i < kSlabs * kAcross; ++i) {
          total.contribute((warp_row() / 16 + i / kAcross * 4) * kAcross + i % kAcross, sums[i / kAcross][i % kAcross]);
        }
        total.template collect<kWarps>(warp, [&](u32 index, Fragment sum) {
          output.store(row + index / kAcross * 16, column + index % kAcross * 8, sum);
        });
      }
    });
  }

  // Nobody may use a barrier before the producer warp has made it. The producer itself waits only if it signals peers.
  HGEMM_DEVICE void meet(bool producer) const {
    if constexpr (kClustered) {
      cluster_arrive();
      if (!producer || kPeers > 1) cluster_wait();
    } else if (producer) {
      asm volatile("bar.arrive 1, %0;" ::"n"(32 * kWarps + 32) : "memory");
    } else {
      asm volatile("bar.sync 1, %0;" ::"n"(32 * kWarps + 32) : "memory");
    }
  }

 public:
  // `c` is a tensor map where the tile leaves by TMA, and otherwise a pointer.
  template <class C>
  static HGEMM_DEVICE void run(const TensorMap& left, const TensorMap& right, const C& c, int m, int n, int k,
                               int group, unsigned char* workspace) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Hopper block(memory, workspace, m, n, k, group);
    if (block.warp >= kWarps) {
      if constexpr (Config::trade_registers) give_up_registers<Config::consumers == 2 ? 40 : 32>();
      if (block.warp > kWarps) return;
      if (elect_one()) {
        prefetch(left), prefetch(right);
        block.ring.init();
        if constexpr (Config::split > 1) block.split_sum().init();
        publish_barriers();
      }
      __syncwarp();
      block.meet(true);
      if (elect_one()) block.produce(left, right);
    } else {
      if constexpr (Config::trade_registers) take_registers<Config::consumers == 2 ? 232 : 160>();
      block.meet(false);
      block.consume(c);
    }
  }
};

}  // namespace hgemm
