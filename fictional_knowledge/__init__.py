"""Facts and probes: their schema, and reading, generating and checking them."""

from fictional_knowledge.dataset import load_facts, save_facts
from fictional_knowledge.errors import InputError
from fictional_knowledge.schema import Cloze, Fact, Probe

__all__ = ["Cloze", "Fact", "InputError", "Probe", "load_facts", "save_facts"]
