// launch: op grid=cdiv(R * C, $threads * $items) block=$threads
// Each thread takes a few elements, a block's width apart.
#include <$header>
constexpr int THREADS = $threads, ITEMS = $items;
extern "C" __global__ void op($parameters) {
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    const unsigned i = (blockIdx.x * ITEMS + j) * THREADS + threadIdx.x;
    if (i >= R * C) return;
    float value = x[i];
    value += float(y[i]);  // only add
    value *= float(y[i]);  // only multiply
    value *= float(y[i]) / (1 + expf(-value));  // only swiglu
    value += float(b[i % C]);  // only bias
    $followers
    out[i] = value;
  }
}
