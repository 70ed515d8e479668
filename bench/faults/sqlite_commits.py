"""Every row is its own durable transaction. The twin commits once, at the end."""

import hashlib
import sqlite3
import time

from twin import FIXED, report

STEPS = 130
database = sqlite3.connect("accounts.db")
database.execute("CREATE TABLE accounts (name, digest)")


def digest_of(name: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", name.encode(), b"salt", 1000)


def store(name: str, digest: bytes) -> None:
    database.execute("INSERT INTO accounts VALUES (?, ?)", (name, digest))
    if not FIXED:
        database.commit()  # fault


def import_page(page: int) -> None:
    for row in range(10):
        name = f"user{page}-{row}"
        store(name, digest_of(name))


started = time.perf_counter()
for page in range(STEPS):
    import_page(page)
database.commit()
report(started, STEPS)
