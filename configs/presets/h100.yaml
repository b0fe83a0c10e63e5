# One GPU. A small Llama chooses among all legal schedules, and each is compiled, checked and timed live.
tasks:
  shapes: [grid]
  max_volume: 34359738368 # 2^35
  held_out: 48
  limit: 160 # Each shape costs a tuning of cuBLASLt.
warmup:
  steps: 40
  batch: 64
train:
  steps: 70
  groups: 12
  group_size: 16
  staleness: 1 # The cores compile the next step's candidates while the card times this one's.
learner:
  entropy_weight: 0.1
  anneal: true
  logprob_gap_alarm: 0.3 # A policy this small moves far in the one step by which its samples are stale.
reward:
  source: live
  judge: # A policy learns from many rough times sooner than from a few exact ones.
    confirm_calls: 5
    short_confirm_calls: 5
    promising_speedup: 0.8
cluster:
  device: cuda
  share_gpu: true
