"""Runs a query in DuckDB over an export, and prints its rows and its CPU time: peer_sql.py FOLDER SQL

The time leaves out starting Python and loading DuckDB.
"""

import json
import sys
import time
from pathlib import Path

import duckdb

connection = duckdb.connect()
connection.execute("SET enable_progress_bar = false")
started = time.process_time()
for path in Path(sys.argv[1]).glob("*.parquet"):
    if path.stem in sys.argv[2]:
        connection.read_parquet(str(path)).create_view(path.stem)
rows = connection.execute(sys.argv[2]).fetchall()
print(json.dumps({"rows": rows, "query_cpu_s": time.process_time() - started}))
