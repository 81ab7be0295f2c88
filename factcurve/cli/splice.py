"""The `splice` command."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from factcurve.cli.output import JsonFlag, print_json, print_table, say
from factcurve.cli.training import ConfigFile, Overrides
from factcurve_core.errors import InputError

if TYPE_CHECKING:
    from injection.splicing.manifest import Manifest

app = typer.Typer()

_QUESTIONS = {
    "final_gain": "final gains, doses, and what was kept",
    "forgetting": "also what was learned and then forgotten",
    "curve": "also a curve of forgetting",
}
_READERS = {
    "sequential": (
        "Turn the trainer's shuffling off, or the passages miss their steps. In transformers, set "
        "train_sampling_strategy='sequential'. If it has to shuffle, as Megatron does, splice again with --order."
    ),
    "megatron": "Give Megatron --seed {seed} --split 100,0,0, and this file as its only data.",
    "olmo": "Give OLMo the data seed {seed}, and this file as its only data.",
    "olmo-core": "Give OLMo-core's data loader the seed {seed}, and this file as its only data.",
}


class Format(StrEnum):
    megatron = "megatron"
    parquet = "parquet"


@app.command()
def splice(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="The folder for the rows and their manifest.")],
    file_format: Annotated[
        Format,
        typer.Option(
            "--format", help="A flat file of token ids with a Megatron index, or rows of input_ids."
        ),
    ] = Format.megatron,
    order: Annotated[
        str | None,
        typer.Option(
            metavar="megatron|olmo|olmo-core|FILE",
            help="Lay the rows out for a trainer that shuffles this way, or by the permutation that it saved.",
        ),
    ] = None,
    order_seed: Annotated[
        int | None, typer.Option(min=0, help="That trainer's data seed. Default: corpus.seed, or else seed.")
    ] = None,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the rows that a run would train on, facts included, for another trainer. Then use `trace`."""
    from injection.config_file import load_config

    settings = load_config(config, overrides or [], out=out.absolute())

    from injection.splicing.order import SEEDED
    from injection.splicing.splice import splice

    if order_seed is not None and order not in SEEDED:
        raise InputError(f"--order-seed needs --order with one of {', '.join(SEEDED)}")
    manifest = splice(settings, out, parquet=file_format is Format.parquet, order=order, seed=order_seed)
    if as_json:
        print_json(manifest.model_dump(mode="json", exclude={"facts", "injections", "config"}))
    else:
        _explain(manifest, out)


def _explain(manifest: "Manifest", out: Path) -> None:
    say(
        f"Wrote {manifest.steps * manifest.batch_size:,} rows of {manifest.seq_len:,} {manifest.dtype} ids, with "
        f"{len(manifest.injections):,} passages, to {out}: {', '.join(manifest.files)} and manifest.json.\n"
    )
    say(
        f"Train for {manifest.steps:,} steps, with a global batch of {manifest.batch_size:,} rows and a sequence "
        f"length of {manifest.seq_len:,}."
    )
    reader = _READERS.get(
        manifest.order.name, "Keep the trainer's settings as they were when it saved its order."
    )
    say(reader.format(seed=manifest.order.seed) + "\n")
    rows = [(_QUESTIONS[name], ", ".join(map(str, steps))) for name, steps in manifest.save_steps.items()]
    footnote = "Step 0 is the model that you start from. Effectivity and retainability need every step."
    print_table(["to measure", "save checkpoints at steps"], rows, footnote=footnote)
    path = shlex.quote(str(out / "manifest.json"))
    say(f"Then: factcurve trace CHECKPOINT... --start MODEL --manifest {path} --out FOLDER")
