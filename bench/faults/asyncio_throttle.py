"""A consumer pauses after every message, beside an idle heartbeat task. The twin only yields."""

import asyncio
import json
import time

from twin import FIXED, report

STEPS = 80
MESSAGE = json.dumps({f"sensor{number}": number * 0.37 for number in range(70_000)})


async def heartbeat() -> None:
    while True:
        await asyncio.sleep(0.5)


async def acknowledge() -> None:
    await asyncio.sleep(0 if FIXED else 0.004)  # fault


async def handle(message: str) -> float:
    highest: float = max(json.loads(message).values())
    await acknowledge()
    return highest


async def consume() -> None:
    beating = asyncio.create_task(heartbeat())
    started = time.perf_counter()
    for _ in range(STEPS):
        await handle(MESSAGE)
    report(started, STEPS)
    beating.cancel()


asyncio.run(consume())
