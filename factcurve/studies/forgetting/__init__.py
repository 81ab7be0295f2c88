"""Scaling laws for forgetting: a grid of finetuning runs, and the laws that are fitted to any such grid."""
