"""Tasks that do nothing but take turns. It prints the time of one turn."""

from __future__ import annotations

import asyncio
import json
import time

TASKS, TURNS = 10, 500


async def take_turns() -> None:
    for _ in range(TURNS):
        await asyncio.sleep(0)


async def main() -> None:
    times = []
    for _ in range(50):
        started = time.perf_counter_ns()
        await asyncio.gather(*(take_turns() for _ in range(TASKS)))
        times.append(time.perf_counter_ns() - started)
    print(json.dumps({"ns": sorted(times)[len(times) // 10] / (TASKS * TURNS)}))


asyncio.run(main())
