"""Reads the rows of Parquet and Arrow files, a batch at a time."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from errors import BadInput
from formats import format_of
from records import FIELDS, Row

BATCH_ROWS = 256


def wanted(columns: list[str], extra_fields: Collection[str]) -> list[str]:
    """The columns that a record can use. If there are none, an error is to list the others."""
    return [name for name in columns if name in FIELDS or name in extra_fields] or columns


def parquet_batches(source: Any, extra_fields: Collection[str]) -> Iterator[Any]:
    file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    columns = wanted(file.schema_arrow.names, extra_fields)
    for group in range(file.num_row_groups):
        yield from file.iter_batches(BATCH_ROWS, [group], columns, use_threads=False)


def arrow_batches(source: Any, extra_fields: Collection[str]) -> Iterator[Any]:
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    try:
        file = pyarrow.ipc.open_file(source, options=options)
        batches = map(file.get_batch, range(file.num_record_batches))
    except pyarrow.ArrowInvalid:  # Hugging Face's datasets saves Arrow's stream format.
        source.seek(0)
        batches = pyarrow.ipc.open_stream(source, options=options)
    for batch in batches:
        batch = batch.select(wanted(batch.schema.names, extra_fields))
        for start in range(0, batch.num_rows, BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)


def read_table(
    source: Any, path: Path, extra_fields: Collection[str], max_bytes: int
) -> Iterator[Row]:
    kind, compression = format_of(path)
    number = 0
    with ExitStack() as stack:
        if compression:  # Both formats keep their index at the end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            source = copy
        try:
            for batch in (parquet_batches if kind == "parquet" else arrow_batches)(
                source, extra_fields
            ):
                size = batch.nbytes
                for row in range(batch.num_rows if size > max_bytes else 0):
                    if batch.slice(row, 1).nbytes > max_bytes:
                        raise BadInput(
                            f"{path}, row {number + row + 1}: The row is larger than the limit of "
                            f"{max_bytes} bytes.",
                            "Split it into several records.",
                        )
                for record in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    yield Row(f"{path}, row {number}", record, size // batch.num_rows)
        except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
            where = f" after row {number}" if number else ""
            raise BadInput(
                f"Cannot read {path} as {kind.title()}{where}: {str(error).rstrip('.')}.",
                "Check that the file is whole, and has the format that its name says.",
            ) from error
