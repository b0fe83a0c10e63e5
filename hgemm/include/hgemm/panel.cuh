// One operand's share of a pipeline stage in the Hopper family, and the tensor copies that fill it.
#pragma once
#include <hgemm/tma.cuh>

namespace hgemm {

// An operand in global memory. The copy engine takes many times longer over a row that lies past the matrix than over
// one inside it, so a trimmed panel loads the last rows through `edge`, whose box ends where the matrix does.
struct Matrix {
  const TensorMap &map, *edge;
  int rows;
};

// kRows x 64 of an operand in shared memory. The kSharers blocks that need it each load a slice for all of them.
// With kRun above 0, the rows come from the operand's first and second halves by turns, kRun at a time.
// With kTrimmed, rows past the matrix keep whatever they held. They feed only results that are never stored.
template <int kRows, bool kKMajor, int kSharers, bool kReadOnce, int kRun = 0, bool kTrimmed = false>
struct Panel {
  static_assert(!kTrimmed || (kKMajor && !kRun), "a trimmed panel is one box of whole rows");
  static constexpr int kBytes = kRows * 128;
  static constexpr int kStepBytes = kKMajor ? 32 : 2048;  // from one 16 of K to the next
  static constexpr int kBoxRows = !kKMajor ? 64 : kRun ? kRun : kRows, kSliceRows = kRows / kSharers;

  // Where the matrix's last slice starts. A slice past it loads that one again: a block that sent nothing would let its
  // peers run ahead of it, and their arrivals could then count towards the wrong phase.
  static HGEMM_DEVICE int edge_row(const Matrix& matrix) { return u32(matrix.rows - 1) / kSliceRows * kSliceRows; }

  static HGEMM_DEVICE const TensorMap& map_at(const Matrix& matrix, int row) {
    return kTrimmed && row >= edge_row(matrix) ? *matrix.edge : matrix.map;
  }

  // What all the sharers' slices come to, in the panel that starts at `row`.
  static HGEMM_DEVICE u32 bytes(const Matrix& matrix, int row) {
    if constexpr (!kTrimmed) return kBytes;
    u32 rows = 0;
#pragma unroll
    for (int i = 0; i < kSharers; ++i)
      rows += row + i * kSliceRows < edge_row(matrix) ? kSliceRows : matrix.rows - edge_row(matrix);
    return rows * 128;
  }

  static HGEMM_DEVICE void load(u32 panel, const Matrix& matrix, int row, int k, Barrier full, int slice,
                                Bits sharers) {
    const int first = slice * kSliceRows, from = kTrimmed ? min(row, edge_row(matrix) - first) : row;
    load(panel, map_at(matrix, row + first), from, k, full, slice, sharers, matrix.rows / 2);
  }

  // The second half starts at row `half`.
  static HGEMM_DEVICE void load(u32 panel, const TensorMap& map, int row, int k, Barrier full, int slice, Bits sharers,
                                int half = 0) {
    const int first = slice * (kKMajor ? kBoxRows : 64) / kSharers;
#pragma unroll
    for (int box = 0; box < kRows / kBoxRows; ++box) {
      const u32 destination = panel + box * kBoxRows * 128 + first * 128;
      constexpr int kBoxes = kRun ? kRun / kBoxRows : 1;  // in a run
      const int source = kRun
                             ? row / 2 + box / kBoxes % 2 * half + (box / kBoxes / 2 * kBoxes + box % kBoxes) * kBoxRows
                             : row + (kKMajor ? 0 : kBoxRows * box);
      const int y = (kKMajor ? source : k) + first, x = kKMajor ? k : source;
      if constexpr (kReadOnce && kSharers > 1) {
        tma_multicast_once(destination, map, y, x, full, sharers);
      } else if constexpr (kReadOnce) {
        tma_load_once(destination, map, y, x, full);
      } else if constexpr (kSharers == 1) {
        tma_load(destination, map, y, x, full);
      } else {
        tma_multicast(destination, map, y, x, full, sharers);
      }
    }
  }
};

}  // namespace hgemm
