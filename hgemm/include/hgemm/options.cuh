// What a family may be asked for beyond its Config. A file that wants any of it derives from NoOptions, sets those
// members anew, and passes the result as the family's second template argument.
#pragma once

namespace hgemm {

enum class Fusion { none, bias, residual, swiglu };

struct NoOptions {
  static constexpr Fusion epilogue = Fusion::none;
  static constexpr int chained = 0;
  // The Hopper family alone reads these.
  static constexpr int dual = 0, eager = 0, staged = 0, pingpong = 0, trim = 0;
};

}  // namespace hgemm
