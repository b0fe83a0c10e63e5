"""Samples answers from a policy and turns them into candidates."""
