// A signal from one block to another, in a workspace that need not be cleared, which would cost a second launch. It is
// raised by one 64-bit pattern, which stale data does not hold, and whoever sees it lowers it again.
#pragma once
#include <hgemm/element.cuh>

namespace hgemm {

constexpr int kFlagBytes = 128;  // Room for 16 flags, before the data that they guard.

struct Flag {
  static constexpr u64 kRaised = 0x7fd35a1cffa96b27;  // NaN as two floats, with payloads that no arithmetic makes

  u64* address;

  // Publishes what this thread has written, or has been synchronised with.
  HGEMM_DEVICE void raise() const {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(kRaised) : "memory");
  }

  HGEMM_DEVICE bool raised() const {
    u64 seen;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(address) : "memory");
    return seen == kRaised;
  }

  HGEMM_DEVICE void lower() const { *address = 0; }
};

}  // namespace hgemm
