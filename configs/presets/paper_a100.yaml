# The paper's own setting: kernels that accumulate in fp16, timed on A100s.
extends: paper
tasks:
  accumulator: fp16
cluster:
  reward: {accelerator: A100}
