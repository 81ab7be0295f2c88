"""The speed of `factcurve analyze`, and the coverage of its intervals. Run it from the repository's root.

python -m benchmarks.analyze speed [--log RELEASED.json] [--steps 2500]
python -m benchmarks.analyze scaling [--steps 200]
python -m benchmarks.analyze coverage [--sizes 6/6 40/10] [--runs 200]
python -m benchmarks.analyze measures [--sizes 6/6 40/10] [--runs 200]
python -m benchmarks.analyze claims [--sizes 6/6 40/10] [--runs 200]
python -m benchmarks.analyze dealt --logs DEMO... [--runs 200]
python -m benchmarks.analyze knowing [--sizes 6/6 40/10] [--runs 200]
python -m benchmarks.analyze doses [--runs 200] [--table ACCURACY.csv]
python -m benchmarks.analyze arms
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from analysis import analyze as analyze_log
from analysis import find_thresholds, to_frames
from analysis.report.builders import run_report
from fictional_knowledge.schema import PAPER_KINDS
from probes import read_log
from tests.analysis import redealing, simulation
from tests.analysis.planted import Planted, planted_log

LOAD = (
    "import json, sys, time; start = time.perf_counter(); rows = json.load(open(sys.argv[1])); "
    "print(time.perf_counter() - start, flush=True); import os; os._exit(0)"
)


def write_log(path: Path, steps: int, facts: int) -> list[str]:
    """Write a log like the released ones, with the paper's arms scaled to `facts`. Return its options."""
    rng, arm = np.random.default_rng(0), facts * 4 // 13
    repeated, once = Planted(steps=tuple(range(0, 1000, 100)), gain=0.3, peak=20), Planted(gain=0.5, peak=20)
    start, size = rng.uniform(7, 12, (facts, 5)), rng.lognormal(0, 0.4, (facts, 5))
    with open(path, "w") as file:
        for step in range(steps):
            gain = np.repeat([repeated.curve(step), once.curve(step), 0], [2 * arm, arm, facts - 3 * arm])
            loss = np.abs(start - gain[:, None] * size + rng.normal(0, 0.04, start.shape)).astype(np.float32)
            column = json.dumps(loss.tolist(), indent=4).replace("\n", "\n        ")
            names = (
                f"{kind}_{span}"
                for kind in ("mem", "gen", "gen_hard")
                for span in ("first", "target", "full")
            )
            file.write(
                ("," if step else "[")
                + f'{{"step": {step}'
                + "".join(f', "{n}": {column}' for n in names)
                + "}"
            )
        file.write("]")
    schedule = path.with_suffix(".yaml")
    schedule.write_text(
        f"- {{regime: paraphrase, facts: 0-{arm - 1}, every: 100, times: 10}}\n"
        f"- {{regime: duplicate, facts: {arm}-{2 * arm - 1}, every: 100, times: 10}}\n"
        f"- {{regime: once, facts: {2 * arm}-{3 * arm - 1}}}\n"
    )
    return ["--schedule", str(schedule)]


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float
    output: str


def run(*arguments: str) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    assert process.stdout
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{arguments} failed"
    return Cost(
        time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output
    )


def analyze(path: Path, options: list[str]) -> Cost:
    cost = run("-m", "factcurve", "analyze", str(path), "--json", *options)
    print(f"analyze --json, {path.stat().st_size / 1e6:,.0f} MB: ", end="")
    print(
        f"{cost.seconds:.2f} s ({cost.processor_seconds:.2f} s of processor time), {cost.megabytes:,.0f} MB"
    )
    return cost


def print_shares(by_title: dict[str, dict[str, float]]) -> None:
    print(f"{'facts an arm / controls':45}", *(f"{title:>15}" for title in by_title))
    for name in dict.fromkeys(name for shares in by_title.values() for name in shares):
        print(f"{name:45}", *(f"{shares.get(name, np.nan):15.1%}" for shares in by_title.values()))


