"""A toy training job with a fault to find: its loader is slower than its model.

`lanescope demo` records this. The markers are optional; every Python call is recorded without them.
"""

from __future__ import annotations

import json
import queue
import random
import threading

import lanescope

STEPS, BATCH_SIZE, FEATURES = 40, 200, 16

Sample = tuple[list[float], float]


def read_record(generator: random.Random) -> str:
    features = [generator.gauss(0, 1) for _ in range(FEATURES)]
    return json.dumps({"features": features, "label": sum(features)})


def parse_record(text: str) -> Sample:
    record = json.loads(text)
    return record["features"], record["label"]


def load(batches: queue.Queue[list[Sample]]) -> None:
    generator = random.Random(0)
    for _ in range(STEPS):
        with lanescope.region("load batch"):
            batch = [parse_record(read_record(generator)) for _ in range(BATCH_SIZE)]
        batches.put(batch)


def predict(weights: list[float], features: list[float]) -> float:
    return sum(map(float.__mul__, weights, features))


@lanescope.region("train step")
def train_step(weights: list[float], batch: list[Sample]) -> float:
    loss = 0.0
    for features, label in batch:
        error = predict(weights, features) - label
        loss += error * error
        for index, feature in enumerate(features):
            weights[index] -= 0.0005 * error * feature
    return loss / len(batch)


def main() -> None:
    batches: queue.Queue[list[Sample]] = queue.Queue(maxsize=2)
    threading.Thread(target=load, args=(batches,)).start()
    weights = [0.0] * FEATURES
    for _ in range(STEPS):
        with lanescope.region("wait for batch"):
            batch = batches.get()
        loss = train_step(weights, batch)
        lanescope.counter("loss", loss)
    print(f"trained for {STEPS} steps, to a loss of {loss:.4f}")


if __name__ == "__main__":
    main()
