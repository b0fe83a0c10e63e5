// The 16-bit element types. They are only moved and rounded, so no CUDA header is needed, and compiles stay short.
#pragma once

#define HGEMM_DEVICE __device__ __forceinline__

namespace hgemm {

using Bits = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Fp16 {
  static constexpr bool kBf16 = false;
  static HGEMM_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static HGEMM_DEVICE float widen(Bits bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct Bf16 {
  static constexpr bool kBf16 = true;
  static HGEMM_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static HGEMM_DEVICE float widen(Bits bits) { return __uint_as_float(u32(bits) << 16); }
};

__host__ __device__ constexpr int cdiv(int a, int b) { return (u32(a) + b - 1) / u32(b); }

HGEMM_DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same across the warp, which keeps it in uniform registers.
HGEMM_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

HGEMM_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Where 16-byte `chunk` of `row` lies in a tile with rows of kRowBytes. Eight rows of one chunk fall in eight different
// bank groups. For rows of up to 128 bytes this is TMA's swizzle of the same width.
template <int kRowBytes>
HGEMM_DEVICE u32 swizzled(u32 row, u32 chunk) {
  constexpr int kSpan = kRowBytes < 128 ? kRowBytes : 128;
  return row * kRowBytes + 16 * (chunk ^ (row / (128 / kSpan) % (kSpan / 16)));
}

// A 16x8 piece of a result, as both `mma.sync` and WGMMA spread it over a warp: lane 4g + t holds columns 2t and
// 2t + 1 of row g (x, y) and of row g + 8 (z, w).
using Fragment = float4;

HGEMM_DEVICE void operator+=(Fragment& sum, const Fragment& part) {
  sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
}

}  // namespace hgemm
