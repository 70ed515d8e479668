"""Two threads share many small key derivations, which need no GIL, while the main thread waits for them."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

from twin import report

STEPS = 20


def derive_key(account: int) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", b"%d" % account, b"salt", 15_000)


with ThreadPoolExecutor(2) as pool:
    started = time.perf_counter()
    for _ in range(STEPS):
        keys = list(pool.map(derive_key, range(60)))
    report(started, STEPS)
