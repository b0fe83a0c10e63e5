// launch: op grid=(cdiv(S, $warps), B * H) block=(32, $warps)  // only attention causal_attention window_attention multi_query_attention
// launch: op grid=(1, B * H) block=(32, $warps)  // only decode_attention
// A warp takes a query, and keeps a running softmax as it passes the keys.
#include <$header>
constexpr int WARPS = $warps, SLOTS = $slots;
extern "C" __global__ void op($parameters) {
  const int lane = threadIdx.x, query = blockIdx.x * WARPS + threadIdx.y;
  const int queries = S, head = blockIdx.y;  // only attention causal_attention window_attention
  const int queries = S, head = blockIdx.y / H;  // only multi_query_attention
  const int queries = 1, head = blockIdx.y;  // only decode_attention
  if (query >= queries) return;
  const int at = (blockIdx.y * queries + query) * D;
  float mine[SLOTS], sums[SLOTS] = {}, top = -3e38f, total = 0;
  for (int j = 0, d = lane; j < SLOTS; ++j, d += 32) mine[j] = d < D ? float(q[at + d]) / sqrtf(D) : 0;
  for (int key = 0; key < S; ++key) {  // only attention multi_query_attention decode_attention
  for (int key = 0; key <= query; ++key) {  // only causal_attention
  for (int key = query < 15 ? 0 : query - 15; key <= query; ++key) {  // only window_attention
    const int from = (head * S + key) * D;
    float score = 0;
    for (int j = 0, d = lane; j < SLOTS; ++j, d += 32) score += d < D ? mine[j] * float(k[from + d]) : 0;
    for (int d = 16; d; d /= 2) score += __shfl_xor_sync(~0u, score, d);
    const float next = fmaxf(top, score), kept = expf(top - next), weight = expf(score - next);
    top = next, total = total * kept + weight;
    for (int j = 0, d = lane; j < SLOTS; ++j, d += 32) sums[j] = sums[j] * kept + (d < D ? weight * float(v[from + d]) : 0);
  }
  for (int j = 0, d = lane; j < SLOTS && d < D; ++j, d += 32) {
    float value = sums[j] / total;
    $followers
    out[at + d] = value;
  }
}
