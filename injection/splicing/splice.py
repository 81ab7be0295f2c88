"""Streaming the batches of a planned run into a folder, with their manifest."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from factcurve_core.checksums import file_checksum
from factcurve_core.errors import InputError
from factcurve_core.files import flush_to_disk, take_lock
from factcurve_core.progress import track
from fictional_knowledge.columns import to_record
from fictional_knowledge.schema import facts_hash
from injection.config import RunConfig
from injection.corpus.files import Corpus, FileCorpus
from injection.corpus.sampled import SampledCorpus, first_token_of_rows
from injection.logger import package_versions
from injection.models import resolve_model
from injection.plan import Plan, make_plan
from injection.pretrained import choose_device, tokenizer_hash, weights_hash
from injection.schedule import known_copies
from injection.splicing import formats
from injection.splicing.manifest import MANIFEST, Manifest, Order, StoredWarning, Tokenizer, write_manifest
from injection.splicing.order import ReadingOrder, reading_order
from probes.log.notices import Notice

logger = logging.getLogger("factcurve")
FLAT, INDEX, PARQUET = "tokens.bin", "tokens.idx", "tokens.parquet"
# The codes of warnings that do not apply to another trainer.
_ABOUT_OUR_LOOP = ("unlike-pretraining", "eval-not-held-out", "scoring-precision")
_BLOCK_TOKENS = 2**20  # read and written at a time, unless one batch is larger


def splice(
    config: RunConfig, out: Path, *, parquet: bool = False, order: str | None = None, seed: int | None = None
) -> Manifest:
    """Write the rows that `config` would train on, for a trainer that reads them in `order` with this `seed`."""
    _check_folder(out)
    if config.branch:
        raise InputError(
            "branch: another trainer cannot go on with a run's log. Export the checkpoint with `factcurve export`, "
            "and splice a config that names it as its model."
        )
    plan = make_plan(config, size_model=False)
    if plan.corpus and plan.corpus.masked:
        raise InputError(
            "corpus: rows of `messages` train on the assistant's turns only, and a file of token ids cannot say "
            "that. Use `factcurve run`, or put the facts into your own data as a `trained` arm."
        )
    train = config.train
    rows = train.steps * train.batch_size
    documents = len(formats.document_lengths(rows, train.seq_len))
    if seed is None:
        seed = config.corpus_seed
    reading = reading_order(order, seed, rows, documents)
    for warning in _warnings_about_rows(plan):
        logger.warning(warning)
    return write_rows(plan, out, reading, parquet)


def write_rows(plan: Plan, out: Path, order: ReadingOrder, parquet: bool = False) -> Manifest:
    config, train, splicer = plan.config, plan.config.train, plan.splicer
    tokenizer, rows = splicer.tokenizer, train.steps * train.batch_size
    dtype = formats.token_dtype(resolve_model(config.model).architecture().vocab_size)
    with _publishing(out) as scratch:
        _check_space(out, rows * train.seq_len * dtype.itemsize)
        corpus = plan.corpus or _sampled_corpus(plan)
        label = np.array([tokenizer.eos_token_id], dtype)
        formats.write_flat(scratch / FLAT, _spliced_blocks(plan, corpus, dtype), order.rows, label)
        if parquet:
            # Parquet is written from front to back, so a shuffled layout has to go through the flat file.
            formats.write_parquet(scratch / PARQUET, scratch / FLAT, dtype, rows, train.seq_len)
            (scratch / FLAT).unlink()
        else:
            lengths = formats.document_lengths(rows, train.seq_len)
            formats.write_index(scratch / INDEX, dtype, lengths, order.documents)
        notices = [warning for warning in _warnings_about_rows(plan) if isinstance(warning, Notice)]
        if isinstance(corpus, SampledCorpus):
            notices += corpus.warnings
        manifest = Manifest(
            format="parquet" if parquet else "megatron",
            dtype="int32" if parquet else dtype.name,
            steps=train.steps,
            batch_size=train.batch_size,
            seq_len=train.seq_len,
            order=Order(name=order.name, seed=order.seed),
            tokenizer=Tokenizer(
                model=config.model.model_dump(mode="json"),
                eos_token=tokenizer.eos_token,
                eos_token_id=tokenizer.eos_token_id,
            ),
            hashes={
                "facts": facts_hash(splicer.facts),
                "tokenizer": tokenizer_hash(tokenizer),
                "corpus": corpus.fingerprint,
                "corpus_content": corpus.content,
            },
            files={path.name: file_checksum(path) for path in sorted(scratch.iterdir())},
            save_steps=steps_to_save(plan),
            warnings=[StoredWarning(code=n.code, text=str(n), groups=list(n.groups)) for n in notices],
            versions=package_versions(),
            config=config.as_stored(),
            arms=splicer.arms,
            injections=plan.injections,
            facts=[to_record(fact) for fact in splicer.facts],
            **known_copies(splicer.schedule, splicer.arms),
        )
        write_manifest(scratch / MANIFEST, manifest)
    return manifest


def steps_to_save(plan: Plan) -> dict[str, list[int]]:
    """Return the checkpoints that each question needs. Each list includes the one before it."""
    last = plan.config.train.steps
    first_steps, last_steps = set(), set()
    for arm in plan.splicer.arms:
        facts = set(arm.facts)
        shown = [injection.step for injection in plan.injections if injection.fact in facts]
        if shown:
            first_steps.add(min(shown))  # the model just before the arm's first passage
            last_steps.add(max(shown) + 1)  # and just after its last
    final_gain = {0, *first_steps, last}
    forgetting = final_gain | last_steps
    # Forgetting is about linear in log time, so the gaps double.
    end = max(last_steps, default=0)
    curve = forgetting | {end + 2**power for power in range(last.bit_length()) if end + 2**power < last}
    return {"final_gain": sorted(final_gain), "forgetting": sorted(forgetting), "curve": sorted(curve)}


def _warnings_about_rows(plan: Plan) -> list[str]:
    """Leave out those about training with our loop, or on this machine."""
    others = [*plan.costs.warnings, *(notice for notice in plan.notices if notice.code in _ABOUT_OUR_LOOP)]
    return [warning for warning in plan.warnings if warning not in others]


def _spliced_blocks(plan: Plan, corpus: Corpus, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield the rows of a few steps at a time, as (rows, seq_len), with their passages in them."""
    train, splicer = plan.config.train, plan.splicer
    block_steps = max(1, _BLOCK_TOKENS // (train.batch_size * train.seq_len))
    for first in track(range(0, train.steps, block_steps), "Splicing"):
        steps = range(first, min(first + block_steps, train.steps))
        if isinstance(corpus, FileCorpus):
            block = corpus.batches(steps)
        else:
            block = np.concatenate([corpus.batch(step, range(train.batch_size)) for step in steps])
        block = block.astype(dtype, copy=False)
        for step, batch in zip(steps, block.reshape(len(steps), train.batch_size, -1), strict=True):
            planned = splicer.planned(step)
            if planned:
                front = batch[: max(injection.row for injection in planned) + 1]
                front[:] = splicer.splice(torch.from_numpy(front.astype(np.int64)), step).numpy()
                landed = splicer.take_landed(step)
                assert all(landed)
        yield block


def _sampled_corpus(plan: Plan) -> SampledCorpus:
    """The one corpus that needs the weights."""
    config, tokenizer = plan.config, plan.splicer.tokenizer
    model = resolve_model(config.model).load()
    weights = weights_hash(model)
    first_token = first_token_of_rows(config, tokenizer)
    # Only our own loop trains on the rows that warm Adam's moments, so they are not sampled.
    config = config.model_copy(update={"train": config.train.model_copy(update={"warm_moments": 0})})
    return SampledCorpus(config, model.to(choose_device(config.train.device)), weights, first_token)


def _check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file, not a folder")
    for name in (MANIFEST, FLAT, INDEX, PARQUET):
        if (out / name).exists():
            raise InputError(f"--out: {out / name} exists, and is not overwritten. Choose another folder.")


def _check_space(out: Path, needed: int) -> None:
    free = shutil.disk_usage(out).free
    if needed > free:
        raise InputError(
            f"--out: the rows take {decimal(needed)}, and the disk that holds {out} has {decimal(free)} free. "
            "Free some space, or choose another folder."
        )


@contextmanager
def _publishing(out: Path) -> Iterator[Path]:
    """Yield a hidden folder. If the block succeeds, its files move to `out`, the manifest last."""
    scratch = out / ".splice.partial"
    with take_lock(out / ".splice.lock", out):
        _check_folder(out)  # another process may have finished since
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed one left
        try:
            scratch.mkdir()
            yield scratch
            files = sorted(scratch.iterdir(), key=lambda path: path.name == MANIFEST)
            for path in files:
                flush_to_disk(path)
            for path in files:
                path.replace(out / path.name)
            flush_to_disk(out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
