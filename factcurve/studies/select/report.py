"""The study's summary, tables, figures and page."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from analysis.report.drawing import GREY, PALETTE, WIDTH
from analysis.report.lettering import label
from analysis.report.types import Extras, Plot, Report, Row, Table
from factcurve.studies.select import sweep
from factcurve.studies.select.choosing import rank_correlations
from factcurve.studies.select.config import SelectConfig
from factcurve.studies.select.evaluation import HELD_OUT, Trained
from factcurve.studies.select.selecting import Outcome
from factcurve.studies.select.shards import reread
from factcurve.studies.uncertainty import standard_error

_SHOWN, _SHOWN_CHARACTERS = 2, 240


def summarise(outcome: Outcome, trained: Trained | None, warnings: Sequence[str]) -> Row:
    tokens = outcome.survey.tokens
    selections = [
        {
            "selection": name,
            "path": str(outcome.paths[name]),
            "documents": int(mask.sum()),
            "tokens": int(tokens[mask].sum()),
            **{score: float(np.median(values[mask])) for score, values in outcome.scores.items()},
        }
        for name, mask in outcome.chosen.items()
    ]
    medians = {score: float(np.median(values)) for score, values in outcome.scores.items()}
    return {
        "format_version": 1,
        "corpus": {"documents": len(tokens), "tokens": int(tokens.sum()), **medians},
        "budget": outcome.survey.budget,
        "correlations": rank_correlations(outcome.scores | {"tokens": tokens}),
        "selections": selections,
        "evaluation": trained and compare(trained.arms),
        "sweep": sweep.rows(trained.sweep, outcome.survey) if trained else [],
        "warnings": list(warnings),
    }


def compare(trained: Mapping[str, Row]) -> list[Row]:
    """Set each arm's losses against the mean of the random draws, row by row."""
    draws = [arm for name, arm in trained.items() if name.startswith("random-")]
    rows = []
    for name, arm in trained.items():
        row: Row = {"arm": name, "steps": arm["steps"]}
        for text in HELD_OUT:
            row |= {
                f"{text}_loss": float(np.mean(arm[text])),
                f"{text}_less_random": None,
                f"{text}_error": None,
            }
            if draws:
                gaps = np.array(arm[text]) - np.mean([draw[text] for draw in draws], 0)
                row[f"{text}_less_random"] = float(gaps.mean())
                row[f"{text}_error"] = standard_error(gaps)
        rows.append(row)
    return rows


def tables(summary: Row) -> list[Table]:
    names = list(summary["correlations"])
    found = [
        Table(
            f"Selections for a budget of {summary['budget']:,} tokens, with their median scores",
            ["selection", "documents", "tokens", *names[:-1]],
            [
                [
                    row["selection"],
                    f"{row['documents']:,}",
                    f"{row['tokens']:,}",
                    *(f"{row[n]:.4g}" for n in names[:-1]),
                ]
                for row in [*summary["selections"], summary["corpus"] | {"selection": "the whole corpus"}]
            ],
        ),
        Table(
            "Rank correlations over documents",
            ["", *names],
            [
                [name, *("-" if np.isnan(value) else f"{value:+.2f}" for value in row.values())]
                for name, row in summary["correlations"].items()
            ],
        ),
    ]
    if not summary["evaluation"]:
        return found

    def cells(row: Row, text: str) -> list[str]:
        gap = row[f"{text}_less_random"]
        return [
            f"{row[f'{text}_loss']:.3f}",
            "-" if gap is None else f"{gap:+.3f} ± {row[f'{text}_error']:.3f}",
        ]

    losses = Table(
        "Held-out loss after training, in nats per token",
        ["trained on", "steps", "task", "minus random", "general", "minus random"],
        [[r["arm"], str(r["steps"]), *cells(r, "task"), *cells(r, "general")] for r in summary["evaluation"]],
        "`minus random` is against the mean of the random draws; ± is its standard error over held-out rows. "
        "The draws' own spread shows what chance in the choice of documents does.",
    )
    swept = [sweep.table(summary["sweep"], summary["budget"])] if summary["sweep"] else []
    return [*found, losses, *swept]


