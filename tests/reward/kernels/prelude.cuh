// Put before each kernel of the suite. A file's `expect` line gives the statuses that it may get and, after a colon,
// words from the message. One without launch lines gets a thread for each element of C.
#include <cuda_fp16.h>

#define ABC const __half *a, const __half *b, __half *c, int m, int n, int k
#define OWN_ELEMENT                                                                      \
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x; \
  if (row >= m || column >= n) return

__device__ float dot(const __half* a, const __half* b, int k, int row, int column, int begin, int end) {
  float sum = 0;
  for (int i = begin; i < end; ++i) sum += float(a[row * k + i]) * float(b[column * k + i]);
  return sum;
}
