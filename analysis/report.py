"""Writing a report: one self-contained page, CSV tables, and figures as PDF and PNG."""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from analysis import export, tables, wording
from analysis.bootstrap import nanmean, ratio
from analysis.comparison import Comparison
from analysis.findings import analysis_findings, comparison_findings
from analysis.results import Analysis
from analysis.threshold import Thresholds, find_thresholds
from analysis.timing import encounters_by_fact
from fictional_knowledge.errors import InputError
from fictional_knowledge.files import replacing

if TYPE_CHECKING:
    from analysis.drawing import Drawn

SIGNATURE = b'<meta name="generator" content="factcurve'
CURVE_POINTS = 300


class Layout(NamedTuple):
    """The files that a report may write, and so may replace."""

    page: str
    tables: tuple[str, ...]
    figures: tuple[str, ...]

    @property
    def files(self) -> list[str]:
        drawn = (f"{name}.{suffix}" for name in self.figures for suffix in ("pdf", "png"))
        return [self.page, *(f"{name}.csv" for name in self.tables), *drawn]


ANALYSIS = Layout(
    "report.html",
    ("groups", "probes", "encounters", "retainability", "contrasts"),
    ("gain", "effectivity", "encounters", "retainability", "retainability-corrected", "sweep", "loss"),
)
COMPARISON = Layout("comparison.html", ("comparison",), ("comparison",))


def check_folder(folder: Path, layout: Layout) -> None:
    """Refuse a folder in which a report would replace files that are not an earlier report's."""
    if blocker := next((p for p in (folder, *folder.parents) if p.exists() and not p.is_dir()), None):
        raise InputError(f"{blocker} is a file, and a report needs a folder. Choose another --out.")
    if (folder / layout.page).is_file():
        with open(folder / layout.page, "rb") as page:
            if SIGNATURE in page.read(400):
                return
    if taken := [name for name in layout.files if (folder / name).exists()]:
        raise InputError(
            f"{folder / taken[0]} exists, with no {layout.page} of an earlier report beside it. Move it, or "
            "choose another --out."
        )


def write_files(
    folder: Path, layout: Layout, csv: dict[str, list[export.Row]], figures: Sequence["Drawn"], **page: Any
) -> Path:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    shown = {f.name: {"caption": f.caption, "png": base64.b64encode(f.png).decode()} for f in figures}
    html = environment.get_template("report.html").render(figures=shown, version=version("factcurve"), **page)
    # The page goes first: it is what marks the other files as a report's, should writing be cut short.
    files = {layout.page: html.encode(errors="replace")}
    files |= {name: export.csv_text(rows).encode(errors="replace") for name, rows in csv.items() if rows}
    files |= {f"{f.name}.{suffix}": getattr(f, suffix) for f in figures for suffix in ("pdf", "png")}
    for name, content in files.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
    for stale in set(layout.files) - files.keys():
        (folder / stale).unlink(missing_ok=True)
    return folder / layout.page


def write_report(result: Analysis, out_dir: str | Path, thresholds: Thresholds | None = None) -> Path:
    """Write or refresh the report in `out_dir`, and return the path of its page."""
    from analysis.figures import analysis_figures

    check_folder(Path(out_dir), ANALYSIS)
    found = thresholds or find_thresholds(result)
    controls = wording.forgetting_table(result, "control")
    sections = {
        "Metrics": wording.main_tables(result),
        "Thresholds": tables.threshold_tables(found),
        "Strata": wording.split_tables(result),
        "Details": [*wording.detail_tables(result), *([controls] if controls.rows else [])],
    }
    meta = dict(result.meta)
    meta.pop("warnings", None)
    nested = {key: meta.pop(key) for key in list(meta) if isinstance(meta[key], dict)}
    return write_files(
        Path(out_dir),
        ANALYSIS,
        export.csv_tables(result),
        analysis_figures(result, found),
        title="Learning and forgetting",
        source=result.source,
        findings=analysis_findings(result, found),
        sections={name: own for name, own in sections.items() if own},
        warnings=[*found.warnings, *tables.threshold_notes(found)],
        settings={f"run: {key}": value for key, value in meta.items()} | export.settings_object(result),
        config=nested and json.dumps(nested, indent=2, ensure_ascii=False, default=str),
        facts=_facts(result),
    )


def write_comparison(found: Comparison, results: Sequence[Analysis], out_dir: Path, unit: str) -> Path:
    from analysis.figures import comparison_figure

    check_folder(out_dir, COMPARISON)
    return write_files(
        out_dir,
        COMPARISON,
        {"comparison.csv": tables.comparison_rows(found)},
        comparison_figure(found, unit),
        title="Runs side by side",
        source=", ".join(setup.label for setup in found.setups),
        findings=comparison_findings(found),
        sections={"Metrics": tables.comparison_tables(found, unit)},
        warnings=found.warnings,
        settings={r.source: json.dumps(export.plain(export.settings_object(r))) for r in results},
        config=None,
        facts=None,
    )


def _facts(result: Analysis) -> dict[str, Any] | None:
    """The data of the page's table of facts. Long curves are averaged over runs of steps."""
    if (log := result.log) is None:
        return None
    rows, encounters = export.probe_rows(result), encounters_by_fact(log)
    columns: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for column, probe in enumerate(log.probes):
        columns[probe.fact][probe.kind].append(column)
    starts = np.arange(0, len(log.steps), -(-len(log.steps) // CURVE_POINTS))

    def shorten(values: np.ndarray) -> list[float]:
        known = np.isfinite(values)
        means = ratio(
            np.add.reduceat(np.where(known, values, 0), starts), np.add.reduceat(known, starts, dtype=int)
        )
        return means.round(3).tolist()

    facts = []
    for fact, kinds in sorted(columns.items()):
        own = [rows[column] for group in kinds.values() for column in group]
        with np.errstate(invalid="ignore"):
            changes = {k: (log.logprob[:, c] - log.logprob[0, c]).astype(float) for k, c in kinds.items()}
        shown = ("kind", "input", "target", "initial_logprob", "effectivity", "final_logprob")
        facts.append(
            {
                "fact": fact,
                "arm": own[0]["arm"] or "",
                "passage": log.passages[fact] if fact < len(log.passages) else "",
                "injections": encounters.get(fact, []),
                "probes": [
                    [round(v, 3) if isinstance(v := row[key], float) else v for key in shown] for row in own
                ],
                "curves": {kind: shorten(nanmean(change, 1)) for kind, change in changes.items()},
            }
        )
    return export.plain({"steps": shorten(log.steps.astype(float)), "facts": facts})
