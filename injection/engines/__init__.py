"""Engines make one optimizer step, in one process or sharded over many."""
