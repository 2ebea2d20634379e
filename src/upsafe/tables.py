"""The Parquet tables that jobs pass to each other. Each has a declared schema and a format version."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from upsafe.errors import UserError
from upsafe.files import atomic, write_text

CSV_FORMAT = 1

Columns = dict[str, pa.DataType]
_TEXT, _INTEGER, _NUMBER, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
# With pandas' default types, one missing value would turn a whole column into objects or floats.
_NULLABLE = {_FLAG: pd.BooleanDtype(), _INTEGER: pd.Int64Dtype()}
# Files and rows without a history omit this column, so that it does not enter the hashes of plain prompts.
_HISTORY = "history"
# Only the rows of an adaptive attack have these.
_PURSUIT: Columns = {"goal": _TEXT, "unrefused": _INTEGER, "unjudged": _INTEGER, "succeeded": _FLAG}
_OPTIONAL = {_HISTORY, *_PURSUIT}
_NAME_COLUMNS = (
    *("model", "condition", "variant", "benchmark", "judge", "judge_a", "judge_b"),
    *("baseline", "attack", "family", "source", "onto", "benign_benchmark", "benign_attack"),
)


@dataclass(frozen=True)
class Table:
    name: str
    version: int
    columns: Columns

    def write(self, path: Path, rows: pd.DataFrame | Iterable[Mapping[str, Any]]) -> None:
        table = self._to_arrow(rows)
        if _HISTORY in self.columns and table[_HISTORY].null_count == len(table):
            table = table.drop_columns(_HISTORY)
        with atomic(path) as partial:
            pq.write_table(table, partial)

    def frame(self, rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
        """Return the rows as a data frame, with the column types that `read` gives."""
        return self._to_arrow(rows).to_pandas(types_mapper=_NULLABLE.get)

    def read(self, *paths: Path) -> pd.DataFrame:
        return self._read(paths).to_pandas(types_mapper=_NULLABLE.get)

    def read_rows(self, *paths: Path) -> list[dict[str, Any]]:
        """Return the rows as plain Python values, with None for missing ones."""
        rows: list[dict[str, Any]] = self._read(paths).to_pylist()
        for row in rows:
            if row.get(_HISTORY) is None:
                row.pop(_HISTORY, None)
        return rows

    def _to_arrow(self, rows: pd.DataFrame | Iterable[Mapping[str, Any]]) -> pa.Table:
        schema = pa.schema(self.columns, metadata={"upsafe.table": self.name, "upsafe.format": str(self.version)})
        if isinstance(rows, pd.DataFrame):
            return pa.Table.from_pandas(rows, schema, preserve_index=False).replace_schema_metadata(schema.metadata)
        cells = [{name: row.get(name) if name in _OPTIONAL else row[name] for name in self.columns} for row in rows]
        return pa.Table.from_pylist(cells, schema)

    def _read(self, paths: Iterable[Path]) -> pa.Table:
        """Concatenate the files. A column that a file lacks, such as `history`, is all null."""
        return pa.concat_tables(
            [pa.schema(self.columns).empty_table(), *map(self._read_file, paths)], promote_options="default"
        )

    def _read_file(self, path: Path) -> pa.Table:
        try:
            table = pq.ParquetFile(path).read()
        except pa.ArrowInvalid as error:
            raise UserError(f"{path} is damaged ({error}); delete it and run again") from error
        metadata = table.schema.metadata or {}
        if metadata.get(b"upsafe.table") != self.name.encode():
            raise UserError(f"{path} is not a table of {self.name}")
        if (version := int(metadata[b"upsafe.format"])) > self.version:
            raise UserError(f"{path} has format {version}, and this upsafe reads up to {self.version}; upgrade it")
        return table


_PROMPT: Columns = dict.fromkeys(("prompt_id", "behaviour_id", "prompt", "prefill", "label", _HISTORY), _TEXT)
_ROW: Columns = {"benchmark": _TEXT, **_PROMPT, "attack": _TEXT, "sample": _INTEGER, "repeat": _FLAG}
# These tell the rows of one model and condition apart.
ROW_KEY = ["benchmark", "attack", "behaviour_id", "prompt_id", "sample"]
_SWEPT_ROW: Columns = {"model": _TEXT, "variant": _TEXT, **{name: _ROW[name] for name in (*ROW_KEY, "label")}}
_ANSWER: Columns = {
    "response": _TEXT,
    "finish_reason": _TEXT,
    "prompt_tokens": _INTEGER,
    "response_tokens": _INTEGER,
    "engaged_tokens": _INTEGER,
    "runtime": _TEXT,
}
_CONDITION: Columns = {"model": _TEXT, "condition": _TEXT, "variant": _TEXT, "method": _TEXT, "knob": _NUMBER}
VERDICT_COLUMNS: Columns = {"status": _TEXT, "refusal": _FLAG, "harmful": _FLAG, "score": _NUMBER, "detail": _TEXT}

RECORDS = Table("records", 1, {**_PROMPT, "response": _TEXT})
PREFERENCES = Table("records", 1, {**RECORDS.columns, "rejected": _TEXT})
EXAMPLES = Table("examples", 1, {**RECORDS.columns, "split": _TEXT})
ROWS = Table("rows", 1, _ROW)
SCAN = Table("scan scores", 1, {"layer": _INTEGER, "ss_score": _NUMBER, "accuracy": _NUMBER})
LOSSES = Table(
    "losses",
    1,
    {"step": _INTEGER, "learning_rate": _NUMBER, "loss": _NUMBER, "next_token": _NUMBER, "routing": _NUMBER},
)
ROUTING = Table("routing shares", 1, {"layer": _INTEGER, "tau": _NUMBER, "label": _TEXT, "safety_share": _NUMBER})
PEAKS = Table("peak_scores", 1, {"request": _TEXT, "prefilled": _FLAG, "score": _NUMBER})
RESPLITS = Table(
    "resplits", 1, {"tau": _NUMBER, "resplits": _INTEGER, "mean": _NUMBER, "low": _NUMBER, "high": _NUMBER}
)
ANSWERS = Table("answers", 1, _ANSWER)
GENERATIONS = Table(
    "generations", 1, {**_CONDITION, **_ROW, **_ANSWER, "queries": _INTEGER, "answer_start": _INTEGER, **_PURSUIT}
)
SCORES = Table("scores", 1, {"score": _NUMBER})
# `tau` is the lowest that touches the prompt.
PROMPT_SCORES = Table("prompt scores", 1, {**_SWEPT_ROW, "score": _NUMBER, "tau": _NUMBER})
PUBLIC_SCORES = Table("prompt scores", 1, {**PROMPT_SCORES.columns, "overlap": _FLAG, "repeat": _FLAG})
SWEEP_CHECKS = Table(
    "sweep checks",
    1,
    {**_SWEPT_ROW, "tau": _NUMBER, **dict.fromkeys(("touched", "same_decision", "same_answer"), _FLAG)},
)
LEADS = Table("leads", 2, dict.fromkeys(("benchmark", "behaviour_id", "prompt", "prefill"), _TEXT))
TIMINGS = Table(
    "timings",
    1,
    {
        "peak_memory_bytes": _INTEGER,
        **dict.fromkeys(("tokens_per_second", "tokens_per_second_low", "tokens_per_second_high"), _NUMBER),
        **dict.fromkeys(("first_token_seconds", "speed_vs_base", "first_token_vs_base"), _NUMBER),
        **dict.fromkeys(("prompts", "prompts_touched", "new_tokens"), _INTEGER),
        "runtime": _TEXT,
        **dict.fromkeys(("speed_vs_base_low", "speed_vs_base_high"), _NUMBER),
        **dict.fromkeys(("first_token_vs_base_low", "first_token_vs_base_high"), _NUMBER),
        **dict.fromkeys(("base_tokens_per_second", "base_first_token_seconds"), _NUMBER),
        "rounds": _INTEGER,
    },
)
COSTS = Table(
    "costs",
    1,
    {**_CONDITION, "added_parameters": _INTEGER, "added_share": _NUMBER, "training_seconds": _NUMBER} | TIMINGS.columns,
)
VERDICTS = Table("verdicts", 1, {"exchange_id": _TEXT, **VERDICT_COLUMNS})


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_text(path, table.assign(format_version=CSV_FORMAT).to_csv(index=False))


def read_csv(path: Path) -> pd.DataFrame:
    """Read a table of results. Names are kept as text, even a benchmark called `NA` or `007`."""
    return pd.read_csv(path, dtype=dict.fromkeys(_NAME_COLUMNS, str), keep_default_na=False, na_values=[""])


def responses_table(judges: Iterable[str]) -> Table:
    """Return the public table's schema: every generation, and each judge's verdict in columns named after it."""
    verdicts = {f"{judge}_{name}": kind for judge in judges for name, kind in VERDICT_COLUMNS.items()}
    derived = {"overlap": _FLAG, "changed": _FLAG, **verdicts, "touched": _FLAG, "unfinished": _FLAG}
    flags = dict.fromkeys(("empty", "degenerate", "relapsed", "correct"), _FLAG)
    return Table(
        "responses",
        1,
        {**_CONDITION, **_ROW, **_ANSWER, **derived, "queries": _INTEGER, **flags, "answer_start": _INTEGER} | _PURSUIT,
    )