def doses(runs: int, table: Path | None) -> None:
    print_shares({f"{n}/{n}": simulation.dose_coverage(n, runs) for n in (6, 16)})
    if table:
        with open(table) as file:
            errors = simulation.left_out_errors(list(csv.DictReader(file)))
        for name, error in zip(("the fit", "a line in log(1 + copies)"), errors, strict=True):
            print(
                f"points of error by left-out dose, {name}: mean {error.mean(0).round(1)}, most {error.max(0).round(1)}"
            )


def dealt(paths: list[str], deals: int) -> None:
    logs = [read_log(path, tokens=False) for path in paths]
    trained, controls = (
        redealing.coverage(side, deals) for side in (logs, map(redealing.controls_only, logs))
    )
    print(f"{'coverage (width over the noise)':32} {'trained arms':>15} {'controls alone':>15}")
    for key in trained:
        print(
            f"{', '.join(key):32}",
            *(f"{side[key][0]:8.1%} ({side[key][1]:.2f})" for side in (trained, controls)),
        )
    print(f"reports with a false claim: {redealing.false_claims(logs, deals // 2):.1%}")


def many_arms(steps: int) -> None:
    """Forty arms of 8 facts, each with its own spacing."""
    arms = (Planted(f"every-{gap}", steps=tuple(range(0, 5 * gap, gap)), gain=0.5) for gap in range(5, 45))
    log = planted_log(*arms, controls=16, last=steps, kinds=PAPER_KINDS, noise=0.05, walk=0.01, spread=0.4)
    start = time.process_time()
    result = analyze_log(log)
    print(
        f"analyze: {time.process_time() - start:.1f} s of processor time, {len(result.contrasts):,} contrasts"
    )
    for work in (run_report, to_frames, find_thresholds):
        start = time.process_time()
        work(result)
        print(f"{work.__name__}: {time.process_time() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "what",
        choices=["speed", "scaling", "coverage", "measures", "claims", "dealt", "knowing", "doses", "arms"],
    )
    parser.add_argument("--log", type=Path, help="a released per-step JSON; by default one is simulated")
    parser.add_argument("--logs", nargs="+", help="runs on biographies, whose answers are dealt again")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--sizes", nargs="+", default=["6/6", "40/10"], help="facts an arm / control facts")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--table", type=Path, help="real curves of accuracy: columns holdout, 4x, 12x, ...")
    args = parser.parse_args()
    sizes = {size: (int(size.split("/")[0]), int(size.split("/")[1])) for size in args.sizes}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.json"
        if args.what == "speed":
            if not args.log:
                write_log(path, args.steps or 2500, 130)
            _, _, memory, printed = run("-c", LOAD, str(args.log or path))
            print(f"json.load alone: {float(printed):.2f} s, {memory:,.0f} MB")
            print(f"ratio of times: {analyze(args.log or path, []).seconds / float(printed):.2f}")
        elif args.what == "scaling":
            small, large = (analyze(path, write_log(path, args.steps or 200, facts)) for facts in (130, 1300))
            times, memory = (
                large.processor_seconds / small.processor_seconds,
                large.megabytes / small.megabytes,
            )
            print(f"ten times the probes: {times:.1f}× the processor time, {memory:.1f}× the memory")
        elif args.what == "arms":
            many_arms(args.steps or 400)
        elif args.what == "doses":
            doses(args.runs, args.table)
        elif args.what == "dealt":
            dealt(args.logs, args.runs)
        elif args.what == "claims":
            print_shares({size: simulation.false_claims(*own, args.runs) for size, own in sizes.items()})
        elif args.what == "knowing":
            pools = [(size, seeds) for size in sizes for seeds in (1, 3)]
            print_shares(
                {
                    f"{size} × {n}": simulation.knowing_coverage(*sizes[size], n, args.runs)
                    for size, n in pools
                }
            )
        elif args.what == "coverage":
            print_shares(
                {size: simulation.coverage(*own, args.runs, thresholds=True) for size, own in sizes.items()}
            )
        else:
            for world in simulation.QUIZ_WORLDS:
                own = (
                    {"8/16": (8, 16), "32/16": (32, 16)} if world == "balanced" else sizes
                )  # whole pools of 8
                print_shares(
                    {f"{world} {s}": simulation.quiz_coverage(*own[s], args.runs, world) for s in own}
                )


if __name__ == "__main__":
    main()
