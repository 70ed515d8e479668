"""Online clustering scores every pair of points after each batch. The twin scores a sample."""

import time
from typing import Any

import numpy
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import QuantileTransformer
from twin import FIXED, report

STEPS = 40


def quality(points: Any, labels: Any) -> float:
    return float(silhouette_score(points, labels, sample_size=100 if FIXED else None))  # fault


def main() -> None:
    chance = numpy.random.default_rng(0)
    scaler = QuantileTransformer(n_quantiles=200).fit(chance.random((1000, 32)))
    model = MiniBatchKMeans(8, random_state=0).partial_fit(chance.random((1000, 32)))
    scores = []
    started = time.perf_counter()
    for _ in range(STEPS):
        points = scaler.transform(chance.random((1600, 32)))
        model.partial_fit(points)
        scores.append(quality(points, model.labels_))
    report(started, STEPS)


main()
