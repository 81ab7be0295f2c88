"""Forecasting which upstream examples a correction will break (Jin and Ren, arXiv 2402.01865)."""
