import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch
import zstandard

from factcurve_core.errors import InputError
from injection import load_config, run
from injection.config import CorpusConfig
from injection.corpus import token_files
from injection.corpus.files import open_files
from injection.corpus.token_files import open_token_file
from injection.plan import make_plan
from tests.tiny import write_run

IDS = np.random.default_rng(0).integers(0, 300, 4000)


def llmc(magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(IDS), *[0] * 253], "<i4").tobytes() + IDS.astype(dtype).tobytes()


def litgpt(version=1, code=8, dtype="<u2"):
    return b"LITPKDS" + struct.pack("<QBQ", version, code, len(IDS)) + IDS.astype(dtype).tobytes()


def chunk(items, between=b""):
    start = 4 * (len(items) + 2) + len(between)
    offsets = start + np.cumsum([0, *map(len, items)])
    return np.array([len(items), *offsets], "<u4").tobytes() + between + b"".join(items)


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("empty.npy"))


def hdf5(buffer):
    with h5py.File(buffer, "w") as file:
        file["ids"] = IDS


ITEMS = [part.astype("<i4").tobytes() for part in np.split(IDS, [700, 3000])]
INDEX = json.dumps({"chunks": [{"filename": "chunk-0-0.bin", "dim": len(IDS)}]}).encode()
FOLDERS = {
    "llm.c": {"a.bin": llmc()},
    "llm.c for Llama 3": {"a.bin": llmc(20240801, 7, "<u4")},
    "llm.c under OLMo's suffix": {"a.npy": llmc()},
    "LitGPT": {"a.bin": litgpt()},
    "LitGPT in int32": {"a.bin": litgpt(code=4, dtype="<i4")},
    "litData": {"chunk-0-0.bin": chunk(ITEMS), "index.json": INDEX},
    "datatrove": {
        "a.ds": IDS.astype("<u4").tobytes(),
        "a.ds.index": np.array([4000], "<u8").tobytes(),
        "a.ds.loss": b"\1" * 4000,
        "a.ds.metadata": b"some/tokenizer|4\n4000\n4.00 kT",
        "merged.ds.metadata": b"some/tokenizer|4\n4000\n4.00 kT",
    },
}


@pytest.mark.parametrize("writer", FOLDERS)
def test_the_ids_are_read_without_their_header(tmp_path, writer):
    for name, content in FOLDERS[writer].items():
        (tmp_path / name).write_bytes(content)
    (file,) = open_files(CorpusConfig(path=[str(tmp_path)]), None)
    np.testing.assert_array_equal(file.read(0, 10**6), IDS)
    with pytest.raises(InputError, match="says that it holds"):
        open_token_file(file.path, "int64")
    file.path.write_bytes(file.path.read_bytes()[:-4])
    with pytest.raises(InputError, match="truncated"):
        open_token_file(file.path, None)


RAW = IDS.astype("<u2").tobytes()
REFUSED = {
    "llm.c's eval file": llmc(20240522),
    "a later LitGPT": litgpt(version=2),
    "litData without its index": chunk(ITEMS),
    "MosaicML": chunk(ITEMS, b'{"columns": 1}'),
    "a count in front": struct.pack("<Q", len(IDS)) + RAW,
    "an unknown padded header": llmc(77),
    "an unknown magic": b"TOKENS\0\0" + RAW,
    "npz": written(lambda buffer: np.savez(buffer, IDS)),
    "torch": written(lambda buffer: torch.save(torch.tensor(IDS), buffer)),
    "old torch": written(lambda buffer: torch.save([1], buffer, _use_new_zipfile_serialization=False)),
    "tar": written(tar),
    "HDF5": written(hdf5),
    "safetensors": safetensors.numpy.save({"ids": IDS}),
    **{f"pickled list {protocol}": pickle.dumps(IDS.tolist(), protocol) for protocol in range(6)},
    **{f"pickled array {protocol}": pickle.dumps(IDS, protocol) for protocol in range(6)},
    **{module.__name__: module.compress(RAW) for module in (gzip, bz2, lzma, zstandard)},
    **{encoding: ("Größe 大小\n" * 400).encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")},
}


@pytest.mark.parametrize("kind", REFUSED)
def test_other_content_is_refused_whatever_the_name_and_dtype(tmp_path, kind):
    for name in ("a.bin", "a.npy", "a.ds"):
        (tmp_path / name).write_bytes(REFUSED[kind])
        for dtype in (None, "uint16", "uint32"):
            with pytest.raises(InputError, match=r"np\.save|holds text"):
                open_token_file(tmp_path / name, dtype)


def test_litdatas_items_with_their_own_sizes_are_refused(tmp_path):
    (tmp_path / "chunk-0-0.bin").write_bytes(chunk([struct.pack("<I", len(item)) + item for item in ITEMS]))
    (tmp_path / "index.json").write_bytes(INDEX)
    with pytest.raises(InputError, match="TokensLoader"):
        open_token_file(tmp_path / "chunk-0-0.bin", "int32")


def test_flat_files_are_not_mistaken_for_other_formats(tmp_path):
    rng = np.random.default_rng(1)
    for first in [
        640,
        896,
        1152,
        35615,
        40223,
        65279,
        1,
        *rng.integers(0, 50_000, 60),
    ]:  # pickle's, gzip's, ...
        for dtype in ("uint16", "uint32"):
            ids = np.array([first, *rng.zipf(1.2, 2000) % 50_000], dtype)
            ids.tofile(tmp_path / "a.bin")
            assert open_token_file(tmp_path / "a.bin", dtype).count == len(ids)


def test_a_run_that_trained_on_a_header_does_not_go_on_with_other_rows(tmp_path, monkeypatch):
    (tmp_path / "chunk-0-0.bin").write_bytes(chunk([IDS[:500].astype("<i4").tobytes()]))
    (tmp_path / "index.json").write_bytes(INDEX.replace(b"4000", b"500"))
    corpus = {"path": ["chunk-0-0.bin"], "dtype": "int32"}
    path = write_run(tmp_path, architecture_settings={"vocab_size": 2048}, corpus=corpus, train={"steps": 1})
    with monkeypatch.context() as patch:
        patch.setattr(token_files, "read_header", lambda *_: None)
        patch.setattr(token_files, "check_flat", lambda *_: None)
        run(load_config(path))
    with pytest.raises(InputError, match="since the run began: corpus"):
        run(load_config(path, ["train.steps=2"]))
    branch = ["train.steps=2", f"branch={{run: '{tmp_path / 'out'}', step: 1}}"]
    with pytest.raises(InputError, match="no longer gives the rows"):
        make_plan(load_config(path, branch, out=tmp_path / "branch"))
