"""Ray actors around the rollout, reward and learner roles, and their pools."""
