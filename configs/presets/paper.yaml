# CUDA-L2's three stages: continued pre-training, RL on general kernels, and contrastive HGEMM RL.
# Make the corpus first, with `gemmsmith corpus`. The paper's constants are not known, so these are this project's.
extends: deepseek_67b_full
corpus:
  dir: corpus
pretrain:
  steps: 500
  batch: 256
general:
  steps: 300
train:
  references: 2
learner:
  kl_weight: 0.01
