// Writes results through shared memory and TMA: a piece at a time, so as to overlap the next tile, or transposed.
#pragma once
#include <hgemm/tma.cuh>

namespace hgemm {

// The warp holds kSlabs strips of 16 x kColumns, 64 rows apart. A piece is 16 x kWidth, and passes through one of the
// warp's own kSlots staging slots, so no warp waits for another.
template <class Element, int kSlabs, int kColumns, int kWidth, int kSlots>
struct TmaEpilogue {
  static constexpr int kPieces = kSlabs * kColumns / kWidth;
  static constexpr int kBlocks = kWidth / 16;
  static constexpr int kSlotBytes = 16 * kWidth * 2;

  const TensorMap& map;
  u32 slots;
  u32 slot = 0;
  int row = 0, column = 0;
  int written = kPieces;
  uint4 held[kPieces][kBlocks];  // 16x16 blocks, rounded

  // Takes over a finished tile, which frees the accumulators.
  HGEMM_DEVICE void hold(int corner_row, int corner_column, const Fragment (&sums)[kSlabs][kColumns / 8]) {
    row = corner_row, column = corner_column, written = 0;
#pragma unroll
    for (int i = 0; i < kSlabs * kColumns / 16; ++i) {
      const Fragment* pair = &sums[i / (kColumns / 16)][i % (kColumns / 16) * 2];
      held[i / kBlocks][i % kBlocks] = {Element::pack(pair[0].x, pair[0].y), Element::pack(pair[0].z, pair[0].w),
                                        Element::pack(pair[1].x, pair[1].y), Element::pack(pair[1].z, pair[1].w)};
    }
  }

  HGEMM_DEVICE bool holding() const { return written < kPieces; }

  HGEMM_DEVICE void write_next() {
    // The slot is free once the store that last used it has read it.
    if (elect_one()) wait_for_stores<kSlots - 1>();
    __syncwarp();
    const u32 staging = slots + slot * kSlotBytes;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) stage_if(piece == written, staging, held[piece]);
    fence_for_tma();
    __syncwarp();
    constexpr u32 kAcross = kColumns / kWidth;
    if (elect_one()) tma_store(map, row + written / kAcross * 64, column + written % kAcross * kWidth, staging);
    slot = slot + 1 == kSlots ? 0 : slot + 1;
    ++written;
  }

  HGEMM_DEVICE void write_rest() {
#pragma unroll 1
    while (holding()) write_next();
  }

  // `write_rest` straight after `hold`, unrolled so that no piece is chosen at run time.
  HGEMM_DEVICE void write_all() {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) write_next();
  }

  // Shared memory must outlive the stores that read it.
  HGEMM_DEVICE void finish() {
    write_rest();
    if (elect_one()) wait_for_stores<0>();
  }

 private:
  // Predicated, because the compiler turns a branch for each piece into an index, and moves `held` to local memory.
  static HGEMM_DEVICE void stage_if(bool wanted, u32 staging, const uint4 (&blocks)[kBlocks]) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const u32 address = staging + swizzled<kWidth * 2>(lane_index() % 16, 2 * i + lane_index() / 16);
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
          "@p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(address),
          "r"(blocks[i].x), "r"(blocks[i].y), "r"(blocks[i].z), "r"(blocks[i].w), "r"(int(wanted))
          : "memory");
    }
  }
};

// Writes the transpose of a block's only tile, whose corner is (row, column), in one box for each slab of 64 rows. It
// passes through `staging`, which may be the pipeline's stages. The block's first kWarps warps call it.
template <class Element, int kWarps, int kSlabs, int kAcross>
HGEMM_DEVICE void store_transposed(const TensorMap& map, u32 staging, u32 warp, int row, int column,
                                   const Fragment (&sums)[kSlabs][kAcross]) {
  constexpr int kSlabBytes = 8 * kAcross * 128;
  ConsumersBarrier<kWarps>::sync();  // Every warp's products have read their last stage.
  const u32 first = warp / 4 * kSlabs;
  const u32 own = staging + first * kSlabBytes + swizzled<128>(lane_index() % 8, warp % 4 * 2 + lane_index() / 8 % 2);
#pragma unroll
  for (int i = 0; i < kSlabs * kAcross; ++i) {
    const Fragment& sum = sums[i / kAcross][i % kAcross];
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(own + 1024 * i),
                 "r"(Element::pack(sum.x, sum.y)), "r"(Element::pack(sum.z, sum.w))
                 : "memory");
  }
  fence_for_tma();
  ConsumersBarrier<kWarps>::sync();  // The boxes are whole.
  if (warp % 4 == 0 && elect_one()) {
#pragma unroll
    for (int i = 0; i < kSlabs; ++i) tma_store(map, column, row + 64 * (first + i), staging + (first + i) * kSlabBytes);
    wait_for_stores<0>();
  }
}

}  // namespace hgemm
