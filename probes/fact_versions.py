"""What `replaces` means for probes: which are about versions of one fact, and which answers those share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fictional_knowledge.schema import Probe, version_sets


def versions_of_probes(probes: Iterable[Probe]) -> dict[int, frozenset[int]]:
    return version_sets({probe.fact: probe.replaces for probe in probes})


def answers_of_all_versions(probes: Sequence[Probe]) -> list[set[str]]:
    """For each probe, return its answers and those that other versions of its fact give in its place.

    A probe stands in the place of another if they have the same input, or the same kind and index.
    """
    versions = versions_of_probes(probes)
    of_fact = defaultdict(list)
    for probe in probes:
        of_fact[probe.fact].append(probe)
    by_probe = []
    for probe in probes:
        answers = set(probe.answers)
        for fact in versions[probe.fact] - {probe.fact}:
            for other in of_fact[fact]:
                if other.input == probe.input or (other.kind, other.index) == (probe.kind, probe.index):
                    answers.update(other.answers)
        by_probe.append(answers)
    return by_probe
