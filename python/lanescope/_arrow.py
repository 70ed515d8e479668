"""Reads the Arrow stream that the command writes to a pipe. Only this module needs pyarrow."""

from __future__ import annotations

import atexit
import json
import threading
import time
from collections.abc import Iterator

from ._binary import Command

try:
    import pyarrow
    import pyarrow.ipc
except ImportError as cause:
    message = f"lanescope's tables need pyarrow: {cause}\n  fix: pip install 'lanescope[arrow]'"
    raise ImportError(message, name="pyarrow") from cause


# The commands whose output a thread other than the main one has begun to read.
_read_in_background: set[Command] = set()


@atexit.register
def _end_background_reads() -> None:
    """Ends the reads that would otherwise hang the interpreter's exit.

    DuckDB reads through a thread of pyarrow's, which goes on after a LIMIT has been met. Python freezes a
    thread that needs it while it shuts down, and pyarrow then waits for that thread for ever.
    """
    if not _read_in_background:
        return
    for command in list(_read_in_background):
        command.stop()
    deadline = time.monotonic() + 1
    while _read_in_background and time.monotonic() < deadline:
        time.sleep(0.01)
    # A thread needs the interpreter a little longer, to pass on the error and release the reader.
    time.sleep(0.1)


def _for_pandas(schema: pyarrow.Schema) -> pyarrow.Schema:
    """Left alone, pandas makes floats of integers that have nulls, which rounds times."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "Int64", "metadata": None}
        for name, kind in zip(schema.names, schema.types)
        if kind == pyarrow.int64()
    ]
    return schema.with_metadata({"pandas": json.dumps({"index_columns": [], "columns": columns})})


class _Widener:
    """Casts one column of each batch to its true type.

    Many columns are constant or null throughout. Their batches share one array, which saves its memory.
    """

    def __init__(self, kind: pyarrow.DataType) -> None:
        self._kind = kind
        self._narrow = self._wide = pyarrow.nulls(0, kind)

    def widen(self, column: pyarrow.Array) -> pyarrow.Array:
        if column.type == self._kind:
            return column
        if not column.equals(self._narrow[: len(column)]):
            self._narrow = column
            self._wide = column.cast(self._kind)
        return self._wide[: len(column)]


def reader(command: Command) -> pyarrow.RecordBatchReader:
    """Returns once the schema is known. Dropping the reader ends the command."""
    schema_and_batches = _read(command)
    return pyarrow.RecordBatchReader.from_batches(next(schema_and_batches), schema_and_batches)


def _read(command: Command) -> Iterator[pyarrow.Schema | pyarrow.RecordBatch]:
    """Further streams may follow the first. They hold more rows, in narrower types that spare the pipe."""
    with command:
        try:
            stream = pyarrow.ipc.open_stream(command.output)
            schema = _for_pandas(stream.schema)
            yield schema
            wideners = [_Widener(kind) for kind in schema.types]
            while True:
                for batch in stream:
                    if threading.current_thread() is not threading.main_thread():
                        _read_in_background.add(command)
                    columns = [widener.widen(column) for widener, column in zip(wideners, batch.columns)]
                    yield pyarrow.RecordBatch.from_arrays(columns, schema=schema)
                if not command.output.peek(1):
                    break
                stream = pyarrow.ipc.open_stream(command.output)
        except (pyarrow.ArrowInvalid, OSError):
            # The stream was cut short, and the command knows why.
            command.finish()
            raise
        else:
            command.finish()
        finally:
            _read_in_background.discard(command)
