# No GPU. A small Llama learns to choose schedules, rewarded by a replay of timings recorded on an H100.
policy:
  hidden_size: 64
  layers: 2
warmup:
  steps: 60
train:
  steps: 100
  groups: 16
  group_size: 8
  staleness: 1
learner:
  learning_rate: 1e-3
  entropy_weight: 0.25
  anneal: true
reward:
  source: replay
