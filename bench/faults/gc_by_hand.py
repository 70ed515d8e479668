"""A loop calls the collector after every file, with a large index alive. The twin leaves it alone."""

import collections
import gc
import re
import time

from twin import FIXED, report

STEPS = 50
INDEX = {number: [number] for number in range(150_000)}
TEXT = " ".join(f"word{number % 977}" for number in range(120_000))


def count_words(text: str) -> collections.Counter[str]:
    return collections.Counter(re.findall(r"\w+", text))


def release_memory() -> None:
    gc.collect()  # fault


started = time.perf_counter()
for _ in range(STEPS):
    count_words(TEXT)
    if not FIXED:
        release_memory()
report(started, STEPS)
