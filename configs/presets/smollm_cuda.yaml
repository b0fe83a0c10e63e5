# One H100 and vLLM. A pretrained model learns to write whole CUDA files for tiny and decode shapes, with no grammar.
# Make the corpus first: docs/writing_cuda.md has the command.
tasks:
  shapes: [writer]
  held_out_shapes: [writer_held_out]
  widen_steps: 12
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  context_tokens: 5120
  lora_rank: 16
corpus:
  dir: corpus
pretrain:
  steps: 40
  batch: 32
  references: 0
  learning_rate: 5e-4
  validation: 64
  validate_every: 20
warmup:
  kernels: composed
  steps: 640 # Launch lines are learnt last, and abruptly. docs/writing_cuda.md has the experiment.
  batch: 32
  anneal: true # One wrong token in 500 spoils a file, so the warm-up must end on small steps.
train:
  steps: 28
  groups: 8
  group_size: 8
  starters: 4
  exemplars: 2
  best_exemplar: true
  bare_share: 0.25
  borrowed_share: 0.25
  discount: 0.2
  staleness: 1 # The cores compile the next step's candidates while the card times this one's.
  patience: 3
learner:
  supervised_learning_rate: 1e-3
  learning_rate: 1e-4
  warmup_steps: 4
  minibatches: 2
  negative_weight: 0 # It cost a small Llama no speed, and kept it correct. docs/writing_cuda.md has the experiment.
  micro_batch_tokens: 32768
  anneal: true
rollout:
  engine: vllm
  form: source
  grammar: false
  turns: 2
  max_answer_tokens: 1024
  gpu_memory_share: 0.3
  max_sequences: 256
  merge_adapter: true
reward:
  source: live
  replicas: 1
  score:
    kind: improvement
  judge: # A policy learns from many rough times sooner than from a few exact ones.
    run_timeout_s: 5
    require_dry_run: true
    max_device_faults: 0
    confirm_calls: 7
    short_confirm_calls: 9
    promising_speedup: 0.8
evaluation:
  search_schedules: 0 # `gemmsmith eval` has this policy's rivals.
cluster:
  device: cuda
  share_gpu: true
