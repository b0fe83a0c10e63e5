// Split-K inside one launch. Each of a tile's kFragments has an owner among the kSplit blocks that share its K range.
// All send the owner their part, and it adds them in a fixed order, so the result is deterministic.
#pragma once
#include <hgemm/barrier.cuh>
#include <hgemm/flag.cuh>
#include <hgemm/fusion.cuh>

namespace hgemm {

// With kGated, fragments 2i and 2i + 1 are a gate and its up. They have one owner, and come out as result i.
template <int kFragments, int kSplit, bool kGated = false>
struct Inbox {
  static constexpr int kFold = kGated ? 2 : 1;
  static constexpr int kOwned = cdiv(kFragments / kFold, kSplit) * kFold;
  static constexpr int kBytes = kOwned * kSplit * 32 * sizeof(Fragment);  // [kOwned][kSplit][32 lanes]

  static HGEMM_DEVICE u32 owner(u32 index) { return index / kOwned; }
  static HGEMM_DEVICE u32 slot(u32 index, u32 part) { return (index % kOwned * kSplit + part) * 32 + lane_index(); }
  static HGEMM_DEVICE int owned(int part) { return max(0, min(kOwned, kFragments - part * kOwned)); }

  // The kWarps warps of block `part` call `emit(index, sum)` for each result that it owns.
  template <int kWarps, class Emit>
  static HGEMM_DEVICE void add_up(const Fragment* inbox, int part, int warp, Emit emit) {
    constexpr int kResults = kOwned / kFold, kRounds = cdiv(kResults, kWarps);
    Fragment sums[kRounds];  // Every load is issued before the first store.
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Fragment* parts = inbox + slot(kFold * min(warp + round * kWarps, kResults - 1), 0);
      sums[round] = parts[0];
#pragma unroll
      for (int i = 1; i < kSplit; ++i) sums[round] += parts[32 * i];
      if constexpr (kGated) {
        Fragment up = parts[32 * kSplit];
#pragma unroll
        for (int i = 1; i < kSplit; ++i) up += parts[32 * (kSplit + i)];
        sums[round] = gated(sums[round], up);
      }
    }
#pragma unroll
    for (int round = 0, i = warp; round < kRounds; ++round, i += kWarps) {
      if (i < owned(part) / kFold) emit(part * kResults + i, sums[round]);
    }
  }
};

// Through distributed shared memory, among blocks of a cluster whose ranks lie kRankStride apart.
template <int kFragments, int kSplit, int kRankStride = 1, bool kGated = false>
struct ClusterSum {
  using Layout = Inbox<kFragments, kSplit, kGated>;

  Fragment* inbox;
  Barrier arrived;  // Completes when every part of this block's fragments is in the inbox.
  u32 first_rank, part;

  // Called by one thread, before a cluster barrier that precedes any `contribute`.
  HGEMM_DEVICE void init() const {
    arrived.init(1);
    arrived.arrive_expecting(Layout::owned(part) * kSplit * 32 * sizeof(Fragment));
  }

  HGEMM_DEVICE void contribute(u32 index, Fragment sum) const {
    const u32 rank = first_rank + Layout::owner(index) * kRankStride;
    send(shared_address(inbox + Layout::slot(index, part)), arrived, rank, sum);
  }

  template <int kWarps, class Emit>
  HGEMM_DEVICE void collect(int warp, Emit emit) const {
    arrived.wait(0);
    Layout::template add_up<kWarps>(inbox, part, warp, emit);
  }
};

// Through the workspace, which reaches the SMs that wide clusters leave idle. The blocks wait for one another, so they
// must be neighbours in launch order, or be launched cooperatively.
template <int kFragments, int kSplit, bool kGated = false>
struct WorkspaceSum {
  using Layout = Inbox<kFragments, kSplit, kGated>;
  static constexpr int kBlockBytes = kFlagBytes + Layout::kBytes;

  unsigned char* tile;  // For each of the tile's blocks, a flag for every sender and then its inbox.
  u32 part;

  HGEMM_DEVICE u64* flags(u32 block) const { return reinterpret_cast<u64*>(tile + block * kBlockBytes); }
  HGEMM_DEVICE Fragment* inbox(u32 block) const {
    return reinterpret_cast<Fragment*>(tile + block * kBlockBytes + kFlagBytes);
  }

  HGEMM_DEVICE void init() const { asm volatile("prefetch.global.L2 [%0];" ::"l"(flags(part))); }

  HGEMM_DEVICE void contribute(u32 index, Fragment sum) const {
    inbox(Layout::owner(index))[Layout::slot(index, part)] = sum;
  }

  // Called by the block's first kWarps warps.
  template <int kWarps, class Emit>
  HGEMM_DEVICE void collect(int warp, Emit emit) const {
    ConsumersBarrier<kWarps>::sync();  // Every warp has sent its parts, so the release below covers them all.
    if (threadIdx.x < kSplit) {
      Flag{flags(threadIdx.x) + part}.raise();
      const Flag sent = {flags(part) + threadIdx.x};
      while (!sent.raised()) continue;
      sent.lower();
    }
    __syncwarp();
    ConsumersBarrier<kWarps>::sync();  // Every sender's parts are in this block's inbox.
    Layout::template add_up<kWarps>(inbox(part), part, warp, emit);
  }
};

}  // namespace hgemm
