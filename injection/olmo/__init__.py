"""Unsharded checkpoints of OLMo's own trainer (`ai2-olmo`), read without that package."""

from injection.olmo.inherit import inherit_settings
from injection.olmo.weights import load_architecture, load_model, load_optimizer

__all__ = ["inherit_settings", "load_architecture", "load_model", "load_optimizer"]
