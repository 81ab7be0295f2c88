"""Measure how language models learn and forget facts during training."""
