// launch: op grid=rows block=hidden
extern "C" __global__ void op(const float* x, const float* norm_weight, const float* norm_bias,
                              const float* projection_weight, const float* projection_bias, const float* gate,
                              float* out, int rows, int features, int hidden) {
  x += blockIdx.x * features;
  float mean = 0, variance = 0, sum = projection_bias[threadIdx.x];
  for (int i = 0; i < features; ++i) mean += x[i] / features;
  for (int i = 0; i < features; ++i) variance += (x[i] - mean) * (x[i] - mean) / features;
  for (int i = 0; i < features; ++i) {
    const float normalised = (x[i] - mean) / sqrtf(variance + 1e-5f) * norm_weight[i] + norm_bias[i];
    sum += normalised * projection_weight[threadIdx.x * features + i];
  }
  out[blockIdx.x * hidden + threadIdx.x] = sum * gate[threadIdx.x] * 0.5f;
}
