"""Each page of records asks a service for the same few countries again. The twin asks once for each."""

import csv
import functools
import io
import os
import time

import requests
from twin import FIXED, report

STEPS = 40
session = requests.Session()
session.trust_env = False
PAGE = "\n".join(f"{row},name {row},{row % 3},{row * 0.37:.2f}" for row in range(90_000))


def fetch_country(code: str) -> str:
    return str(session.get(f"{os.environ['UPSTREAM']}/countries/{code}?ms=4", timeout=30).text)  # fault


def totals_by_code(page: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    for _, _, code, amount in csv.reader(io.StringIO(page)):
        totals[code] = totals.get(code, 0) + float(amount)
    return totals


country = functools.cache(fetch_country) if FIXED else fetch_country
started = time.perf_counter()
for _ in range(STEPS):
    named = [(country(code), total) for code, total in totals_by_code(PAGE).items()]
report(started, STEPS)
