"""One of two dask chunks has nine tenths of the rows, so a thread mostly idles. The twin splits evenly."""

import time
from typing import Any

import dask.array
import numpy
from twin import FIXED, report

STEPS, ROWS = 50, 1000


def spectrum(block: Any) -> Any:
    return numpy.fft.irfft(numpy.fft.rfft(block) ** 2)[:, :8]  # fault


first = ROWS // 2 if FIXED else ROWS * 9 // 10
signals = dask.array.from_array(
    numpy.random.default_rng(0).random((ROWS, 1018)), ((first, ROWS - first), 1018)
)
total = signals.map_blocks(spectrum, dtype=float, chunks=(signals.chunks[0], 8)).sum()
total.compute(num_workers=2)
started = time.perf_counter()
for _ in range(STEPS):
    total.compute(num_workers=2)
report(started, STEPS)
