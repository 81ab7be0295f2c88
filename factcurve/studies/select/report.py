"""The study's summary, findings, tables and figures. Those of the sweep over the budget are in `sweep`."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from analysis.report.charts import forest
from analysis.report.palette import GREY, styles
from analysis.report.types import Chart, Extras, Line, Plot, Report, Row, Table
from analysis.stats.estimates import Estimate
from factcurve.studies.select import sweep
from factcurve.studies.select.choosing import rank_correlations
from factcurve.studies.select.config import SelectConfig
from factcurve.studies.select.evaluation import HELD_OUT, Trained
from factcurve.studies.select.selecting import Outcome
from factcurve.studies.select.shards import reread
from factcurve.studies.uncertainty import standard_error

_SHOWN_DOCUMENTS, _SHOWN_CHARACTERS = 2, 240  # at each end of a score
_RANDOM = "random-"  # starts the name of a random draw


def study_report(config: SelectConfig, outcome: Outcome, summary: Row) -> Report:
    return Report(
        "Selecting data",
        str(config.out),
        findings=_findings(summary),
        data=summary,
        tables=_tables(summary),
        extras=partial(_extras, config, outcome, summary),
        warnings=summary["warnings"],
        settings=config.model_dump(mode="json", exclude={"selections"}, exclude_none=True),
    )


def _extras(config: SelectConfig, outcome: Outcome, summary: Row) -> Extras:
    plots = []
    if summary["evaluation"]:
        caption = "How training changed the held-out loss. Further left is better."
        plots.append(Plot("losses", caption, partial(_losses_chart, summary["evaluation"])))
    if summary["sweep"]:
        plots.append(sweep.plot(summary["sweep"]))
    caption = "Each score's distribution in the corpus, and in the selections that use it."
    plots.append(Plot("scores", caption, partial(_scores_chart, config, outcome)))
    csv = {
        "selections": summary["selections"],
        "correlations": [{"score": name, **row} for name, row in summary["correlations"].items()],
        "evaluation": summary["evaluation"] or [],
        "sweep": summary["sweep"],
    }
    return Extras(
        {"Selections": _tables(summary), "Documents": [_extremes_table(config, outcome)]}, plots, csv
    )


# The summary


def summarise(outcome: Outcome, trained: Trained | None, warnings: Sequence[str]) -> Row:
    """Return what `study select --json` prints."""
    tokens = outcome.survey.tokens  # (documents,)

    def sizes_and_medians(chosen: np.ndarray) -> Row:
        medians = {score: float(np.median(values[chosen])) for score, values in outcome.scores.items()}
        return {"documents": int(chosen.sum()), "tokens": int(tokens[chosen].sum()), **medians}

    return {
        "format_version": 1,
        "corpus": sizes_and_medians(np.ones(len(tokens), bool)),
        "budget": outcome.survey.budget,
        "correlations": rank_correlations(outcome.scores | {"tokens": tokens}),
        "selections": [
            {"selection": name, "path": str(outcome.paths[name]), **sizes_and_medians(chosen)}
            for name, chosen in outcome.chosen.items()
        ],
        "evaluation": compare(trained.arms) if trained else None,
        "sweep": sweep.rows(trained.sweep, outcome.survey) if trained else [],
        "warnings": list(warnings),
    }


def compare(arms: Mapping[str, Row]) -> list[Row]:
    """Set each arm's losses against the mean of the random draws, paired by held-out row."""
    draws = [arm for name, arm in arms.items() if name.startswith(_RANDOM)]
    rows = []
    for name, arm in arms.items():
        row: Row = {"arm": name, "steps": arm["steps"]}
        for text in HELD_OUT:
            row[f"{text}_loss"] = float(np.mean(arm[text]))
            row[f"{text}_less_random"] = row[f"{text}_error"] = None
            if draws:
                gaps = np.array(arm[text]) - np.mean([draw[text] for draw in draws], 0)  # (held-out rows,)
                row[f"{text}_less_random"] = float(gaps.mean())
                row[f"{text}_error"] = standard_error(gaps)
        rows.append(row)
    return rows


# Findings and tables


