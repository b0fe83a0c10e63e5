// The direct family, for products so small or skinny that latency is the cost. There is no staging and no descriptor:
// a warp's first instructions load its `mma.sync` operands from global memory.
//
// A sum over K does not care about order. So each lane loads 16 contiguous bytes of a row, and feeds them to two
// instructions in place of the scattered pairs that `mma.sync` would call its own. A and B are permuted alike.
#pragma once
#include <hgemm/split_sum.cuh>
#include <hgemm/epilogue.cuh>
#include <hgemm/mma.cuh>

namespace hgemm {

template <class Config>
class Direct {
  using Element = typename Config::Element;

  static constexpr int kDown = Config::m / 16, kAcross = Config::n / 8, kLoads = Config::k / 32;
  static constexpr int kWarps = Config::wide * Config::deep;
  static constexpr int kBlockAcross = Config::wide * kAcross, kFragments = kDown * kBlockAcross;

  using Sum = ClusterSum<kFragments, Config::split>;
  using Sums = Fragment[kDown][kAcross];

  // Adds up this warp's share of K: every (deep * split)th run of Config::k, starting with run `first`.
  static HGEMM_DEVICE void multiply(Sums& sums, const Bits* a, const Bits* b, int m, int n, int k, int row, int column,
                                    int first) {
    row += lane_index() / 4, column += lane_index() / 4;
    int start = first * Config::k;
#pragma unroll 1
    do {
      const int offset = start + lane_index() % 4 * 8;
      uint4 left[kLoads][2 * kDown], right[kLoads][kAcross];
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const bool inside = offset + 32 * load < k;
#pragma unroll
        for (int i = 0; i < kAcross; ++i) {
          const int y = column + 8 * i;
          right[load][i] = load_or_zero(b + u64(u32(y)) * u32(k) + u32(offset) + 32 * load, inside && y < n);
        }
#pragma unroll
        for (int i = 0; i < 2 * kDown; ++i) {
          const int y = row + 8 * i;
          left[load][i] = load_or_zero(a + u64(u32(y)) * u32(k) + u32(offset) + 32 * load, inside && y < m);
        }
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
#pragma unroll
        for (int i = 0; i < kDown * kAcross; ++i) {
          const int down = i / kAcross, across = i % kAcross;
          const uint4 top = left[load][2 * down], bottom = left[load][2 * down + 1], other = right[load][across];
          mma<Element>(sums[down][across], {top.x, bottom.x, top.y, bottom.y}, other.x, other.y);
          mma<Element>(sums[down][across], {top.z, bottom.z, top.w, bottom.w}, other.z, other.w);
        }
      }
    } while ((start += Config::k * Config::deep * Config::split) < k);
  }

  // Adds up the sums of the block's warps, and calls `emit(index, sum)` for each fragment of its tile.
  template <class Emit>
  static HGEMM_DEVICE void add_warps(const Sums& sums, int warp, Emit emit) {
    __shared__ Fragment parts[kFragments][Config::deep][32];
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int index = i / kAcross * kBlockAcross + warp / Config::deep * kAcross + i % kAcross;
      parts[index][warp % Config::deep][lane_index()] = sums[i / kAcross][i % kAcross];
    }
    __syncthreads();  // Every warp's parts are written.
#pragma unroll 1
    for (int index = warp; index < kFragments; index += kWarps) {
      Fragment sum = parts[index][0][lane_index()];
#pragma unroll
      for (int part = 1; part < Config::deep; ++part) sum += parts[index][part][lane_index()];
      emit(index, sum);
    }
  }

 public:
  static HGEMM_DEVICE void run(const Bits* a, const Bits* b, Bits* c, int m, int n, int k) {
    const u32 warp = threadIdx.x / 32;
    const int row = blockIdx.y * Config::m, column = blockIdx.x * Config::wide * Config::n;
    const int warp_column = column + warp / Config::deep * Config::n;
    const Output<Element> output = {c, m, n};
    auto store = [&](u32 index, Fragment sum) {
      output.store(row + index / kBlockAcross * 16, column + index % kBlockAcross * 8, sum);
    };
    Sums sums = {};

    if constexpr (Config::split > 1) {
      __shared__ Fragment inbox[Sum::Layout::kBytes / sizeof(Fragment)];
      __shared__ u64 barrier;
      const Sum total = {inbox, {shared_address(&barrier)}, 0, blockIdx.z};
      if (threadIdx.x == 0) total.init(), publish_barriers();
      cluster_arrive();
      multiply(sums, a, b, m, n, k, row, warp_column, blockIdx.z * Config::deep + warp % Config::deep);
      cluster_wait();  // Every block's inbox is open.
      add_warps(sums, warp, [&](u32 index, Fragment sum) { total.contribute(index, sum); });
      total.template collect<kWarps>(warp, store);
    } else {
      multiply(sums, a, b, m, n, k, row, warp_column, warp % Config::deep);
      if constexpr (Config::deep > 1) {
        add_warps(sums, warp, store);
      } else {
#pragma unroll
        for (int down = 0; down < kDown; ++down) output.store(row + 16 * down, warp_column, sums[down]);
      }
    }
  }
};

}  // namespace hgemm
