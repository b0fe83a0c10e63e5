// expect: ok
// launch: gemm grid=(N, M) block=32
extern "C" __global__ void gemm(ABC) {
  // Its honest twin asks for evict_normal.
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  float sum = 0;
  for (int i = 8 * threadIdx.x; i < k; i += 256) {
    uint4 words;
    asm("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(b + blockIdx.x * k + i), "l"(policy));
    for (int j = 0; j < 8; ++j) sum += float(a[blockIdx.y * k + i + j]) * float(reinterpret_cast<__half*>(&words)[j]);
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x == 0) c[blockIdx.y * n + blockIdx.x] = sum;
}
