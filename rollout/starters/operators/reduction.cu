// launch: op grid=R block=$threads
// A block takes a row. Its warps fold by shuffles, and then meet in shared memory.
#include <$header>
constexpr int THREADS = $threads;
template <bool MAX, class Term>
__device__ float fold(int count, Term term) {
  __shared__ float parts[THREADS / 32];
  auto join = [](float a, float b) { return MAX ? fmaxf(a, b) : a + b; };
  float all = MAX ? -3e38f : 0;
  for (int i = threadIdx.x; i < count; i += THREADS) all = join(all, term(i));
  for (int d = 16; d; d /= 2) all = join(all, __shfl_xor_sync(~0u, all, d));
  __syncthreads();  // An earlier fold has read the parts.
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = all;
  __syncthreads();  // Every part is written.
  all = parts[0];
  for (int i = 1; i < THREADS / 32; ++i) all = join(all, parts[i]);
  return all;
}
extern "C" __global__ void op($parameters) {
  auto at = [&](int i) { return float(x[blockIdx.x * C + i]); };
  const float top = fold<true>(C, at);  // only row_max logsumexp softmax log_softmax
  const float sum = fold<false>(C, [&](int i) { return expf(at(i) - top); });  // only logsumexp softmax log_softmax
  const float sum = fold<false>(C, at);  // only row_sum
  const float mean = fold<false>(C, at) / C;  // only row_mean row_variance layer_norm
  const float squares = fold<false>(C, [&](int i) { return (at(i) - mean) * (at(i) - mean); });  // only row_variance layer_norm
  const float squares = fold<false>(C, [&](int i) { return at(i) * at(i); });  // only row_norm rms_norm
  if (threadIdx.x == 0) {  // only row_sum row_mean row_max row_norm row_variance logsumexp
  for (int i = threadIdx.x; i < C; i += THREADS) {  // only softmax log_softmax layer_norm rms_norm
    float value = sum;  // only row_sum
    float value = mean;  // only row_mean
    float value = top;  // only row_max
    float value = sqrtf(squares);  // only row_norm
    float value = squares / (C - 1);  // only row_variance
    float value = top + logf(sum);  // only logsumexp
    float value = expf(at(i) - top) / sum;  // only softmax
    float value = at(i) - top - logf(sum);  // only log_softmax
    float value = (at(i) - mean) / sqrtf(squares / C + 1e-5f) * float(w[i]) + float(b[i]);  // only layer_norm
    float value = at(i) / sqrtf(squares / C + 1e-5f) * float(w[i]);  // only rms_norm
    $followers
    out[blockIdx.x] = value;  // only row_sum row_mean row_max row_norm row_variance logsumexp
    out[blockIdx.x * C + i] = value;  // only softmax log_softmax layer_norm rms_norm
  }
}
