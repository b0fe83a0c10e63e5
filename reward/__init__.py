"""Judges candidates: compiles, checks, times and scores them."""
