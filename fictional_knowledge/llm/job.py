"""One generation command: its inputs, its estimate, and the three files that it writes."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from factcurve_core.errors import InputError
from factcurve_core.files import take_lock, write_text
from fictional_knowledge.columns import to_record, updated_record
from fictional_knowledge.dataset import check_destination, load_dataset, save_records
from fictional_knowledge.llm.client import Client
from fictional_knowledge.llm.clozes import not_reworded
from fictional_knowledge.llm.pipeline import Pipeline
from fictional_knowledge.llm.prompts import load_prompts, read_texts
from fictional_knowledge.llm.replies import Replies, Reply
from fictional_knowledge.llm.settings import GenerationSettings, with_spares
from fictional_knowledge.schema import Fact

FORMAT_VERSION = 1
TOKENS_PER_WORD = 1.45  # English with invented names
_SENTENCE_WORDS = 22


@dataclass(frozen=True)
class Job:
    settings: GenerationSettings
    out: Path
    prompts: Mapping[str, str]
    texts: Sequence[str] = ()  # to rewrite
    facts: Sequence[Fact] = ()  # to complete
    records: Sequence[dict[str, Any]] = field(default=(), repr=False)  # the same, with their other columns
    already_passed: int = 0  # in the file that this job continues

    @property
    def side_file(self) -> Path:
        return self.out.with_suffix(".meta.json")

    @property
    def replies_file(self) -> Path:
        return self.out.with_suffix(".replies.jsonl")

    @property
    def recipe(self) -> str:
        """A hash of what decides the facts. Limits are left out: raising one continues the same job."""
        names = ("model", "seed", "words", "paraphrases", "probes", "compositions", "temperature")
        chosen = [getattr(self.settings, name) for name in names]
        return _sha256(
            json.dumps([chosen, self.prompts, self.texts, [to_record(f) for f in self.facts]]).encode()
        )


def prepare(
    settings: GenerationSettings,
    out: Path,
    *,
    prompts: Path | None = None,
    seed_texts: Path | None = None,
    complete: str | None = None,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Job:
    """Read and check every input, and make sure that no file will be lost."""
    check_destination(out)
    job = Job(settings, out, load_prompts(prompts), read_texts(seed_texts) if seed_texts else ())
    for source in (Path(source) for source in (complete, seed_texts) if source):
        if out.exists() and source.exists() and out.samefile(source):
            raise InputError(
                f"--out is the input file {source}. Write to another, so that the job can resume."
            )
    if complete:
        if complete.lower().endswith(".txt"):
            facts = [Fact(text) for text in read_texts(Path(complete))]
            records = list(map(to_record, facts))
        else:
            facts, records, _ = load_dataset(complete, split, columns)
        job = replace(job, settings=replace(settings, n=len(facts)), facts=facts, records=records)
    elif settings.candidates < settings.n:
        raise InputError(f"--max-candidates {settings.candidates} cannot give {settings.n} facts. Raise it.")
    elif settings.words < 4 * (settings.probes + 2):
        raise InputError(
            f"--words {settings.words} is too few for {settings.probes} probed sentences. Raise it."
        )
    return job if overwrite else replace(job, already_passed=_check_continuation(job))


def _check_continuation(job: Job) -> int:
    """Refuse to replace any file but this job's own earlier result. Return how many facts passed in that."""
    try:
        side = json.loads(job.side_file.read_bytes())
        recipe, digest, wanted = side["recipe"], side["sha256"], int(side["wanted"])
        passed, paid_for = int(side["passed"]), side["usage"]["replies"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        recipe, digest, wanted = None, None, 0
        if job.side_file.exists():
            raise InputError(
                f"{job.side_file} is in the way. Choose another --out, or add --overwrite."
            ) from None
    if not job.out.exists():
        return 0
    if digest != _sha256(job.out.read_bytes()):
        cause = "already exists" if recipe is None else "has changed since it was generated"
    elif recipe != job.recipe or wanted > job.settings.n:
        cause = f"was generated with other settings (see {job.side_file.name})"
    elif job.replies_file.exists() or not paid_for:
        return passed
    else:
        cause = f"cannot be continued without {job.replies_file.name}"
    raise InputError(f"{job.out} {cause}. Choose another --out, or add --overwrite.")


def estimate(job: Job) -> dict[str, int]:
    """Count the requests and tokens if every reply passes, and the requests if as many are rejected as can be."""
    settings = job.settings
    size = {name: len(text.split()) for name, text in job.prompts.items()}
    requests = most = 0
    read = written = 0.0
    for number in range(settings.n):
        fact = job.facts[number] if job.facts else Fact("")
        if job.facts and not fact.passage:
            continue
        length = len(fact.passage.split()) or settings.words
        seed = len(job.texts[number % len(job.texts)].split()) if job.texts else 0
        semantic = max(0, settings.probes - len(fact.semantic))
        # Each memorization probe that has no semantic one may be tried, and then new sentences.
        sources = len(not_reworded(fact)) + with_spares(max(0, settings.probes - len(fact.memorization)))
        composition = max(0, settings.compositions - len(fact.composition))
        paraphrases = max(0, settings.paraphrases - len(fact.paraphrases))
        passages = 0 if job.facts else 1
        opening = size["rewrite" if seed else "passage"] + seed + 5 * settings.probes
        for count, limit, prompt, reply in (
            (passages, passages, opening, length),
            (semantic, sources if semantic else 0, size["semantic"] + _SENTENCE_WORDS, _SENTENCE_WORDS),
            (
                composition,
                with_spares(composition),
                size["composition"] + 2 * _SENTENCE_WORDS,
                _SENTENCE_WORDS,
            ),
            (
                composition,
                with_spares(composition) * settings.attempts,
                size["judge"] + length + _SENTENCE_WORDS,
                30,
            ),
            (paraphrases, paraphrases, size["paraphrase"] + length + 3 * settings.probes, length),
        ):
            requests, most = requests + count, most + limit * settings.attempts
            read, written = read + count * prompt, written + count * reply
    return {
        "facts": settings.n,
        "requests": requests,
        "max_requests": most if job.facts else most * settings.candidates // settings.n,
        "prompt_tokens": round(read * TOKENS_PER_WORD),
        "completion_tokens": round(written * TOKENS_PER_WORD),
        "saved_replies": len(Replies(job.replies_file).all),
    }


def run(job: Job, on_progress: Callable[[int, int, int], None] = lambda *_: None) -> dict[str, Any]:
    """Do the job, write what passed, and return the side file's content.

    `on_progress` gets the facts that are finished, and the requests and tokens of this run.
    """
    with take_lock(job.out.with_name(f".{job.replies_file.name}.lock"), job.out):
        return _run(job, on_progress)


def _run(job: Job, on_progress: Callable[[int, int, int], None]) -> dict[str, Any]:
    replies = Replies(job.replies_file)
    earlier = len(replies.all)
    client = Client(job.settings, replies)

    def report() -> None:
        tokens = sum(reply.prompt_tokens + reply.completion_tokens for reply in replies.all[earlier:])
        on_progress(len(pipeline.passed), client.sent, tokens)

    pipeline = Pipeline(client, job.prompts, report)
    if job.facts:
        facts = asyncio.run(pipeline.complete(job.facts))
        records = list(map(updated_record, job.records, facts))
    else:
        records = [to_record(fact) for fact in asyncio.run(pipeline.generate(job.texts))]
    if len(pipeline.passed) < job.already_passed:  # lower limits can undo what higher ones reached
        raise InputError(
            f"{len(pipeline.passed)} facts passed, but {job.out} holds {job.already_passed} that did, so it is "
            f"kept. Use the limits in {job.side_file.name}, or add --overwrite."
        )
    if records:
        save_records(records, job.out)

    side = {
        "format_version": FORMAT_VERSION,
        "versions": {name: version(name) for name in ("factcurve", "openai")},
        "model": job.settings.model,
        "served_models": sorted({reply.model for reply in client.used.values() if reply.model}),
        "server": client.address,
        "seed": job.settings.seed,
        "settings": asdict(job.settings),
        "parameters": dict(Counter(reply.parameters for reply in client.used.values())),
        "lowered_max_tokens": min(client.lowered.values(), default=None),
        "source": "completed file" if job.facts else "seed texts" if job.texts else "topics",
        "recipe": job.recipe,
        "sha256": _sha256(job.out.read_bytes()) if records else None,
        "wanted": job.settings.n,
        "passed": len(pipeline.passed),
        "passed_candidates": sorted(pipeline.passed),
        "failed": {str(number): stage for number, stage in sorted(pipeline.failed.items())},
        "stopped": str(client.halted) if client.halted else None,
        "stages": {
            stage: {
                "replies": tally.accepted + tally.rejections.total(),
                "accepted": tally.accepted,
                "rejections": dict(sorted(tally.rejections.items(), key=lambda entry: (-entry[1], entry[0]))),
            }
            for stage, tally in pipeline.tallies.items()
        },
        "usage": _usage(replies.all),
        "this_run": {"requests": client.sent, **_usage(replies.all[earlier:])},
        "prompts": job.prompts,
    }
    if records or not job.out.exists():  # an older file that stays keeps its own record
        write_text(job.side_file, json.dumps(side, ensure_ascii=False, indent=1) + "\n")
    return side


def _usage(replies: Sequence[Reply]) -> dict[str, int]:
    return {
        "replies": len(replies),
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
        "completion_tokens": sum(reply.completion_tokens for reply in replies),
    }


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
