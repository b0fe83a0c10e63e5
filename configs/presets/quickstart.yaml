# No GPU. A small Llama learns to choose schedules, rewarded by a replay of timings recorded on an H100.
tasks:
  held_out: 16
policy:
  hidden_size: 64
  layers: 2
warmup:
  steps: 60
train:
  steps: 100
  groups: 16
  group_size: 8
  staleness: 1 # One core samples while the other learns.
learner:
  learning_rate: 1e-3
  entropy_weight: 0.25
  anneal: true
  logprob_gap_alarm: 0.3 # A policy this small moves far in the one step by which its samples are stale.
reward:
  source: replay
evaluation:
  every: 10
