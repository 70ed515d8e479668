"""Reads the Arrow stream that the command writes to a pipe. Only this module needs pyarrow."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ._binary import Command

try:
    import pyarrow
    import pyarrow.ipc
except ImportError as cause:
    message = f"lanescope's tables need pyarrow: {cause}\n  fix: pip install 'lanescope[arrow]'"
    raise ImportError(message, name="pyarrow") from cause


def _for_pandas(schema: pyarrow.Schema) -> pyarrow.Schema:
    """Left alone, pandas makes floats of integers that have nulls, which rounds times."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "Int64", "metadata": None}
        for name, kind in zip(schema.names, schema.types)
        if kind == pyarrow.int64()
    ]
    return schema.with_metadata({"pandas": json.dumps({"index_columns": [], "columns": columns})})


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
            while True:
                for batch in stream:
                    columns = [column.cast(kind) for column, kind in zip(batch.columns, schema.types)]
                    yield pyarrow.RecordBatch.from_arrays(columns, schema=schema)
                if not command.output.peek(1):
                    break
                stream = pyarrow.ipc.open_stream(command.output)
        except (pyarrow.ArrowInvalid, OSError):
            # The stream was cut short, and the command knows why.
            command.finish()
            raise
        command.finish()
