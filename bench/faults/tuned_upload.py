"""Transforms overlap with uploads, which wait for the network in a thread that always keeps up."""

import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy
from twin import report

STEPS = 50


def upload(number: int) -> None:
    urllib.request.urlopen(f"{os.environ['UPSTREAM']}/results/{number}?ms=6").close()


signals = numpy.random.default_rng(0).random((2000, 1018))
with ThreadPoolExecutor(1) as uploader:
    started = time.perf_counter()
    for number in range(STEPS):
        spectra = numpy.fft.rfft(signals)
        uploader.submit(upload, number)
    report(started, STEPS)
