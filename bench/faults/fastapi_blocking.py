"""An async handler asks another service for a rate with a blocking call. The twin remembers the rate."""

import functools
import os
import urllib.request

import uvicorn
from fastapi import FastAPI
from twin import FIXED

app = FastAPI()


def exchange_rate(currency: str) -> float:
    with urllib.request.urlopen(f"{os.environ['UPSTREAM']}/rates/{currency}?ms=5") as response:  # fault
        return len(response.read()) / 10


rate_of = functools.cache(exchange_rate) if FIXED else exchange_rate


@app.get("/items/{number}")
async def quote(number: int) -> dict[str, float]:
    rate = rate_of("EUR")
    return {"total": sum(round(number * rate * 1.001**month, 2) for month in range(4000))}


uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]), log_level="warning")
