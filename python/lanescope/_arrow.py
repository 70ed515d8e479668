"""Reads the command's Parquet as Arrow. Only this module needs pyarrow."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import IO

try:
    import pyarrow
    import pyarrow.parquet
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


def table(file: IO[bytes]) -> pyarrow.Table:
    with file:
        whole = pyarrow.parquet.ParquetFile(file).read()
    return whole.replace_schema_metadata(_for_pandas(whole.schema).metadata)


def reader(file: IO[bytes], batch_size: int) -> pyarrow.RecordBatchReader:
    parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
    schema = _for_pandas(parquet.schema_arrow)

    def batches() -> Iterator[pyarrow.RecordBatch]:
        with file:
            for batch in parquet.iter_batches(batch_size):
                yield batch.replace_schema_metadata(schema.metadata)

    return pyarrow.RecordBatchReader.from_batches(schema, batches())
