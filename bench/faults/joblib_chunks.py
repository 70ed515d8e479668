"""Two worker processes get the short series and the long ones. The twin gives each some of both."""

import time

from joblib import Parallel, delayed
from twin import FIXED, report

STEPS = 50
LENGTHS = [3_000] * 8 + [60_000] * 8


def backtest(lengths: list[int]) -> float:
    level = 0.0
    for length in lengths:
        for tick in range(length):  # fault
            level = 0.9 * level + tick % 7  # fault
    return level


if __name__ == "__main__":
    chunks = [LENGTHS[::2], LENGTHS[1::2]] if FIXED else [LENGTHS[:8], LENGTHS[8:]]
    with Parallel(n_jobs=2, backend="multiprocessing", batch_size=1) as parallel:
        parallel(delayed(backtest)(chunk) for chunk in chunks)
        started = time.perf_counter()
        for _ in range(STEPS):
            levels = parallel(delayed(backtest)(chunk) for chunk in chunks)
        report(started, STEPS)
