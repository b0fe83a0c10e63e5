# The h100 run on the worker groups of cluster/deploy/raycluster.yaml, where each role has GPUs of its own.
extends: h100
reward:
  replicas: 2
cluster:
  share_gpu: false
  learner: {resource: learner, cpus: 4}
  rollout: {resource: rollout, cpus: 4}
  reward: {resource: reward, cpus: 2, accelerator: H100, max_replicas: 8}
  compile: {resource: compile, cpus: 16, max_replicas: 8}
