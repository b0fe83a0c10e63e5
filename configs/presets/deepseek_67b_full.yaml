# 56 H100s: 32 learn every weight, 16 sample, 8 time. Each step publishes 126 GiB, so the run needs fast shared storage.
extends: deepseek_67b_lora
policy:
  lora_rank: 0
train:
  groups: 32
learner:
  ranks: 32
  micro_batch_tokens: 4096
  learning_rate: 1e-6
  supervised_learning_rate: 1e-5
rollout:
  replicas: 4
reward:
  replicas: 8
compile:
  replicas: 4
tracking:
  upload_policy: false
