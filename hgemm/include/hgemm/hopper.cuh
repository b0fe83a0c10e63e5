// The Hopper family. A producer thread keeps a ring of stages full by TMA, and consumer warpgroups multiply out of it
// by WGMMA. It computes left[m x k] * right[n x k]^T, where the operands are A and B or, swapped, B and A.
#pragma once
#include <hgemm/split_sum.cuh>
#include <hgemm/chain.cuh>
#include <hgemm/fusion.cuh>
#include <hgemm/hopper_tiles.cuh>
#include <hgemm/panel.cuh>
#include <hgemm/pipeline.cuh>
#include <hgemm/tma_epilogue.cuh>
#include <hgemm/wgmma.cuh>

namespace hgemm {

template <class Config, class Options = NoOptions>
class Hopper {
  using Element = typename Config::Element;
  using Tiles = HopperTiles<Config>;

  // Under SwiGLU a thread holds each gate beside its up: in the two halves of its columns or, swapped, in two slabs.
  static constexpr bool kGated = Options::epilogue == Fusion::swiglu;
  static constexpr int kRowsFold = kGated && Config::swap ? 2 : 1, kColumnsFold = kGated && !Config::swap ? 2 : 1;
  using Left = Panel<Config::m, Config::left_k_major, Config::cn, Config::left_once, kRowsFold == 2 ? 64 : 0,
                     (Options::trim > Config::swap)>;
  using Right = Panel<Config::n, Config::right_k_major, Config::cm, Config::right_once,
                      kColumnsFold == 2 ? Config::n / 2 : 0, (Options::trim > !Config::swap)>;
  using D = Addend<Element, Options::epilogue, true, Config::swap>;

  static constexpr int kWarps = 4 * Config::consumers, kProducers = Options::dual || Options::chained == 2 ? 2 : 1;
  static constexpr int kSharers = Options::pingpong ? 1 : Config::consumers;  // the consumers of one tile
  static constexpr int kSlabs = Config::m / 64 / kSharers;                    // of 64 rows, for each consumer
  static constexpr int kAcross = Config::n / 8;
  static constexpr int kResultSlabs = kSlabs / kRowsFold, kResultAcross = kAcross / kColumnsFold;
  static constexpr int kPeers = Tiles::kPeers;
  static constexpr int kFragments = Config::m / 16 * kAcross;

  using Ring = Pipeline<Config::stages, 4 * kSharers, kPeers, kProducers>;
  using Sums = Fragment[kSlabs][kAcross];
  using Results = Folded<kSlabs, kAcross, kRowsFold, kColumnsFold>;

  // Shared memory holds the stages, then the epilogue's staging or the split's inbox, then the barriers.
  static constexpr int kPairBytes = Left::kBytes + Right::kBytes;
  static constexpr int kStageBytes = Config::k / 64 * kPairBytes;
  static constexpr int kWarpStagingBytes = Config::store_slots * 16 * Config::store_width * 2;
  static constexpr int kScratchOffset = Config::stages * kStageBytes;
  static constexpr int kBarrierOffset =
      kScratchOffset +
      (Tiles::kSplitInCluster ? Inbox<kFragments, Config::split, kGated>::kBytes : kWarps * kWarpStagingBytes);

  unsigned char *const shared, *const workspace;
  const D d;
  const u32 warp = warp_index();
  const Tiles tiles;
  Ring ring = {shared_address(shared) + kBarrierOffset};
  Turns turns = {ring.barriers + Ring::kBytes};

  HGEMM_DEVICE Hopper(unsigned char* shared, unsigned char* workspace, const Bits* d, int m, int n, int k, int group)
      : shared(shared), workspace(workspace), d{d, m, n}, tiles(m, n, k, group) {}

  HGEMM_DEVICE auto split_sum() const {
    if constexpr (Config::spread) {
      using Sum = WorkspaceSum<kFragments, Config::split, kGated>;
      const u32 row_of_blocks = Config::spread == 1 ? gridDim.x : gridDim.x * Config::split;
      const u32 first_block = blockIdx.y * row_of_blocks + tiles.tile_x * Config::split;
      return Sum{workspace + u64(first_block) * Sum::kBlockBytes, tiles.part};
    } else {
      Fragment* inbox = reinterpret_cast<Fragment*>(shared + kScratchOffset);
      return ClusterSum<kFragments, Config::split, kPeers, kGated>{
          inbox, {ring.barriers + Ring::kBytes}, tiles.x + tiles.y * Config::cn, tiles.part};
    }
  }

