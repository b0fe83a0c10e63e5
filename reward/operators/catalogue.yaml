# The operators of general-kernel RL, in groups that share their sizes. An operator may replace its group's `inputs`
# and `out`. Inputs are normally distributed, and `w` is divided by the root of `fan_in`. The operators of the group
# marked `follows` may also be chained after any other.

- family: elementwise
  follows: true
  sizes: R, C
  values: [512x1024, 4096x768, 1000x3000, 8192x2048]
  inputs: {x: "R, C"}
  out: R, C
  operators:
    relu: {reference: F.relu(x)}
    leaky_relu: {reference: "F.leaky_relu(x, 0.1)"}
    elu: {reference: F.elu(x)}
    gelu: {reference: F.gelu(x)}
    silu: {reference: F.silu(x)}
    sigmoid: {reference: torch.sigmoid(x)}
    tanh: {reference: torch.tanh(x)}
    softsign: {reference: F.softsign(x)}
    hardswish: {reference: F.hardswish(x)}
    clamp: {reference: "x.clamp(-0.5, 0.5)"}
    affine: {reference: 1.5 * x - 0.25}

- family: elementwise
  sizes: R, C
  values: [512x1024, 4096x768, 1000x3000, 8192x2048]
  inputs: {x: "R, C", y: "R, C"}
  out: R, C
  operators:
    add: {reference: x + y}
    multiply: {reference: x * y}
    swiglu: {reference: F.silu(x) * y}
    bias: {reference: x + b, inputs: {x: "R, C", b: C}}

- family: reduction
  sizes: R, C
  values: [4096x256, 2048x1024, 1000x3000, 256x16384]
  inputs: {x: "R, C"}
  out: R
  operators:
    row_sum: {reference: x.sum(-1)}
    row_mean: {reference: x.mean(-1)}
    row_max: {reference: x.amax(-1)}
    row_norm: {reference: "torch.linalg.vector_norm(x, dim=-1)"}
    row_variance: {reference: x.var(-1)}
    logsumexp: {reference: x.logsumexp(-1)}
    softmax: {reference: x.softmax(-1), out: "R, C"}
    log_softmax: {reference: x.log_softmax(-1), out: "R, C"}
    layer_norm: {reference: "F.layer_norm(x, (C,), w, b)", inputs: {x: "R, C", w: C, b: C}, out: "R, C"}
    rms_norm: {reference: "F.rms_norm(x, (C,), w, 1e-5)", inputs: {x: "R, C", w: C}, out: "R, C"}

- family: linear_algebra
  sizes: M, N, K
  values: [192x320x96, 768x768x384, 1000x520x264, 24x3072x768]
  out: M, N
  fan_in: K
  operators:
    matmul: {reference: x @ w, inputs: {x: "M, K", w: "K, N"}}
    matmul_transposed: {reference: x.T @ w, inputs: {x: "K, M", w: "K, N"}}
    linear: {reference: "F.linear(x, w, b)", inputs: {x: "M, K", w: "N, K", b: N}}
    linear_residual: {reference: "F.linear(x, w) + y", inputs: {x: "M, K", w: "N, K", y: "M, N"}}
    triangular_matmul: {reference: x.tril() @ w, inputs: {x: "M, K", w: "K, N"}}

- family: linear_algebra
  sizes: B, M, N, K
  values: [256x16x16x16, 64x96x96x48, 12x200x136x72, 8x384x384x96]
  out: B, M, N
  fan_in: K
  operators:
    batched_matmul: {reference: x @ w, inputs: {x: "B, M, K", w: "B, K, N"}}

- family: convolution
  sizes: B, CI, CO, H, W
  values: [8x3x16x64x64, 4x16x32x56x56, 16x32x32x14x14, 2x8x24x75x101]
  inputs: {x: "B, CI, H, W", w: "CO, CI, 3, 3"}
  out: B, CO, H, W
  fan_in: 9 * CI
  operators:
    conv2d: {reference: "F.conv2d(x, w, padding=1)"}
    dilated_conv2d: {reference: "F.conv2d(x, w, padding=2, dilation=2)"}
    strided_conv2d: {reference: "F.conv2d(x, w, stride=2, padding=1)", out: "B, CO, cdiv(H, 2), cdiv(W, 2)"}
    pointwise_conv2d: {reference: "F.conv2d(x, w)", inputs: {x: "B, CI, H, W", w: "CO, CI, 1, 1"}, fan_in: CI}

- family: convolution
  sizes: B, C, H, W
  values: [8x32x56x56, 32x96x28x28, 4x16x125x175, 64x256x7x7]
  inputs: {x: "B, C, H, W"}
  out: B, C, cdiv(H, 2), cdiv(W, 2)
  operators:
    depthwise_conv2d:
      reference: F.conv2d(x, w, padding=1, groups=C)
      inputs: {x: "B, C, H, W", w: "C, 1, 3, 3"}
      out: B, C, H, W
      fan_in: "9"
    max_pool2d: {reference: "F.max_pool2d(x, 3, 2, 1)"}
    avg_pool2d: {reference: "F.avg_pool2d(x, 3, 2, 1)"}

- family: convolution
  sizes: B, CI, CO, W
  values: [16x4x16x4096, 8x32x32x1024, 4x16x48x3001, 64x24x24x200]
  out: B, CO, W
  fan_in: 5 * CI
  operators:
    conv1d: {reference: "F.conv1d(x, w, padding=2)", inputs: {x: "B, CI, W", w: "CO, CI, 5"}}

- family: attention
  sizes: B, H, S, D
  values: [8x8x64x32, 2x8x256x64, 4x4x200x48, 1x8x512x128]
  inputs: {q: "B, H, S, D", k: "B, H, S, D", v: "B, H, S, D"}
  out: B, H, S, D
  operators:
    attention: {reference: "F.scaled_dot_product_attention(q, k, v)"}
    causal_attention: {reference: "F.scaled_dot_product_attention(q, k, v, is_causal=True)"}
    window_attention:
      reference: F.scaled_dot_product_attention(q, k, v, q.new_ones(S, S, dtype=torch.bool).tril().triu(-15))
    multi_query_attention:
      reference: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
      inputs: {q: "B, H, S, D", k: "B, 1, S, D", v: "B, 1, S, D"}
    decode_attention:
      reference: F.scaled_dot_product_attention(q, k, v)
      inputs: {q: "B, H, 1, D", k: "B, H, S, D", v: "B, H, S, D"}
      out: B, H, 1, D
