# One GPU. A small Llama chooses among all legal schedules, and each is compiled, checked and timed live.
tasks:
  shapes: [grid]
  max_volume: 34359738368 # 2^35
  held_out: 48
  limit: 160
warmup:
  steps: 100
  batch: 128
train:
  steps: 90
  groups: 12
  group_size: 16
  staleness: 1 # The cores compile the next step's candidates while the card times this one's.
learner:
  entropy_weight: 0.25
  anneal: true
reward:
  source: live
cluster:
  device: cuda
  share_gpu: true
