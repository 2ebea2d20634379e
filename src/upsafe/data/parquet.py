"""Parquet. It stores a repeated value once, so a file is measured before its values are written out."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from upsafe.data.cells import RawRow, named_cells
from upsafe.data.size import GROUP_BYTES, MAX_BYTES, ROW_BYTES, VALUE_BYTES, Tally, check_size
from upsafe.errors import UserError

_BATCH = 256
_STEPS_OF_A_LIST = ("list", "element", "item")


def parquet_rows(content: bytes, hints: Collection[str]) -> Iterator[RawRow]:
    file = pq.ParquetFile(pa.BufferReader(content))
    _check_unpacked_size(content, file)
    numbers = count(1)
    for batch in file.iter_batches(_BATCH):
        yield from (named_cells(f"row {next(numbers)}", record) for record in batch.to_pylist())


def _check_unpacked_size(content: bytes, file: Any) -> None:
    groups, columns = range(file.num_row_groups), range(file.metadata.num_columns)
    chunks = {(group, column): file.metadata.row_group(group).column(column) for group in groups for column in columns}
    check_size(sum(chunk.total_uncompressed_size for chunk in chunks.values()))
    values = sum(chunk.num_values * _value_size(file.schema.column(column)) for (_, column), chunk in chunks.items())
    check_size(ROW_BYTES * file.metadata.num_rows + values)
    packed, text = pq.ParquetFile(pa.BufferReader(content), read_dictionary=list(columns)), Tally()
    for (group, column), chunk in chunks.items():
        if chunk.physical_type != "BYTE_ARRAY":
            text.add(chunk.num_values * file.schema.column(column).length)
        elif "DELTA_BYTE_ARRAY" in chunk.encodings or _is_partly_in_a_dictionary(chunk):
            for batch in file.reader.iter_batches(_rows_that_fit(file, group, chunk), [group], [column]):
                text.add(_text_size(batch.column(0)))
        elif chunk.has_dictionary_page or any("DICTIONARY" in each for each in chunk.encodings):
            text.add(sum(map(_text_size, packed.reader.read_row_group(group, [column]).column(0).chunks)))
        else:
            text.add(chunk.total_uncompressed_size)


def _value_size(column: Any) -> int:
    """With the lists and records around it."""
    records = sum(step not in _STEPS_OF_A_LIST for step in column.path.split(".")[1:])
    return int(VALUE_BYTES + GROUP_BYTES * (records + max(0, column.max_repetition_level - 1)))


def _is_partly_in_a_dictionary(chunk: Any) -> bool:
    """And partly in an encoding that Arrow cannot read as one."""
    return bool(chunk.has_dictionary_page and "DELTA_LENGTH_BYTE_ARRAY" in chunk.encodings)


def _rows_that_fit(file: Any, group: int, chunk: Any) -> int:
    """Such a column can only be measured by unpacking it, and each value may be as long as all that is stored."""
    row_size = chunk.total_uncompressed_size * chunk.num_values // max(1, file.metadata.row_group(group).num_rows)
    if row_size > MAX_BYTES:
        cause = f"a row of '{chunk.path_in_schema}' may hold more than {MAX_BYTES >> 20} MiB once unpacked"
        raise UserError(f"{cause}; save it without a delta encoding")
    return int(min(_BATCH, 1 + MAX_BYTES // 16 // max(1, row_size)))


def _text_size(array: Any) -> int:
    """Of one column, however deep it lies."""
    if isinstance(array, pa.ExtensionArray):
        return _text_size(array.storage)
    if pa.types.is_struct(array.type):
        return sum(map(_text_size, array.flatten()))
    if pa.types.is_nested(array.type):
        return _text_size(array.values)
    if pa.types.is_dictionary(array.type):
        # Slow to import, and only Parquet needs it.
        import pyarrow.compute as pc

        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py())
    return int(array.nbytes)
