"""The learning rate is a static argument, and decays every fifth step. The twin passes it as a value."""

import time
from typing import Any

import jax
import jax.numpy as jnp
from twin import FIXED, report

STEPS = 50


def loss(weights: Any, inputs: Any) -> Any:
    return jnp.square(jnp.tanh(inputs @ weights[0]) @ weights[1]).mean()


def descend(weights: Any, inputs: Any, rate: float) -> Any:
    return [weight - rate * slope for weight, slope in zip(weights, jax.grad(loss)(weights, inputs))]


compiled = jax.jit(descend, static_argnames=() if FIXED else "rate")
inputs = jnp.ones((1024, 512))
weights = jax.block_until_ready(compiled([jnp.eye(512), jnp.eye(512)], inputs, rate=0.2))
started = time.perf_counter()
for index in range(STEPS):
    weights = compiled(weights, inputs, rate=0.1 * 0.9 ** (index // 5))  # fault
    jax.block_until_ready(weights)
report(started, STEPS)
