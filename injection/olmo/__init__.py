"""Unsharded checkpoints of OLMo's own trainer (`ai2-olmo`), read without that package. Not a public API."""

from injection.olmo.inherit import inherit_settings as inherit_settings
from injection.olmo.inherit import inherit_tokenizer as inherit_tokenizer
from injection.olmo.inherit import pretraining_notices as pretraining_notices
from injection.olmo.weights import load_architecture as load_architecture
from injection.olmo.weights import load_model as load_model
from injection.olmo.weights import load_optimizer as load_optimizer
