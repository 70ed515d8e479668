"""One step in forty rebuilds an index, and a busy thread holds nobody up. The twin appends to the index."""

import hashlib
import threading
import time

from twin import FIXED, report

STEPS = 400
titles = [f"title {number * 7919 % 100_003}" for number in range(200_000)]


def scrub_backups() -> None:
    while True:
        hashlib.pbkdf2_hmac("sha256", b"backup", b"salt", 500_000)


def rebuild_index() -> dict[str, int]:
    return {title.upper(): position for position, title in enumerate(sorted(titles))}  # fault


def search(query: str) -> int:
    return len([title for title in titles[:100_000] if query in title])


def main() -> None:
    index: dict[str, int] = {}
    threading.Thread(target=scrub_backups, daemon=True).start()
    started = time.perf_counter()
    for number in range(STEPS):
        search(str(number))
        if number % 40 == 20:
            titles.append(f"new {number}")
            if FIXED:
                index[titles[-1].upper()] = len(titles)
            else:
                index = rebuild_index()
    report(started, STEPS)


main()
