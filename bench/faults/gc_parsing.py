"""Parsing many small containers sets off collection after collection. The twin turns the collector off."""

import gc
import json
import time
from typing import Any

from twin import FIXED, report

STEPS = 20
EXPORT = json.dumps([{"path": [[0, 1], [2, 3], [4, 5]], "tags": [[], []]}] * 40_000)


def parse_export(text: str) -> Any:
    return json.loads(text)  # fault


def count_points(shapes: Any) -> int:
    return sum([len(shape["path"]) for shape in shapes])


if FIXED:
    gc.disable()
started = time.perf_counter()
for _ in range(STEPS):
    points = count_points(parse_export(EXPORT))
report(started, STEPS)
