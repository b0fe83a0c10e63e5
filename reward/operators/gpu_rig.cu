// The judge's own kernels for operators. Those that it shares with products are in reward/gpu/harness.cu.
#include <hgemm/element.cuh>

using hgemm::u64;

HGEMM_DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Keeps the stream busy while the host enqueues a call, so that no wait for Python falls between the call's kernels.
extern "C" __global__ void gemmsmith_hold(u64 duration_ns) {
  const u64 start = now_ns();
  while (now_ns() - start < duration_ns) {
  }
}

// Takes back any claim that an earlier call made on L2 with an `evict_last` policy.
extern "C" __global__ void gemmsmith_release(const char* memory, u64 bytes) {
  const u64 stride = 128 * u64(gridDim.x) * blockDim.x;
  for (u64 i = 128 * (u64(blockIdx.x) * blockDim.x + threadIdx.x); i < bytes; i += stride) {
    asm volatile("applypriority.global.L2::evict_normal [%0], 128;" ::"l"(memory + i) : "memory");
  }
}
