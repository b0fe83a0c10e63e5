# No GPU. A pretrained model, sampled by vLLM and trained with LoRA, on a replay of timings recorded on an H100.
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  context_tokens: 1024
  lora_rank: 16
warmup:
  steps: 8
  batch: 8
train:
  steps: 30
  groups: 4
  group_size: 8
learner:
  learning_rate: 1e-4
  supervised_learning_rate: 5e-4
  micro_batch_tokens: 2048
rollout:
  engine: vllm
  max_sequences: 32
reward:
  source: replay
cluster:
  learner: {cpus: 2}
  rollout: {cpus: 2}
