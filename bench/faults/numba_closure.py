"""A sweep builds a new Numba function for each parameter. The twin has one that takes the parameter."""

import time
from typing import Any

import numba
from twin import FIXED, report

STEPS, ROUNDS = 30, 8_000_000


@numba.njit  # type: ignore[untyped-decorator]
def orbit_with(growth: float, rounds: int) -> float:
    population = 0.5
    for _ in range(rounds):
        population = growth * population * (1 - population)
    return population


def make_orbit(growth: float) -> Any:
    @numba.njit  # type: ignore[untyped-decorator]
    def orbit(rounds: int) -> float:
        population = 0.5
        for _ in range(rounds):
            population = growth * population * (1 - population)
        return population

    return orbit


def evaluate(growth: float) -> Any:
    return orbit_with(growth, ROUNDS) if FIXED else make_orbit(growth)(ROUNDS)  # fault


evaluate(3.0)
started = time.perf_counter()
for index in range(STEPS):
    evaluate(3.5 + index / 100)
report(started, STEPS)
