"""A paragraph for a paper's methods section. It says only what the log knows."""

from collections.abc import Iterator
from importlib.metadata import version

from analysis.report.about import arm_schedules, batch, learning_rate
from analysis.report.wording import Scale, amount, counted, listed
from analysis.stats.comparison import Comparison
from analysis.stats.run import Analysis
from analysis.threshold.answers import Thresholds
from probes.log.types import ProbeLog
from probes.measures import Measure

CHANG = "Chang et al. (2024, arXiv:2406.11813)"


def methods_paragraph(result: Analysis) -> str:
    if result.log is None:
        return (
            f"Mean retainability was fitted by least squares in log10 t, as in {CHANG}, with factcurve "
            f"{version('factcurve')}. The file holds no single facts, so there are no confidence intervals."
        )
    log = result.log
    parts = [*_training(result, log), *_probes(result, log), *_statistics(result), *_versions(log)]
    return " ".join(parts)


def comparison_methods(comparison: Comparison) -> str:
    """The first set-up in full, and the names of the settings in which the others differ from it."""
    first = comparison.setups[0]
    run = next(result for result in comparison.results if result.source == first.sources[0])
    text = methods_paragraph(comparison.pooled.get(first.label, run))
    if len(comparison.setups) == 1:
        return text
    others = listed([f"'{setup.label}'" for setup in comparison.setups[1:]], len(comparison.setups))
    differing = (
        f", and the runs differ in {', '.join(comparison.differences)}" if comparison.differences else ""
    )
    return f"{text} This describes '{first.label}'. It was compared with {others}{differing}."


def threshold_methods(thresholds: Thresholds) -> str:
    text = (
        "A threshold is the longest spacing of encounters that reaches the goal one spacing after the last. "
        "Predicted ones come from a model of accumulation and decay, fitted to an arm's mean curve by nonlinear "
        "least squares in each resample of a cluster bootstrap."
    )
    if thresholds.seeds > 1:
        text += f" That curve is the mean of {thresholds.seeds} seeds, of which the first is described above."
    return text


def _defined(measure: Measure) -> str:
    if measure.label in measure.description:
        return measure.description
    return f"{measure.label} ({measure.description})"


def _training(result: Analysis, log: ProbeLog) -> Iterator[str]:
    meta, config = log.meta, log.meta.get("config") or {}
    assert result.prepared
    assumed = {warning.code for warning in result.prepared.notices}
    if meta.get("model"):
        details = [f"revision {meta['revision']}"] if meta.get("revision") else []
        if meta.get("parameters"):
            details.append(f"{amount(meta['parameters'])} parameters")
        yield f"The model was {meta['model']}" + (f" ({', '.join(details)})." if details else ".")
    if meta.get("branch"):
        step = meta["branch"]["step"]
        yield f"The run went on from step {step:,} of an earlier one, and these settings hold from there."
    corpus = config.get("corpus") or {}
    if corpus.get("source") == "model":
        yield "The background text was sampled from the model itself."
    elif corpus.get("path"):
        paths = [corpus["path"]] if isinstance(corpus["path"], str) else corpus["path"]
        yield f"The background text came from {listed([str(path).rstrip('/').rpartition('/')[2] for path in paths])}."

    # `moments` says how our own loop set up its optimizer. Another trainer need not follow the config.
    train = (config.get("train") or {}) if meta.get("moments") else {}
    settings = []
    if train.get("betas"):
        settings.append("AdamW (betas {:g} and {:g})".format(*train["betas"]))
    if train.get("weight_decay") is not None:
        settings.append(f"a weight decay of {train['weight_decay']:g}")
    if train.get("clip"):
        settings.append(f"gradient clipping at {train['clip']:g}")
    rate = learning_rate(log, configured=bool(train))
    if rate:
        shape = (train.get("lr_schedule") or {}).get("name")
        named = f" ({shape} schedule)" if shape else ""
        settings.append(f"a learning rate {'' if rate.startswith('between') else 'of '}{rate}{named}")
    size = batch(result)
    if size:
        settings.append(f"{size} (assumed)" if "assumed-batch" in assumed else size)
    if settings:
        yield f"Training used {listed(settings, len(settings))}."
    seeds = [str(run.meta["seed"]) for run in result.seeds if run.meta.get("seed") is not None]
    if seeds:
        yield f"The {'seed was' if len(seeds) == 1 else 'seeds were'} {listed(seeds, len(seeds))}."
    if log.arms:
        verb = "were assumed to be" if "assumed-schedule" in assumed else "were"
        arms = [f"'{name}' ({text})" for name, text in arm_schedules(log).items()]
        yield f"The arms {verb} {listed(arms, len(arms))}."


def _probes(result: Analysis, log: ProbeLog) -> Iterator[str]:
    assert result.prepared
    kinds, scale = result.prepared.kinds, Scale.of(result)
    yield (
        f"We scored {counted(len(log.probes), 'probe')} ({', '.join(kinds)}) at {counted(len(log.steps), 'step')} "
        f"from {log.steps[0]:,} to {log.steps[-1]:,}."
    )
    if log.replies:
        yield f"Replies were decoded greedily at {len(log.replies.steps):,} of them."
    spans = {"first": ", on the target's first token", "sentence": ", on the whole sentence"}
    span = spans.get(log.span, "") if result.measure.per_token else ""
    yield f"The tables give gains in {_defined(result.measure)}{span}, in {scale.unit}."


def _statistics(result: Analysis) -> Iterator[str]:
    settings = result.settings
    if any(group.final_gain.known for group in result.groups):
        yield (
            f"A gain is a difference-in-differences: an arm's change{Scale.of(result).over_span} minus that of the "
            "control facts over the same steps."
        )
    wilson = ", and shares have Wilson's" if any(group.measure.is_share for group in result.table) else ""
    yield (
        "Means have 95% confidence intervals by Welch's method, with cluster-robust (CR2) standard errors over "
        f"facts (Bell and McCaffrey, 2002){wilson}."
    )
    if any(group.raw.effectivity.known for group in result.groups):
        text = (
            f"Effectivity and retainability follow {CHANG}, with a window of {settings.window} steps and an IQR "
            f"factor of {settings.fence:g}"
        )
        if any(group.corrected for group in result.groups):
            text += "; their corrected values subtract the controls and choose the peak by cross-fitting"
        yield f"{text}."
        yield f"Their intervals come from a cluster bootstrap over facts, with {settings.resamples:,} resamples."
    if result.updates:
        yield "An update's lead is the new answer's log probability minus the old one's, after the same input."
    if len(result.seeds) > 1:
        yield "Seeds were pooled with a random effect (DerSimonian and Laird, 1986)."
    if result.test.claims:
        judged = dict.fromkeys(v.evidence.measure for v in result.verdicts if v.rose is not None)
        if judged:
            yield f"Verdicts rest on {listed([_defined(measure) for measure in judged])}."
        yield (
            "The family-wise error rate of all claims is held to 5% by the step-down max-T test (Westfall and "
            f"Young, 1993), on {settings.resamples:,} cluster bootstrap resamples."
        )


def _versions(log: ProbeLog) -> Iterator[str]:
    known = log.meta.get("versions") or {}
    used = [f"{name} {known[name]}" for name in ("factcurve", "torch", "transformers") if known.get(name)]
    if used:
        yield f"The log was written with {listed(used)}."
    yield f"The analysis used factcurve {version('factcurve')}, which builds on {CHANG}; cite both."
