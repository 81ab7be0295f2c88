"""Choosing the part of a corpus to go on pretraining with (Xie et al., arXiv 2311.08545)."""
