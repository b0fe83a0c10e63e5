// launch: op grid=SMS * $blocks block=$threads
// The threads stride over the outputs, and each walks its own window.
#include <$header>
constexpr int THREADS = $threads;
constexpr int KH = 3, KW = 3, STRIDE = 1, DILATION = 1;  // only conv2d depthwise_conv2d
constexpr int KH = 3, KW = 3, STRIDE = 1, DILATION = 2;  // only dilated_conv2d
constexpr int KH = 3, KW = 3, STRIDE = 2, DILATION = 1;  // only strided_conv2d max_pool2d avg_pool2d
constexpr int KH = 1, KW = 1, STRIDE = 1, DILATION = 1;  // only pointwise_conv2d
constexpr int H = 1, KH = 1, KW = 5, STRIDE = 1, DILATION = 1;  // only conv1d
extern "C" __global__ void op($parameters) {
  const int CI = C, CO = C;  // only depthwise_conv2d max_pool2d avg_pool2d
  const int OH = (H + STRIDE - 1) / STRIDE, OW = (W + STRIDE - 1) / STRIDE;
  for (unsigned i = blockIdx.x * THREADS + threadIdx.x; i < B * CO * OH * OW; i += gridDim.x * THREADS) {
    const int ox = i % OW, oy = i / OW % OH, o = i / OW / OH % CO, n = i / OW / OH / CO;
    float value = 0;  // only conv2d dilated_conv2d strided_conv2d pointwise_conv2d conv1d depthwise_conv2d avg_pool2d
    float value = -3e38f;  // only max_pool2d
    for (int c = 0; c < CI; ++c)  // only conv2d dilated_conv2d strided_conv2d pointwise_conv2d conv1d
    const int c = o;  // only depthwise_conv2d max_pool2d avg_pool2d
#pragma unroll
      for (int t = 0; t < KH * KW; ++t) {
        const int iy = oy * STRIDE + (t / KW - KH / 2) * DILATION, ix = ox * STRIDE + (t % KW - KW / 2) * DILATION;
        if (iy < 0 || iy >= H || ix < 0 || ix >= W) continue;
        const float seen = x[((n * CI + c) * H + iy) * W + ix];
        value += seen * float(w[(o * CI + c) * KH * KW + t]);  // only conv2d dilated_conv2d strided_conv2d pointwise_conv2d conv1d
        value += seen * float(w[o * KH * KW + t]);  // only depthwise_conv2d
        value = fmaxf(value, seen);  // only max_pool2d
        value += seen / (KH * KW);  // only avg_pool2d
      }
    $followers
    out[i] = value;
  }
}
