"""A thread holds the cache's lock while it fetches new prices. The twin locks only to put them in."""

import os
import threading
import time
import urllib.request

from twin import FIXED, report

STEPS = 500
lock = threading.Lock()
cache = {"price": 1}


def fetch_prices() -> dict[str, int]:
    with urllib.request.urlopen(f"{os.environ['UPSTREAM']}/prices?ms=40") as response:  # fault
        return {"price": len(response.read())}


def refresh() -> None:
    while True:
        time.sleep(0.06)
        prices = fetch_prices() if FIXED else None
        with lock:  # fault
            cache.update(prices or fetch_prices())  # fault


def value_basket() -> int:
    with lock:  # fault
        price = cache["price"]
    return sum([price * amount for amount in range(60_000)])


threading.Thread(target=refresh, daemon=True).start()
started = time.perf_counter()
for _ in range(STEPS):
    value_basket()
report(started, STEPS)
