# One H100 and vLLM. A pretrained model chooses among all legal schedules, and each is compiled, checked and timed live.
extends: smollm
tasks:
  shapes: [grid]
  max_volume: 8589934592 # 2^33
  held_out: 48
  limit: 160 # With fewer, the policy goes on improving on them alone. Each costs a tuning of cuBLASLt.
warmup:
  steps: 16
  batch: 16
train:
  steps: 120
  groups: 12
  group_size: 12
  self_imitation: 4 # Without it, the policy forgets split K before it has learnt which shapes need it.
  staleness: 1 # The cores compile the next step's candidates while the card times this one's.
learner:
  micro_batch_tokens: 16384
  learning_rate: 2e-4
  entropy_weight: 0.15 # Without it, the policy soon gives one schedule for every shape.
  anneal: true
  logprob_gap_alarm: 0.5 # Its samples are a step stale.
rollout:
  gpu_memory_share: 0.3
  max_sequences: 256
  describe_shape: true
reward:
  source: live
  judge: # A policy learns from many rough times sooner than from a few exact ones.
    require_dry_run: true
    max_device_faults: 0
    confirm_calls: 5
    short_confirm_calls: 5
    promising_speedup: 0.8
evaluation:
  every: 40
  search_schedules: 16
cluster:
  device: cuda
  share_gpu: true
