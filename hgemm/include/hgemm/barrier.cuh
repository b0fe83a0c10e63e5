// PTX of sm_90: barriers, clusters and distributed shared memory. Addresses are shared-memory addresses.
#pragma once
#include <hgemm/element.cuh>

namespace hgemm {

// The address of the same variable in block `rank` of this cluster.
HGEMM_DEVICE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

struct Barrier {
  u32 address;

  HGEMM_DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  HGEMM_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  HGEMM_DEVICE void arrive_in_block(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }
  // Arrives, and holds the phase open until `bytes` more have been delivered.
  HGEMM_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Returns once the phase of this parity has completed. On a new barrier, parity 1 counts as completed.
  HGEMM_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Makes this thread's `Barrier::init` calls visible to the cluster and to the copy engine.
HGEMM_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// One of the block's numbered barriers, at which only kWarps of its warps meet. `__syncthreads` has number 0.
template <int kNumber, int kWarps>
struct WarpsBarrier {
  static HGEMM_DEVICE void arrive() { asm volatile("bar.arrive %0, %1;" ::"n"(kNumber), "n"(32 * kWarps) : "memory"); }
  static HGEMM_DEVICE void sync() { asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(32 * kWarps) : "memory"); }
};

template <int kWarps>
using OpeningBarrier = WarpsBarrier<1, kWarps>;
template <int kWarps>
using ConsumersBarrier = WarpsBarrier<2, kWarps>;

HGEMM_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
HGEMM_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores 16 bytes in block `rank`, and counts them on that block's `barrier`.
HGEMM_DEVICE void send(u32 address, Barrier barrier, u32 rank, float4 value) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   in_block(address, rank)),
               "r"(in_block(barrier.address, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

// True in one lane of the warp, the same one each time.
HGEMM_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

}  // namespace hgemm
