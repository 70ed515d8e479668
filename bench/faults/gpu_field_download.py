"""A CuPy solver downloads its whole field to read one row. The twin downloads the row."""

import time
from typing import Any

import cupy
import numpy
from twin import FIXED, report

STEPS, WARM_UP, SIZE = 55, 5, 6144
host_field = numpy.ones((SIZE, SIZE), "float32")


def diffuse(field: Any) -> None:
    for _ in range(10):
        field[1:-1, 1:-1] = (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]) / 4


def centre_line(field: Any) -> Any:
    return field[SIZE // 2].get() if FIXED else field.get(out=host_field)[SIZE // 2]  # fault


field = cupy.random.rand(SIZE, SIZE, dtype="float32")
for index in range(STEPS):
    if index == WARM_UP:
        started = time.perf_counter()
    diffuse(field)
    peak = centre_line(field).max()
report(started, STEPS - WARM_UP)
