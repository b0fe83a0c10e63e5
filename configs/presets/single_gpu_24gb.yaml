# single_gpu on a 24 GB card, which holds one copy of the model: the idle role's waits in host memory.
extends: single_gpu
tasks:
  max_volume: 8589934592 # 2^33
policy:
  context_tokens: 4096
  lora_rank: 16
learner:
  offload_when_idle: true
  offload_optimizer: true
  micro_batch_tokens: 4096
  logprob_chunk_tokens: 256
rollout:
  max_answer_tokens: 1280
  max_sequences: 32
  gpu_memory_share: 0.8
  cuda_graphs: false
cluster:
  gpu_gib: 23.5
