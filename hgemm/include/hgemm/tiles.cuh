// Which tile of C a block computes, and which part of K.
#pragma once
#include <hgemm/element.cuh>

namespace hgemm {

struct Tile {
  int row, column;
};

// Numbers tiles down bands of `group` rows, with odd bands running right to left. Tiles in flight together then form a
// compact patch, whose operands are shared through L2.
HGEMM_DEVICE Tile banded_tile(u32 index, u32 rows, u32 columns, u32 group) {
  const u32 band = index / (group * columns), inside = index % (group * columns);
  const u32 height = min(group, rows - band * group), column = inside / height;
  return {int(band * group + inside % height), int(band % 2 ? columns - 1 - column : column)};
}

struct Range {
  int begin, end;
};

// Share `part` of `steps`, cut as evenly as possible into `parts`.
HGEMM_DEVICE Range share(u32 steps, u32 part, u32 parts) {
  return {int(steps * part / parts), int(steps * (part + 1) / parts)};
}

}  // namespace hgemm
