"""The commands that make facts."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from factcurve.cli.facts_options import ColumnOption, column_roles
from factcurve.cli.output import JsonFlag, note, print_json, print_table, say, stderr, warn
from factcurve_core.files import write_text
from fictional_knowledge import Fact, InputError, biography, load_facts, save_facts, template_facts
from fictional_knowledge.dataset import check_destination, most_readable
from fictional_knowledge.llm.settings import GenerationSettings
from fictional_knowledge.schema import MAX_GENERATED

if TYPE_CHECKING:
    from fictional_knowledge.llm.job import Job

_SAMPLE = 16  # facts, made first to tell the size of the file
_COMMON_OPTIONS = ("out", "backend", "n", "seed", "overwrite", "as_json")
_BIOGRAPHY_OPTIONS = ("multiple", "mentors", "versions", "questions")


class Backend(StrEnum):
    template = "template"
    biography = "biography"
    openai = "openai"


def _biography(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="With --backend biography", **limits)


def _api(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="With --backend openai", **limits)


def generate(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The file to write: .json, .jsonl or .parquet.")],
    backend: Annotated[
        Backend,
        typer.Option(
            help="Built-in templates or biographies, or a model at OPENAI_BASE_URL with OPENAI_API_KEY."
        ),
    ] = Backend.template,
    n: Annotated[
        int, typer.Option("-n", "--n", min=1, max=MAX_GENERATED, help="The number of facts.")
    ] = GenerationSettings.n,
    seed: Annotated[
        int, typer.Option(min=-(2**63), max=2**63 - 1, help="Decides the topics, the names and the sampling.")
    ] = GenerationSettings.seed,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    as_json: JsonFlag = False,
    paraphrases: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1000,
            help=f"Paraphrases for each fact: by default {biography.PARAPHRASES} for biography "
            f"and {GenerationSettings.paraphrases} for openai.",
        ),
    ] = None,
    multiple: Annotated[
        int,
        _biography(
            "The size of each pool of values. Arms made of whole groups of so many people are balanced."
        ),
    ] = biography.MULTIPLE,
    mentors: Annotated[
        bool, _biography("Link each person to a mentor, for composition and reverse probes.")
    ] = True,
    versions: Annotated[
        int, _biography("With 2, fact N + i replaces fact i, and every answer differs.", min=1, max=2)
    ] = 1,
    questions: Annotated[
        Path | None,
        _biography(
            "Add chat probes, and write those about the first half of the people to this .jsonl file."
        ),
    ] = None,
    model: Annotated[str | None, _api("The model's name on the server.")] = None,
    seed_texts: Annotated[
        Path | None, _api("Real texts to rewrite, in place of the built-in topics.")
    ] = None,
    complete: Annotated[
        str | None, _api("Facts or passages to add missing probes and paraphrases to.")
    ] = None,
    split: Annotated[str, _api("The split of --complete, for a folder or hub id.")] = "train",
    column: ColumnOption = None,
    prompts: Annotated[Path | None, _api("A folder of prompts that replace the built-in ones.")] = None,
    words: Annotated[
        int, _api("A passage's length; half to twice this passes.", min=1, max=100_000)
    ] = GenerationSettings.words,
    probes: Annotated[
        int, _api("Probes of each kind for each fact.", min=0, max=1000)
    ] = GenerationSettings.probes,
    compositions: Annotated[
        int | None, _api("Composition probes for each fact, if not --probes.", min=0, max=1000)
    ] = None,
    temperature: Annotated[
        float, _api("The sampling temperature.", min=0, max=2)
    ] = GenerationSettings.temperature,
    max_tokens: Annotated[
        int, _api("The limit on one reply, thinking included.", min=1, max=10**7)
    ] = GenerationSettings.max_tokens,
    attempts: Annotated[
        int, _api("Tries for one passage, paraphrase or probe.", min=1, max=1000)
    ] = GenerationSettings.attempts,
    max_candidates: Annotated[
        int | None, _api("Facts to begin at most; by default 2n + 4.", min=1, max=10 * MAX_GENERATED)
    ] = None,
    max_requests: Annotated[
        int | None, _api("Stop after sending this many requests.", min=0, max=10**12)
    ] = None,
    concurrency: Annotated[
        int, _api("Requests in flight at once.", min=1, max=256)
    ] = GenerationSettings.concurrency,
    timeout: Annotated[
        float, _api("The deadline for one whole reply, in seconds.", min=0.01, max=10**6)
    ] = GenerationSettings.timeout,
    dry_run: Annotated[
        bool, _api("Estimate the requests and tokens, and send nothing.", "--dry-run")
    ] = False,
) -> None:
    """Write fictional facts with paraphrases and probes. The same command resumes a stopped run."""
    given = _given_options(context)
    _check_options(backend, given, context.params)
    if backend == Backend.template:
        facts = _make(partial(template_facts, seed=seed), n, _SAMPLE, out, overwrite)
        _write(facts, out, overwrite, as_json, seed=seed)
        return

    if backend == Backend.biography:
        if "n" not in given and (questions or versions > 1) and multiple > 0:
            n -= n % (2 * multiple)  # so that the default gives two halves of whole groups
        make = partial(
            biography.biography_facts,
            seed=seed,
            multiple=multiple,
            paraphrases=biography.PARAPHRASES if paraphrases is None else paraphrases,
            mentors=mentors,
            versions=versions,
            questions=bool(questions),
        )
        facts = _make(make, n, min(max(multiple, 1), _SAMPLE), out, overwrite)
        if questions:
            _write_questions(facts[:n], multiple, seed, questions, out, overwrite)
        _write(facts, out, overwrite, as_json, seed=seed, multiple=multiple)
        _say_what_is_balanced(n, multiple)
        if versions > 1:
            note(f"Facts {n}-{2 * n - 1} replace facts 0-{n - 1}, in that order.")
        return

    if not model:
        raise InputError("--backend openai needs --model, the model's name on the server")
    if complete:
        for_new_passages = ("n", "words", "seed_texts", "max_candidates")
        _refuse(given, for_new_passages, "is for new passages, and cannot go with --complete")
    else:
        _refuse(given, ["column"], "describes the file of --complete, and needs it")
        if "split" in given:
            warn("--split chooses a split of --complete, so it has no effect here.")

    from fictional_knowledge.llm.job import prepare

    settings = GenerationSettings(
        model=model,
        n=n,
        seed=seed,
        words=words,
        paraphrases=GenerationSettings.paraphrases if paraphrases is None else paraphrases,
        probes=probes,
        compositions=probes if compositions is None else compositions,
        temperature=temperature,
        max_tokens=max_tokens,
        attempts=attempts,
        max_candidates=max_candidates,
        max_requests=max_requests,
        concurrency=concurrency,
        timeout=timeout,
    )
    job = prepare(
        settings,
        out,
        prompts=prompts,
        seed_texts=seed_texts,
        complete=complete,
        split=split,
        columns=column_roles(column),
        overwrite=overwrite,
    )
    if job.texts:
        note(f"Read {len(job.texts)} seed texts from {seed_texts}.")
    if dry_run:
        _estimate(job, as_json)
    else:
        _run(job, as_json)


def prompts(folder: Annotated[Path, typer.Argument(help="Where to put the files.")]) -> None:
    """Copy the built-in prompts to a folder, to edit and pass to `generate --prompts`."""
    from fictional_knowledge.llm.prompts import export_prompts

    say(f"Wrote {len(export_prompts(folder))} files to {folder}. Any that were there are kept.")


def _given_options(context: typer.Context) -> list[str]:
    """Return the options that the user typed, even where the value is the default."""
    given = []
    for name in context.params:
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            given.append(name)
    return given


def _check_options(backend: Backend, given: list[str], values: dict[str, Any]) -> None:
    """Refuse an option that this backend would ignore."""
    for name in ("temperature", "timeout"):
        if math.isnan(values[name]):
            raise InputError(f"--{name} must be a number")
    if backend != Backend.biography:
        _refuse(given, _BIOGRAPHY_OPTIONS, "needs --backend biography")
    if backend == Backend.template:
        _refuse(given, ["paraphrases"], "needs --backend openai or biography")
    if backend != Backend.openai:
        api_options = set(values) - {*_COMMON_OPTIONS, *_BIOGRAPHY_OPTIONS, "paraphrases"}
        _refuse(given, api_options, "needs --backend openai")


def _refuse(given: list[str], options: Collection[str], reason: str) -> None:
    for name in given:
        if name in options:
            raise InputError(f"--{name.replace('_', '-')} {reason}")


def _make(make: Callable[[int], list[Fact]], n: int, sample: int, out: Path, overwrite: bool) -> list[Fact]:
    """Return `make(n)`, if `out` can take it. A `sample` is made first, to tell the size of the file."""
    check_destination(out)
    first = make(sample)
    most = most_readable(first) * sample // len(first)
    if n > most:
        raise InputError(
            f"{n:,} such facts would make a file too large to read back. Ask for at most {most:,}."
        )
    facts = make(n)
    if out.exists() and not overwrite:
        existing = None
        with suppress(InputError):
            existing = load_facts(out)
        if existing != facts:
            raise InputError(f"{out} already exists. Choose another --out, or add --overwrite.")
    return facts


def _write(facts: list[Fact], out: Path, overwrite: bool, as_json: bool, **settings: int) -> None:
    if overwrite or not out.exists():  # a file that holds these facts may have the user's own columns too
        save_facts(facts, out)
    if as_json:
        print_json({"wanted": len(facts), "passed": len(facts), **settings})
    else:
        say(f"Wrote {len(facts)} facts to {out}")


def _write_questions(
    people: list[Fact], multiple: int, seed: int, path: Path, out: Path, overwrite: bool
) -> None:
    n, block = len(people), 2 * multiple
    if n % block:
        raise InputError(
            f"--questions needs two halves of whole groups of {multiple}. Give -n {n - n % block + block}."
        )
    if path.is_dir() or path.suffix.lower() != ".jsonl" or path.resolve() == out.resolve():
        raise InputError(f"--questions {path}: name a file that ends in .jsonl, other than --out")
    rows = biography.question_rows(people[: n // 2], seed)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if path.exists() and not overwrite and path.read_bytes() != text.encode():
        raise InputError(f"{path} already exists. Choose another --questions, or add --overwrite.")
    write_text(path, text)
    note(
        f"Wrote {len(rows)} questions about facts 0-{n // 2 - 1} to {path}. None is about facts {n // 2}-{n - 1}."
    )


def _say_what_is_balanced(n: int, multiple: int) -> None:
    note(
        f"An arm is balanced if it is made of whole groups of {multiple}: "
        f"facts 0-{multiple - 1}, {multiple}-{2 * multiple - 1} and so on."
    )
    rest = n % multiple
    if rest:
        note(
            f"The last group has only {rest} of {multiple} people, so it is not balanced. "
            f"With -n {n - rest + multiple} it would be whole.",
            "yellow",
        )


def _estimate(job: "Job", as_json: bool) -> None:
    from fictional_knowledge.llm.job import estimate

    figures = estimate(job)
    if as_json:
        print_json(figures)
        return
    say(
        "{facts} facts take {requests:,} requests if every reply passes: about {prompt_tokens:,} prompt and "
        "{completion_tokens:,} completion tokens, without any thinking.\n"
        "Rejected replies can raise that to {max_requests:,} requests. Any that the server fails come on top.".format(
            **figures
        )
    )
    if figures["saved_replies"]:
        say(
            f"{figures['saved_replies']:,} replies are already saved. Those that match will not be paid for again."
        )


def _run(job: "Job", as_json: bool) -> None:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from fictional_knowledge.llm.job import run

    columns = ("facts", BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn())
    with Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=job.settings.n)
        try:
            side = run(
                job,
                lambda facts, requests, tokens: progress.update(
                    task, completed=facts, description=f"{requests:,} requests, {tokens:,} tokens"
                ),
            )
        except KeyboardInterrupt:
            note(f"Interrupted. The replies so far are in {job.replies_file}; the same command resumes.")
            raise typer.Exit(130) from None
    if as_json:
        print_json({key: value for key, value in side.items() if key != "prompts"})
    else:
        _print_summary(job, side)
    if side["passed"] < side["wanted"]:
        note(_shortfall(job, side), "red")
        raise typer.Exit(1)


def _print_summary(job: "Job", side: dict[str, Any]) -> None:
    rows = [
        (
            name,
            stage["replies"],
            stage["accepted"],
            "\n".join(f"{n} {why}" for why, n in stage["rejections"].items()),
        )
        for name, stage in side["stages"].items()
        if stage["replies"]
    ]
    print_table(("stage", "replies", "accepted", "rejected"), rows)
    spent = "{prompt_tokens:,} prompt and {completion_tokens:,} completion tokens"
    say(f"This run: {{requests:,}} requests, {spent}.".format(**side["this_run"]))
    if side["usage"]["replies"] > side["this_run"]["replies"]:
        say(f"With earlier runs: {{replies:,}} replies, {spent}.".format(**side["usage"]))
    if side["sha256"]:
        say(
            f"Wrote {len(job.facts) or side['passed']} facts to {job.out}, and their record to {job.side_file}"
        )


def _shortfall(job: "Job", side: dict[str, Any]) -> str:
    if job.facts:
        lines = [f"{side['passed']} of {side['wanted']} facts are complete. All are kept, with what passed."]
    else:
        kept = "They are kept." if side["passed"] else "No facts were written."
        lines = [f"{side['passed']} of {side['wanted']} facts passed. {kept}"]
    for stage, count in Counter(side["failed"].values()).items():
        numbers = [number for number, failed_at in side["failed"].items() if failed_at == stage]
        which = f" (facts {', '.join(numbers[:10])}{', ...' if count > 10 else ''})" if job.facts else ""
        lines.append(f"{count} fell short at the {stage} stage{which}.")
    if any("cut off" in stage["rejections"] for stage in side["stages"].values()):
        lines.append(f"Some replies were cut off at --max-tokens {job.settings.max_tokens}.")
        if side["lowered_max_tokens"]:
            lines.append(
                f"The server allowed as few as {side['lowered_max_tokens']}; give it a longer context."
            )
    if any("prompt too long" in stage["rejections"] for stage in side["stages"].values()):
        lines.append("Some prompts did not fit. Give the server a longer context, and run the command again.")
    if side["stopped"]:
        lines.append(f"Stopped because {side['stopped']}. The same command resumes.")
    else:
        limits = "--attempts" if job.facts else "--max-candidates or --attempts"
        lines.append(f"Raise {limits} to go on from here, or use a stronger model.")
    return "\n".join(lines)