def study_report(config: SelectConfig, outcome: Outcome, summary: Row) -> Report:
    plots = [
        Plot("scores", "Each score's distribution over documents.", partial(_draw_scores, config, outcome))
    ]
    csv = {
        "selections": summary["selections"],
        "correlations": [{"score": name, **row} for name, row in summary["correlations"].items()],
        "evaluation": summary["evaluation"] or [],
        "sweep": summary["sweep"],
    }
    findings = [
        f"Each selection has a budget of {summary['budget']:,} tokens. The corpus has "
        f"{summary['corpus']['tokens']:,}, in {summary['corpus']['documents']:,} documents."
    ]
    if arms := summary["evaluation"]:
        plots.insert(
            0,
            Plot("losses", "Held-out loss; the line is the untrained model's.", partial(_draw_losses, arms)),
        )
        best = min((arm for arm in arms if arm["arm"] in outcome.chosen), key=lambda arm: arm["task_loss"])
        others = ", ".join(f"{a['arm']} {a['task_loss']:.3f}" for a in arms if a["arm"] not in outcome.chosen)
        findings.append(
            f"Of the selections, {best['arm']} has the lowest task loss, {best['task_loss']:.3f}."
        )
        findings.append(f"For comparison: {others}.")
    if points := summary["sweep"]:
        plots.insert(1, sweep.plot(points))
        findings += sweep.findings(points, summary["budget"])
    return Report(
        "Selecting data",
        str(config.out),
        findings=findings,
        data=summary,
        tables=tables(summary),
        extras=lambda: Extras(
            {"Selections": tables(summary), "Documents": [_extremes(config, outcome)]}, plots, csv
        ),
        warnings=summary["warnings"],
        settings=config.model_dump(mode="json", exclude={"selections"}, exclude_none=True),
    )


def _extremes(config: SelectConfig, outcome: Outcome) -> Table:
    picks = []
    for name, values in outcome.scores.items():
        order = values.argsort(kind="stable").tolist()
        picks += [(name, "highest", n) for n in order[::-1][:_SHOWN]] + [
            (name, "lowest", n) for n in order[:_SHOWN]
        ]
    wanted = {number for _, _, number in picks}
    corpus = enumerate(reread(config.corpus, outcome.survey.digests))
    texts = {number: text[:_SHOWN_CHARACTERS] for number, text in corpus if number in wanted}
    rows = [[f"{end} {name}", f"{outcome.scores[name][n]:.4g}", str(n), texts[n]] for name, end, n in picks]
    return Table("What each score favours", ["", "score", "document", "its start"], rows)


def _draw_scores(config: SelectConfig, outcome: Outcome) -> Figure:
    count = len(outcome.scores)
    rows, columns = (2, 2) if count == 4 else (1, count)
    figure = Figure((WIDTH, 2.3 * rows), layout="constrained")
    for panel, (name, values) in zip(
        figure.subplots(rows, columns, squeeze=False).flat, outcome.scores.items(), strict=True
    ):
        shown = np.log10(values) if name == "perplexity" else values
        bins = panel.hist(shown, 40, color=GREY, alpha=0.35, label="corpus")[1]
        for number, selection in enumerate(s for s in config.selections if s.score == name):
            style = {"color": PALETTE[number % len(PALETTE)], "label": label(selection.label)}
            panel.hist(shown[outcome.chosen[selection.label]], bins, histtype="step", **style)
        panel.set(xlabel="log10 perplexity" if name == "perplexity" else name, ylabel="documents")
        panel.set_ylim(top=1.4 * panel.get_ylim()[1])
        panel.legend(loc="upper left", fontsize="small")
    return figure


def _draw_losses(arms: list[Row]) -> Figure:
    untrained, *arms = arms
    figure = Figure((WIDTH, 0.9 + 0.22 * len(arms)), layout="constrained")
    for panel, text, colour in zip(figure.subplots(1, 2, sharey=True), HELD_OUT, PALETTE, strict=False):
        panel.plot([arm[f"{text}_loss"] for arm in arms], range(len(arms)), "o", color=colour)
        panel.axvline(untrained[f"{text}_loss"], color=GREY, linewidth=0.8)
        panel.set(title=f"{text.capitalize()} text", xlabel="nats per token", ylim=(len(arms) - 0.5, -0.5))
        panel.set_yticks(range(len(arms)), [label(arm["arm"]) for arm in arms])
    return figure
