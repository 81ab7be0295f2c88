"""Facts and probes: their schema, and reading, generating and checking them."""

from factcurve_core.errors import InputError
from fictional_knowledge.biography import biography_facts
from fictional_knowledge.clozes import with_clozes
from fictional_knowledge.dataset import load_facts, save_facts
from fictional_knowledge.rules import Problem, check_facts
from fictional_knowledge.schema import Cloze, Fact, Probe
from fictional_knowledge.template import template_facts

__all__ = [
    "Cloze",
    "Fact",
    "InputError",
    "Probe",
    "Problem",
    "biography_facts",
    "check_facts",
    "load_facts",
    "save_facts",
    "template_facts",
    "with_clozes",
]
