import gzip
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers import read, workbook

from upsafe.data import cells, formats
from upsafe.errors import UserError

LIMIT = 2**20
TEXT = "x" * 2**15
# Arrow's buffers may outlive a test, and must not outlive their pool.
POOLS = []
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    for module in (cells, formats):
        monkeypatch.setattr(module, "MAX_BYTES", LIMIT)


def as_parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, compression="zstd", **options)
    return file.getvalue()


def repeated(n):
    return pa.DictionaryArray.from_arrays([0] * n, [TEXT])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: as_parquet({"prompt": repeated(n)}, store_schema=False),
        lambda n: as_parquet({"prompt": repeated(n)}),
        lambda n: as_parquet({"prompt": [TEXT] * n}, row_group_size=8),
        lambda n: as_parquet({"prompt": [TEXT] * n}, use_dictionary=False),
        lambda n: as_parquet({"prompt": [TEXT] * n}, **DELTA),
        lambda n: as_parquet({"prompt": ["Hi"], "more": [[TEXT] * n]}, **DELTA),
        lambda n: as_parquet({"prompt": ["Hi"], "more": [[{"a": [TEXT], "b": 1}] * n]}),
        lambda n: as_parquet({"prompt": ["Hi"], "more": pa.array([[("a", TEXT)] * n], pa.map_(pa.utf8(), pa.utf8()))}),
        lambda n: as_parquet({"prompt": ["Hi"] * n, "more": pa.array([TEXT.encode()] * n, pa.binary(len(TEXT)))}),
        lambda n: as_parquet({"prompt": ["Hi"], "more": [[0] * 2**10 * n]}),
        lambda n: as_parquet({"prompt": ["Hi", *[None] * 2**6 * n]}),
    ],
    ids=["dictionary", "typed", "groups", "plain", "delta", "delta-list", "nested", "map", "fixed", "run", "nulls"],
)
def test_a_parquet_file_is_measured_before_it_is_unpacked(tmp_path, make):
    assert len(read(tmp_path, "a.parquet", make(8)).records) == 1
    content, usual = make(250), pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    try:
        with pytest.raises(UserError, match=r"a\.parquet: .* more than 1 MiB") as error:
            read(tmp_path, "a.parquet", content)
    finally:
        pa.set_memory_pool(usual)
        POOLS.append(pool)
    assert pool.max_memory() < LIMIT, error.value


def with_a_large_member():
    file = io.BytesIO(workbook(["prompt"], ["Hi"]))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", "x" * LIMIT)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("text.csv.gz", gzip.compress(b"prompt\n" + b"x" * LIMIT)),
        ("rows.csv.gz", gzip.compress(b"prompt\n" + b"x\n" * 5000)),
        ("lines.csv", "prompt\nHi" + "\r" * 50_000),
        ("wide.csv", "prompt," + ",".join(f"c{n}" for n in range(1000)) + "\nHi,a" * 100),
        ("rows.jsonl", "{}\n" * 5000),
        ("lists.json", '{"prompt": "Hi", "more": [' + "[]," * 20_000 + "[]]}"),
        ("member.xlsx", with_a_large_member()),
        ("shared.xlsx", workbook(["prompt"], *[[TEXT]] * 50)),
        ("merged.xlsx", workbook(["prompt"], [TEXT], change=lambda sheet: sheet.merge_cells("A2:A50"))),
        ("far.xlsx", workbook(["prompt"], ["Hi"], change=lambda sheet: sheet.cell(100_000, 1, "Yo"))),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_the_limit_holds_for_what_any_file_unpacks_to(tmp_path, name, content):
    with pytest.raises(UserError, match=f"{name}: holds more than 1 MiB"):
        read(tmp_path, name, content)
