"""The `facts` commands."""

import json
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, astuple
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from factcurve.cli import facts_generate
from factcurve.cli.facts_options import ColumnOption, column_roles
from factcurve.cli.output import JsonFlag, note, print_json, print_table, say, stderr
from factcurve_core.files import write_text
from fictional_knowledge import Fact, InputError, Problem, check_facts, load_facts
from fictional_knowledge.dataset import load_dataset
from fictional_knowledge.schema import PAPER_KINDS, kinds_in_order, list_probes

app = typer.Typer(no_args_is_help=True, help="Generate and audit datasets of facts.")
app.command()(facts_generate.generate)
app.command()(facts_generate.prompts)

EXAMPLES = 3  # of each problem, without --all

FactsArgument = Annotated[
    str,
    typer.Argument(
        metavar="FILE", help="Facts: JSON, JSON Lines, CSV, Parquet, a dataset folder or a hub id."
    ),
]
SplitOption = Annotated[str, typer.Option(help="The split of the facts, for a folder or hub id.")]


class Unit(StrEnum):
    line = "line"
    paragraph = "paragraph"
    file = "file"


@app.command()
def check(
    file: FactsArgument,
    model: Annotated[
        str | None,
        typer.Option(
            help="Also report token lengths, what this model knows, and what it can answer from the passage."
        ),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The model's revision on the hub.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A tokenizer, if the model has none of its own.")
    ] = None,
    split: SplitOption = "train",
    column: ColumnOption = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every problem, not a few of each.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if there is any problem.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find flawed probes, paraphrases and passages."""
    if (revision or tokenizer) and not model:
        raise InputError("--revision and --tokenizer need --model")
    facts, _, unused = load_dataset(file, split, column_roles(column))
    problems = [*unused, *check_facts(facts)]
    lengths: dict[str, list[int]] = {}
    open_book = []
    if model:
        from factcurve.model_check import check_with_model

        model_problems, lengths, results = check_with_model(facts, model, revision, tokenizer)
        problems = sorted(problems + model_problems, key=lambda problem: problem.fact)
        for result in results:
            shares = (f"{share:.0%}" for share in (result.alone, result.with_passage, result.chance))
            open_book.append((result.kind, result.probes, *shares))
    rows = []
    for name, tokens in lengths.items():
        if tokens:
            rows.append((name, len(tokens), min(tokens), f"{statistics.median(tokens):g}", max(tokens)))
    if as_json:
        for name, _, low, middle, high in rows:
            note(f"tokens, {name}: min {low}, median {middle}, max {high}")
        for kind, count, alone, helped, chance in open_book:
            note(
                f"answered, {count} {kind} probes: {alone} alone, {helped} with the passage, {chance} by chance"
            )
        print_json([asdict(problem) for problem in problems])
    else:
        probes = Counter(probe.kind for probe in list_probes(facts))
        kinds = kinds_in_order([*PAPER_KINDS, *probes])
        say(
            f"{len(facts)} facts, {sum(len(fact.paraphrases) for fact in facts)} paraphrases; probes: "
            + ", ".join(f"{probes[kind]} {kind}" for kind in kinds)
        )
        _say_what_is_missing(facts, kinds)
        if rows:
            print_table(("text", "count", "min", "median", "max"), rows, "\nLengths in tokens")
        if open_book:
            header = ("kind", "probes", "alone", "with the passage", "chance")
            print_table(header, open_book, "\nShare of probes answered")
        _print_problems(problems, show_all)
    if strict and problems:
        raise typer.Exit(1)


def _say_what_is_missing(facts: Sequence[Fact], kinds: Sequence[str]) -> None:
    missing = {
        "passage, so they are watched and never injected": sum(not fact.passage for fact in facts),
        "paraphrases": sum(not fact.paraphrases for fact in facts if fact.passage),
    }
    missing |= {f"{kind} probes": sum(not fact.clozes(kind) for fact in facts) for kind in kinds}
    for part, count in missing.items():
        if count:
            say(f"{count} of the facts have no {part}.")


def _print_problems(problems: Sequence[Problem], show_all: bool) -> None:
    if not problems:
        say("No problems found.")
        return
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(problem.problem, []).append(problem)
    shown = problems
    if not show_all:
        shown = [problem for group in groups.values() for problem in group[:EXAMPLES]]
    say("")
    print_table(("fact", "kind", "index", "problem", "detail"), map(astuple, shown))
    counts = [(name, len(group), len({problem.fact for problem in group})) for name, group in groups.items()]
    print_table(("problem", "count", "facts"), sorted(counts, key=lambda row: -row[1]))
    if len(shown) < len(problems):
        say(f"{len(shown)} of {len(problems)} problems are listed. --all or --json gives every one.")


@app.command()
def overlap(
    file: FactsArgument,
    corpus: Annotated[
        list[str], typer.Option(help="Text, JSON Lines or Parquet files, folders, globs or hub ids.")
    ],
    more: Annotated[
        list[str] | None, typer.Argument(hidden=True, metavar="CORPUS")
    ] = None,  # a shell's expanded glob
    n: Annotated[int, typer.Option("-n", "--n", min=1, max=100, help="Words in an n-gram.")] = 8,
    field: Annotated[str, typer.Option(help="The corpus's text field.")] = "text",
    unit: Annotated[Unit, typer.Option(help="What a document is in a plain text file.")] = Unit.line,
    corpus_name: Annotated[str | None, typer.Option(help="The configuration of a hub corpus.")] = None,
    corpus_split: Annotated[str, typer.Option(help="The split of a hub corpus.")] = "train",
    split: SplitOption = "train",
    column: ColumnOption = None,
    out: Annotated[Path | None, typer.Option(help="Write the result as JSON, for `analyze --by`.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure how much of each fact a corpus already holds."""
    from fictional_knowledge.overlap import measure_overlap
    from injection.corpus.documents import iter_documents

    facts = load_facts(file, split, columns=column_roles(column))
    sources = [*corpus, *(more or ())]
    if out:
        if out.is_dir() or any(out.resolve() == Path(source).resolve() for source in (file, *sources)):
            raise InputError(f"--out {out} is a folder or one of the inputs. Name another file.")
        if out.exists() and not overwrite:
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
        out.parent.mkdir(parents=True, exist_ok=True)
    documents = iter_documents(sources, field=field, split=corpus_split, name=corpus_name, unit=unit.value)
    result = measure_overlap(facts, _with_progress(documents), n)
    result["corpus"]["sources"] = sources
    if out:
        write_text(out, json.dumps(result, ensure_ascii=False, indent=1) + "\n")
        note(f"Wrote {out}")
    if as_json:
        print_json(result)
    else:
        _print_overlap(result, facts, n)


def _print_overlap(result: dict[str, Any], facts: Sequence[Fact], n: int) -> None:
    rows = []
    for row in result["facts"]:
        counts = {target["target"]: target["count"] for target in row["targets"]}
        top = max(counts, key=counts.__getitem__, default="")
        seen = sum(count > 0 for count in counts.values())
        commonest = f"{top} ({counts[top]:,})" if seen else ""
        found = f"{row['ngrams_found']}/{row['ngrams']}"
        share = f"{row['overlap']:.1%}" if row["ngrams"] else "no passage"
        rows.append((row["fact"], share, found, f"{seen}/{len(counts)}", commonest))
    print_table(("fact", "overlap", f"{n}-grams found", "targets found", "commonest target"), rows)
    say(
        f"{sum(row['overlap'] > 0 for row in result['facts'])} of {sum(bool(fact.passage) for fact in facts)} passages "
        f"share a run of {n} words with the corpus "
        f"({result['corpus']['documents']:,} documents, {result['corpus']['words']:,} words)."
    )


def _with_progress(documents: Iterable[str]) -> Iterator[str]:
    with stderr.status("Reading the corpus") as status:
        for number, document in enumerate(documents, 1):
            if number % 1000 == 0:
                status.update(f"Reading the corpus: {number:,} documents")
            yield document
