"""A notebook-style script prices each day's trips row by row. The twin multiplies whole columns."""

import time

import numpy
import pandas
from twin import FIXED, report

DAYS, TRIPS = 70, 4000
chance = numpy.random.default_rng(0)
trips = pandas.DataFrame({"zone": chance.integers(0, 50, TRIPS), "km": chance.random(TRIPS) * 20})
trips["minutes"] = trips["km"] * 3

started = time.perf_counter()
for day in range(DAYS):
    today = trips.sample(frac=1, random_state=day)
    if FIXED:
        today["fare"] = today["km"] * 1.2 + today["minutes"] * 0.3
    else:
        today["fare"] = today.apply(lambda trip: trip["km"] * 1.2 + trip["minutes"] * 0.3, axis=1)  # fault
    summary = today.groupby("zone").agg(["mean", "median", "std", "max"])
    text = summary.to_csv()
report(started, DAYS)
