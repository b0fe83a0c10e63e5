# 20 H100s. A 72B model with LoRA, whose longer context holds more exemplars, longer files and a second turn.
extends: deepseek_67b_lora
policy:
  model: Qwen/Qwen2.5-72B-Instruct
  context_tokens: 24576
train:
  exemplars: 3
learner:
  micro_batch_tokens: 24576
rollout:
  replicas: 2
  turns: 2
  max_answer_tokens: 6144
