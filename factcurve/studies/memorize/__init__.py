"""Continual memorization: what later training does to memorized facts, with REMIX and its baselines."""