  // Loads one operand or both, as one of the ring's producers: an eager block's first step, or all the others.
  template <bool kLeft, bool kRight, bool kFirstStep = false>
  HGEMM_DEVICE void fill(const Matrix& left, const Matrix& right) {
    const Bits same_row = ((1 << Config::cn) - 1) << (tiles.first_peer + tiles.y * Config::cn);
    const Bits same_column = (1 | 1 << Config::cn) << (tiles.first_peer + tiles.x);
    int sent = Options::eager > 0;  // Steps of the next tile that have been sent for already.
    auto load_tile = [&](int row, int column, Range range, u32) {
      kFirstStep ? range.end = range.begin + 1 : range.begin += sent;
      sent = 0;
#pragma unroll 1
      for (int step = range.begin; step < range.end; ++step, ring.advance()) {
        if constexpr (!kFirstStep) ring.wait_until_empty();
        const Barrier full = ring.full(ring.stage);
        full.arrive_expecting(Config::k / 64 * (kLeft * Left::bytes(left, row) + kRight * Right::bytes(right, column)));
#pragma unroll
        for (int i = 0; i < Config::k / 64; ++i) {
          const u32 pair = shared_address(shared) + ring.stage * kStageBytes + i * kPairBytes;
          const int k = step * Config::k + 64 * i;
          if constexpr (kLeft) Left::load(pair, left, row, k, full, tiles.x, same_row);
          if constexpr (kRight) Right::load(pair + Left::kBytes, right, column, k, full, tiles.y, same_column);
        }
      }
    };
    tiles.for_each(load_tile, 0, kFirstStep ? Tiles::kNoOthers : 1);
  }

  static HGEMM_DEVICE void fetch_maps(const Matrix& left, const Matrix& right) {
    prefetch(Left::map_at(left, 0)), prefetch(Right::map_at(right, 0));
  }

  // An eager block makes the barrier of its first stage, and sends for that stage, before it makes the others.
  HGEMM_DEVICE void send_first(const Matrix& left, const Matrix& right) const {
    ring.init_first(), publish_barriers();
    Hopper(*this).fill<true, kProducers == 1, true>(left, right);
    if constexpr (kProducers == 2) Hopper(*this).fill<false, true, true>(left, right);
  }

  // Makes the barriers.
  HGEMM_DEVICE void open(const Matrix& left, const Matrix& right) {
    if constexpr (Options::eager < 2) fetch_maps(left, right);
    if constexpr (Options::eager == 1) send_first(left, right);
    ring.template init<(Options::eager > 0)>();
    if constexpr (Config::split > 1) split_sum().init();
    if constexpr (Options::pingpong) turns.init();
    publish_barriers();
  }

  template <bool kLeft, bool kRight>
  HGEMM_DEVICE void produce(const Matrix& left, const Matrix& right) {
    // A producer that has B alone may run ahead of the kernel before, until the ring is full.
    constexpr bool kWaits = Options::chained == 1 || (Options::chained == 2 && (Config::swap ? kRight : kLeft));
    if constexpr (kWaits) wait_for_kernel_ahead();
    if constexpr (Options::eager) ring.advance();
    fill<kLeft, kRight>(left, right);
    // The next kernel's first loads then queue behind our last, and keep memory busy while this kernel ends.
    if constexpr (kWaits) admit_kernel_behind();
    if constexpr (kLeft) ring.outlast_peers();
  }

  // This warp's consumer among those of its tile, and its first row there. Its other slabs follow 64 rows apart.
  HGEMM_DEVICE u32 sharer() const { return Options::pingpong ? 0 : warp / 4; }
  HGEMM_DEVICE int warp_row() const { return sharer() * kResultSlabs * 64 + warp % 4 * 16; }

