"""Corpora, the injection schedule, splicing, the training loop and hooks for other trainers."""
