import bz2
import csv
import gzip
import io
import json
import lzma
import random

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from factcurve_core import records
from factcurve_core.errors import InputError
from factcurve_core.hub import is_hub_id
from factcurve_core.records import iter_records
from factcurve_core.tables import read_table


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows(
        [["A title"], [], list(rows[0]), *(row.values() for row in rows)]
    )
    return text.getvalue()


FORMS = {
    "list": lambda rows: json.dumps(rows, indent=1),
    "lines": lambda rows: "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "indented objects": lambda rows: (
        json.dumps(rows[0]) + "".join(json.dumps(row, indent=2) for row in rows[1:])
    ),
    "wrapper": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1),
    "csv": as_csv,
}


@pytest.mark.parametrize("form", [*FORMS, "parquet"])
@pytest.mark.parametrize("seed", range(10))
def test_every_format_encoding_and_compressor_gives_the_same_records(tmp_path, form, seed):
    rng = random.Random(seed)
    rows = [
        {
            key: "x" + "".join(rng.choices('a ,;"\n{]é😀', k=rng.randrange(9))) + "y"
            for key in ("question", "answer")
        }
        for _ in range(rng.randint(1, 60))
    ]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        data = buffer.getvalue()
    else:
        data = FORMS[form](rows).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    compress = [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress][seed % 5]
    (tmp_path / "rows").write_bytes(compress(data))
    assert [row.value for row in iter_records(tmp_path / "rows", ["question"])] == rows


def test_places_and_errors_give_the_line(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a":\n1}\n\n{"a": 2} {"a": 3}\n{"a": 4}\n{"a":\n x}\n')
    found = []
    with pytest.raises(InputError, match="line 7, column 2"):
        found += (row.place.rpartition(" ")[2] for row in iter_records(path))
    assert found == ["1", "4", "4", "5"]


def test_limits_apply_to_what_is_unpacked(tmp_path, monkeypatch):
    (path := tmp_path / "a.json.gz").write_bytes(
        gzip.compress(json.dumps([{"a": 1}] * 9999, indent=1).encode())
    )
    with pytest.raises(InputError, match="limit"):
        list(iter_records(path, max_bytes=5000))
    monkeypatch.setattr(records, "MAX_LINE_CHARACTERS", 5000)
    with pytest.raises(InputError, match="limit of 5,000 characters for one JSON value"):
        list(iter_records(path))


def test_a_repeated_column_is_refused_only_where_it_is_used(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,b\n1,2,3\n")
    table = read_table(tmp_path / "a.csv", ["a"])
    assert table.find("A") == "a"
    with pytest.raises(InputError, match="2 columns named 'b'"):
        table.find("b")


def test_hub_ids(tmp_path):
    (tmp_path / "gpt2").mkdir()
    names = ["lab/facts", "distilgpt2", "gpt2", "data/facts.json", "run.YAML", "a/b/c", "./a"]
    assert [name for name in names if is_hub_id(name, tmp_path)] == names[:2]


@pytest.mark.parametrize("form", ["csv.gz", "csv.zst", "parquet", "xlsx"])
def test_a_small_file_that_unpacks_past_the_limit_gives_no_record(tmp_path, form):
    path, cells = tmp_path / f"a.{form}", ["x" * 100] * 2000
    if form == "parquet":
        pq.write_table(pa.table({"a": cells}), path)
    elif form == "xlsx":
        book = openpyxl.Workbook()
        for cell in cells:
            book.active.append([cell])
        book.save(path)
    else:
        path.write_bytes(
            (gzip.compress if form == "csv.gz" else zstandard.compress)("\n".join(cells).encode())
        )
    assert path.stat().st_size < 50_000
    with pytest.raises(InputError, match="limit"):
        next(iter_records(path, max_bytes=50_000))


def test_the_limit_on_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORDS", 2)
    (tmp_path / "a.csv").write_text("a\n1\n2\n3\n")
    with pytest.raises(InputError, match="limit of 2 rows"):
        read_table(tmp_path / "a.csv", ["a"])