  // One tile's main loop. `meanwhile()` runs in each step while the tensor cores are busy.
  template <class Meanwhile>
  HGEMM_DEVICE void multiply(Sums& sums, int row, int column, Range range, Meanwhile meanwhile) {
    if constexpr (D::kExists) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) d.start(sums[slab], row + warp_row() + 64 * slab, column, !range.begin);
      pin(sums);
    }
    if constexpr (Options::pingpong) turns.take(warp / 4);
    const u64 first_left = matrix_descriptor(shared_address(shared) + sharer() * kSlabs * 8192);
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
              advanced(right, i / 4 * kPairBytes + i % 4 * Right::kStepBytes),
              D::kExists || i > 0 || step > range.begin);
        }
      }
      wgmma_commit();
      // This step stays in flight. The one before has finished reading its stage.
      wgmma_wait<1>();
      if (step > range.begin) ring.release_previous(tiles.first_peer);
      ring.advance();
      meanwhile();
    } while (++step < range.end);
    if constexpr (Options::pingpong) turns.pass(warp / 4);
    wgmma_wait<0>();
    ring.release_previous(tiles.first_peer);
    pin(sums);
  }

  // `tiles.for_each`, less the tiles of the other ping-pong consumer.
  template <class Visit>
  HGEMM_DEVICE void for_own_tiles(Visit visit) {
    if constexpr (Options::pingpong) {
      if (warp >= 4) ring.skip(tiles.steps.end);
      auto own = [&](int row, int column, Range range, u32) { visit(row, column, range, 0), ring.skip(range.end); };
      tiles.for_each(own, warp / 4, 2);
    } else {
      tiles.for_each(visit);
    }
  }

  HGEMM_DEVICE void consume_staged(const TensorMap& c) {
    if (warp == 0 && elect_one()) prefetch(c);
    Sums sums;
    tiles.for_each([&](int row, int column, Range range, u32) {
      multiply(sums, row, column, range, [] {});
      store_transposed<Element, kWarps>(c, shared_address(shared), warp, row / kRowsFold, column, Results().of(sums));
    });
  }

  HGEMM_DEVICE void consume(const TensorMap& c) {
    using Epilogue = TmaEpilogue<Element, kSlabs, 8 * kResultAcross, Config::store_width, Config::store_slots>;
    Epilogue epilogue = {c, shared_address(shared) + kScratchOffset + warp * kWarpStagingBytes};
    if (warp == 0 && elect_one()) prefetch(c);
    // Deferred pieces are spread over the whole of the next tile, or every SM would write at the same moment.
    const int pause = max(1, tiles.steps.end / Epilogue::kPieces);
    Sums sums;
    for_own_tiles([&](int row, int column, Range range, u32 slot) {
      int wait = 1;
      multiply(sums, row, column, range, [&] {
        if (Config::deferred && epilogue.holding() && --wait == 0) epilogue.write_next(), wait = pause;
      });
      if constexpr (Config::deferred) epilogue.write_rest();
      if constexpr (Tiles::kSharesLastWave) {
        const Handover<kWarps, kSlabs * kAcross> handover(workspace, slot, warp);
        if (range.begin > 0) return handover.give(sums);
        if (range.end < tiles.steps.end) handover.add_to(sums);
      }
      epilogue.hold(row + warp_row(), column / kColumnsFold, Results().of(sums));
      if constexpr (!Config::deferred) epilogue.write_all();
    });
    epilogue.finish();
  }

  HGEMM_DEVICE void consume(Bits* c) {
    const Output<Element, true, Config::swap> output = {c, tiles.m / kRowsFold, tiles.n / kColumnsFold};
    Sums sums;
    for_own_tiles([&](int row, int column, Range range, u32) {
      multiply(sums, row, column, range, [] {});
      row /= kRowsFold, column /= kColumnsFold;
      if constexpr (Config::split == 1) {
        Results results;
        const auto& strips = results.of(sums);
#pragma unroll
        for (int slab = 0; slab < kResultSlabs; ++slab)
          output.store(row + warp_row() + 64 * slab, column, strips[slab]);
      } else {
        const auto total = split_sum();
#pragma unroll
        for (int each = 0; each < kResultSlabs * kResultAcross; ++each) {
          const int slab = each / kResultAcross, i = each % kResultAcross;
          const u32 index = (warp_row() / 16 + slab * 4) * kResultAcross + i;
          total.contribute(kGated ? 2 * index : index, sums[slab][i]);
          if constexpr (kGated) total.contribute(2 * index + 1, Results::up(sums, slab, i));
        }
        total.template collect<kWarps>(warp, [&](u32 index, Fragment sum) {
          output.store(row + index / kResultAcross * 16, column + index % kResultAcross * 8, sum);
        });
      }
    });
  }

  // Nobody may use a barrier before the first producer has made it. That one waits only if it signals peers.
  HGEMM_DEVICE void meet(bool opener) const {
    if constexpr (kPeers > 1 || Tiles::kSplitInCluster) {
      cluster_arrive();
      if (!opener || kPeers > 1) cluster_wait();
    } else {
      opener ? OpeningBarrier<kWarps + kProducers>::arrive() : OpeningBarrier<kWarps + kProducers>::sync();
    }
  }

 public:
  // `c` is a tensor map where the tile leaves by TMA, and otherwise a pointer. A trimmed operand needs its edge.
  template <class C>
  static HGEMM_DEVICE void run(const TensorMap& left_map, const TensorMap& right_map, const C& c, int m, int n, int k,
                               int group, unsigned char* workspace, const Bits* d = nullptr,
                               const TensorMap* a_edge = nullptr, const TensorMap* b_edge = nullptr) {
    const Matrix left = {left_map, Config::swap ? b_edge : a_edge, m};
    const Matrix right = {right_map, Config::swap ? a_edge : b_edge, n};
    extern __shared__ __align__(1024) unsigned char memory[];
    Hopper block(memory, workspace, d, m, n, k, group);
    if constexpr (Options::eager == 2) {
      if (block.warp == 0 && elect_one()) fetch_maps(left, right), block.send_first(left, right);
      __syncwarp();
    }
    if (block.warp >= kWarps) {
      if constexpr (Config::trade_registers) give_up_registers<Config::consumers == 2 ? 40 : 32>();
      if (kProducers == 2 && block.warp == kWarps + 1) {
        block.meet(false);
        if (elect_one()) block.template produce<false, true>(left, right);
        return;
      }
      if (block.warp > kWarps) return;
      if (elect_one()) block.open(left, right);
      __syncwarp();
      block.meet(true);
      if (elect_one()) block.template produce<true, kProducers == 1>(left, right);
    } else {
      if constexpr (Config::trade_registers) take_registers<Config::consumers == 2 ? 232 : 160>();
      block.meet(false);
      if constexpr (Options::chained) wait_for_kernel_ahead();
      if constexpr (Options::staged) {
        block.consume_staged(c);
      } else {
        block.consume(c);
      }
    }
  }
};

}  // namespace hgemm
