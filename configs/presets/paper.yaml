# CUDA-L2's continued pre-training and its contrastive HGEMM RL. Its general-kernel RL, between them, is not built.
# Make the corpus first, with `gemmsmith corpus`. The paper's constants are not known, so these are this project's.
extends: deepseek_67b_full
corpus:
  dir: corpus
pretrain:
  steps: 500
  batch: 256
train:
  references: 2
learner:
  kl_weight: 0.01
