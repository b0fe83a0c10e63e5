# No GPU. A small Llama learns schedules for any shape, from a replay of H100 timings on shapes off the grid.
tasks:
  held_out: 0 # `gemmsmith compare` has shapes of its own.
policy:
  hidden_size: 96
  layers: 3
warmup:
  steps: 2500
  batch: 64
  teacher_shapes: 8000
  anneal: true
train:
  steps: 60
  groups: 32
  group_size: 8
  staleness: 1 # One core samples while the other learns.
learner:
  learning_rate: 5e-5
  entropy_weight: 0.02
  anneal: true
reward:
  source: replay
  replay_file: h100_off_grid
