"""Helpers for tests that write a data file and read it back."""

import io

import openpyxl
from hypothesis import settings

from upsafe.data.records import read_records
from upsafe.data.source import Layout
from upsafe.study.config import CATALOGUE, load_study

seeded = settings(derandomize=True, deadline=None, database=None)


def workbook(*rows, change=lambda sheet: None):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(file)
    return file.getvalue()


def read(folder, name, content, needs=(), **layout):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(folder / name, Layout.model_validate(layout), needs=needs)


def study_of(train, benchmarks, **more):
    config = {"name": "s", "models": "smollm2-135m", "variants": "upsafe", "judges": "keywords"}
    return load_study(config | {"train": train, "benchmarks": benchmarks} | more, CATALOGUE)
