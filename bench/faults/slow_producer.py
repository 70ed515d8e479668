"""A consumer waits on a queue for a thread that unpacks bzip2. The twin's archive is in zlib's format."""

import bz2
import hashlib
import queue
import threading
import time
import zlib

from twin import FIXED, report

STEPS = 70
RECORDS = " ".join([str(number * 7919 % 100_003) for number in range(120_000)]).encode()
PACKED = zlib.compress(RECORDS) if FIXED else bz2.compress(RECORDS)
chunks: queue.Queue[bytes] = queue.Queue(2)


def unpack(packed: bytes) -> bytes:
    return zlib.decompress(packed) if FIXED else bz2.decompress(packed)  # fault


def produce() -> None:
    for _ in range(STEPS):
        chunks.put(unpack(PACKED))


def fingerprint(chunk: bytes) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", chunk, b"salt", 75_000)


threading.Thread(target=produce).start()
started = time.perf_counter()
for _ in range(STEPS):
    fingerprint(chunks.get())
report(started, STEPS)
