"""Facts that are versions of each other, such as a person's old and new birthplace."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fictional_knowledge.schema import Probe


class Versions:
    """A fact and the one that it `replaces` are versions of one fact, and so are all facts in such a chain."""

    def __init__(self, probes: Sequence[Probe] = ()) -> None:
        self._probes = probes
        self.replaces = {probe.fact: probe.replaces for probe in probes if probe.replaces is not None}
        self._family: dict[int, set[int]] = {}
        for new, old in self.replaces.items():
            family = self._family.get(new, {new}) | self._family.get(old, {old})
            self._family |= dict.fromkeys(family, family)

        # Probes of one family that ask the same question: they are paired by kind and input.
        asking: dict[tuple, list[int]] = defaultdict(list)
        for column, probe in enumerate(probes):
            if probe.fact in self._family:
                question = min(self._family[probe.fact]), probe.kind, probe.input.strip(), probe.chat
                asking[question].append(column)
        self._rivals: dict[int, list[int]] = defaultdict(list)
        # The columns of a probe and of the one whose answer it replaces.
        self.pairs: list[tuple[int, int]] = []
        for columns in asking.values():
            for column, other in itertools.permutations(columns, 2):
                probe, rival = probes[column], probes[other]
                if rival.fact == probe.fact or rival.target.strip() == probe.target.strip():
                    continue
                self._rivals[column].append(other)
                if rival.fact == probe.replaces:
                    self.pairs.append((column, other))
        self.pairs.sort()

    def others(self, fact: int) -> set[int]:
        return self._family.get(fact, set()) - {fact}

    def rivals(self, column: int) -> list[Probe]:
        """The other versions' probes that ask the same as this one, and have another answer."""
        return [self._probes[other] for other in self._rivals.get(column, ())]

    def is_rival_choice(self, columns: np.ndarray) -> np.ndarray:
        """Return (probes, k), for probes that offer the same k choices, in the order of a `ChoiceSet`."""
        choices = sorted(choice.strip() for choice in self._probes[columns[0]].choices)
        answers = [{rival.target.strip() for rival in self.rivals(column)} for column in columns.tolist()]
        return np.array([[choice in rival_answers for choice in choices] for rival_answers in answers])

    def clusters(self, facts: Sequence[int]) -> list[int]:
        """Number the rising `facts` from 0, with one number for the versions of a fact, as they share their noise."""
        firsts = [min(self._family.get(fact, {fact})) for fact in facts]
        if len(set(firsts)) == len(facts):
            return []
        return np.unique(firsts, return_inverse=True)[1].tolist()