def _findings(summary: Row) -> list[str]:
    corpus = summary["corpus"]
    findings = [
        f"Each selection has a budget of {summary['budget']:,} tokens. The corpus has "
        f"{corpus['tokens']:,}, in {corpus['documents']:,} documents."
    ]
    if summary["evaluation"]:
        losses = {row["arm"]: row["task_loss"] for row in summary["evaluation"]}
        selections = [row["selection"] for row in summary["selections"]]
        best = min(selections, key=losses.__getitem__)
        sentence = f"Of the selections, {best} has the lowest task loss, {losses[best]:.3f}."
        if any(loss <= losses[best] for arm, loss in losses.items() if arm.startswith(_RANDOM)):
            sentence += " A random draw does at least as well."
        baselines = ", ".join(f"{arm} {loss:.3f}" for arm, loss in losses.items() if arm not in selections)
        findings += [sentence, f"For comparison: {baselines}."]
    return findings + sweep.findings(summary["sweep"], summary["budget"])


def _tables(summary: Row) -> list[Table]:
    tables = [_selections_table(summary), _correlations_table(summary["correlations"])]
    if summary["evaluation"]:
        tables.append(_losses_table(summary["evaluation"]))
    if summary["sweep"]:
        tables.append(sweep.table(summary["sweep"], summary["budget"]))
    return tables


def _selections_table(summary: Row) -> Table:
    scores = [name for name in summary["correlations"] if name != "tokens"]
    rows = []
    for row in [*summary["selections"], summary["corpus"] | {"selection": "the whole corpus"}]:
        medians = [f"{row[score]:.4g}" for score in scores]
        rows.append([row["selection"], f"{row['documents']:,}", f"{row['tokens']:,}", *medians])
    return Table(
        f"Selections for a budget of {summary['budget']:,} tokens, with their median scores",
        ["selection", "documents", "tokens", *scores],
        rows,
    )


def _correlations_table(correlations: Mapping[str, Row]) -> Table:
    rows = []
    for name, row in correlations.items():
        cells = ["-" if np.isnan(value) else f"{value:+.2f}" for value in row.values()]
        rows.append([name, *cells])
    return Table("Rank correlations over documents", ["", *correlations], rows)


def _losses_table(arms: list[Row]) -> Table:
    def cells(arm: Row, text: str) -> list[str]:
        loss, gap = f"{arm[f'{text}_loss']:.3f}", arm[f"{text}_less_random"]
        if gap is None:
            return [loss, "-"]
        return [loss, f"{gap:+.3f} ± {arm[f'{text}_error']:.3f}"]

    return Table(
        "Held-out loss after training, in nats per token",
        ["trained on", "steps", "task", "minus random", "general", "minus random"],
        [[arm["arm"], str(arm["steps"]), *cells(arm, "task"), *cells(arm, "general")] for arm in arms],
        "`minus random` is against the mean of the random draws; ± is its standard error over held-out rows. "
        "The draws' own spread shows what chance in the choice of documents does.",
    )


def _extremes_table(config: SelectConfig, outcome: Outcome) -> Table:
    picks = []  # (score, which end, document)
    for score, values in outcome.scores.items():
        rising = values.argsort(kind="stable").tolist()
        picks += [(score, "highest", document) for document in rising[::-1][:_SHOWN_DOCUMENTS]]
        picks += [(score, "lowest", document) for document in rising[:_SHOWN_DOCUMENTS]]
    wanted = {document for _, _, document in picks}
    corpus = enumerate(reread(config.corpus, outcome.survey.digests))
    starts = {document: text[:_SHOWN_CHARACTERS] for document, text in corpus if document in wanted}
    rows = [
        [f"{end} {score}", f"{outcome.scores[score][document]:.4g}", str(document), starts[document]]
        for score, end, document in picks
    ]
    return Table("What each score favours", ["", "score", "document", "its start"], rows)


# Figures


def _losses_chart(arms: list[Row]) -> Chart | None:
    untrained, *trained = arms
    cells = []
    for text in HELD_OUT:
        for arm in trained:
            change = Estimate(arm[f"{text}_loss"] - untrained[f"{text}_loss"])
            cells.append((f"{text.capitalize()} text", arm["arm"], "", change))
    return forest(cells, "loss minus the untrained model's (nats per token)", percent=False, shared=False)


def _scores_chart(config: SelectConfig, outcome: Outcome) -> Chart:
    percentiles = np.arange(101)
    style = styles(outcome.chosen)
    panels = {}
    for score, values in outcome.scores.items():
        title, shown = score, values
        if score == "perplexity":  # a few huge ones would flatten the rest
            title, shown = "log10 perplexity", np.log10(values)
        panels[title] = [
            Line("the whole corpus", percentiles, np.percentile(shown, percentiles), GREY, dash="--")
        ]
        for name in (selection.label for selection in config.selections if selection.score == score):
            chosen = shown[outcome.chosen[name]]
            panels[title].append(Line(name, percentiles, np.percentile(chosen, percentiles), **style[name]))
    return Chart(panels, "percentile of the documents", "score")
