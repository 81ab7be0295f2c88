"""What the sweep over the budget shows: its rows, sentences, table and figure."""

from collections.abc import Mapping, Sequence

import numpy as np

from analysis.report.palette import styles
from analysis.report.types import Chart, Line, Plot, Row, Table
from analysis.report.wording import listed
from factcurve.studies.select.evaluation import HELD_OUT
from factcurve.studies.select.selecting import Survey
from factcurve.studies.uncertainty import mean_interval


def rows(sweep: Mapping[str, Mapping[int, Row]], survey: Survey) -> list[Row]:
    """Set each arm's losses at each budget against its own at the study's budget, row by row."""
    table_rows = []
    for arm, points in sweep.items():
        for budget, point in points.items():
            share = budget / int(survey.tokens.sum())
            row: Row = {"arm": arm, "budget": budget, "share": share, "steps": point["steps"]}
            for text in HELD_OUT:
                gaps = np.subtract(point[text], points[survey.budget][text])
                change, low, high = mean_interval(gaps)
                row |= {
                    f"{text}_loss": float(np.mean(point[text])),
                    f"{text}_change": change,
                    f"{text}_low": low,
                    f"{text}_high": high,
                }
            table_rows.append(row)
    return table_rows


def _by_arm(points: Sequence[Row]) -> dict[str, list[Row]]:
    return {arm: [p for p in points if p["arm"] == arm] for arm in dict.fromkeys(p["arm"] for p in points)}


def _share(point: Row) -> str:
    return f"{100 * point['share']:.3g}%"


def findings(points: Sequence[Row], budget: int) -> list[str]:
    sentences = []
    for arm, arm_points in _by_arm(points).items():
        best = min(arm_points, key=lambda p: p["task_loss"])
        base = next(p for p in arm_points if p["budget"] == budget)
        sides = {
            "higher": [p for p in arm_points if p["task_low"] > 0],
            "not clearly different": [
                p for p in arm_points if p is not base and p["task_low"] <= 0 <= p["task_high"]
            ],
            "lower": [p for p in arm_points if p["task_high"] < 0],
        }
        parts = [f"{side} at {listed(list(map(_share, ps)), 8)}" for side, ps in sides.items() if ps]
        sentence = (
            f"{arm} has its lowest task loss, {best['task_loss']:.3f}, at {_share(best)} of the corpus."
        )
        if parts:
            sentence += f" Against {_share(base)}, the loss is {'; '.join(parts)}."
        sentences.append(sentence)
    return sentences


def table(points: Sequence[Row], budget: int) -> Table:
    def cells(point: Row, text: str) -> list[str]:
        loss, change, low, high = (point[f"{text}_{key}"] for key in ("loss", "change", "low", "high"))
        return [
            f"{loss:.3f}",
            "-" if point["budget"] == budget else f"{change:+.3f} [{low:+.3f}, {high:+.3f}]",
        ]

    return Table(
        "Held-out loss against the budget, in nats per token",
        ["trained on", "of the corpus", "steps", "task", "change", "general", "change"],
        [[p["arm"], _share(p), str(p["steps"]), *cells(p, "task"), *cells(p, "general")] for p in points],
        f"`change` is against the same arm at {budget:,} tokens. Brackets hold 95% intervals over held-out rows, "
        "which leave out what another seed would change.",
    )


def plot(points: Sequence[Row]) -> Plot:
    arms = _by_arm(points)
    style, shares = styles(arms), sorted({100 * p["share"] for p in points})
    panels = {
        f"{text.capitalize()} text": [
            Line(arm, shares, [p[f"{text}_loss"] for p in arm_points], **style[arm])
            for arm, arm_points in arms.items()
        ]
        for text in HELD_OUT
    }
    chart = Chart(panels, "budget (% of the corpus)", "held-out loss (nats per token)", True, ticks=shares)
    return Plot(
        "budgets", "Held-out loss against the budget. Each point is a model of its own.", lambda: chart
    )
