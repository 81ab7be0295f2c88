"""The results that Chang et al. published, to set beside a log's."""

from analysis.report.types import Table
from analysis.report.wording import interval
from analysis.stats.run import Analysis
from factcurve_core.errors import InputError
from probes.measures import LOGPROB

# By regime and kind: the decay constants, then the x-intercepts in log10 tokens, at their three checkpoints.
PUBLISHED = {
    ("duplicate", "memorization"): ((0.26, 0.25, 0.20), (11.01, 11.02, 11.59)),
    ("duplicate", "semantic"): ((0.24, 0.25, 0.21), (10.86, 10.98, 11.33)),
    ("duplicate", "composition"): ((0.18, 0.20, 0.16), (11.35, 11.32, 11.85)),
    ("paraphrase", "memorization"): ((0.20, 0.21, 0.18), (11.34, 11.37, 12.06)),
    ("paraphrase", "semantic"): ((0.20, 0.23, 0.21), (11.44, 10.94, 11.47)),
    ("paraphrase", "composition"): ((0.14, 0.15, 0.19), (12.05, 11.88, 11.40)),
}
CREDIT = (
    "The published values are from Chang et al. (2024), arXiv:2406.11813, for OLMo-7B after 177B / 500B / 1.5T "
    "tokens with batches of 2048 x 2048 tokens. They have no intervals. This log's values are uncorrected, as "
    "theirs are; --preset reference-code gives their code's outlier filter."
)


def published_tables(result: Analysis) -> list[Table]:
    groups = [group for group in result.groups if (group.regime, group.kind) in PUBLISHED]
    if not groups or result.measure is not LOGPROB:
        raise InputError(
            f"--published needs --measure logprob, and a duplicate or paraphrase arm in {result.source} with "
            "memorization, semantic or composition probes"
        )
    decay, crossing = [], []
    for group in groups:
        theirs = [
            " / ".join(f"{value:.2f}" for value in values) for values in PUBLISHED[group.regime, group.kind]
        ]
        tokens = group.get("x_intercept_log10_tokens")
        decay.append([group.arm, group.kind, interval(group.get("decay_constant")), theirs[0]])
        crossing.append([group.arm, group.kind, interval(tokens), theirs[1]])
    columns = ["arm", "kind", "this log", "published by Chang et al."]
    return [
        Table("Decay constants beside the published ones", columns, decay, CREDIT, "published-decay"),
        Table(
            "X-intercepts in log10 tokens beside the published ones", columns, crossing, CREDIT, "published-x"
        ),
    ]
