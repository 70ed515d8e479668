"""A handler in FastAPI's thread pool copies all settings to change one. The twin makes a shallow copy."""

import copy
import os
from typing import Any

import uvicorn
from fastapi import FastAPI
from twin import FIXED

DEFAULTS = {f"feature{number}": {"on": True, "regions": ["eu", "us"]} for number in range(900)}
app = FastAPI()


def settings_for(user: int) -> dict[str, Any]:
    settings: dict[str, Any] = dict(DEFAULTS) if FIXED else copy.deepcopy(DEFAULTS)  # fault
    settings["user"] = user
    return settings


@app.get("/items/{number}")
def recommend(number: int) -> list[int]:
    user = settings_for(number)["user"]
    scores = [(user * item * 2654435761) % 1000003 for item in range(8000)]
    return sorted(scores)[:10]


uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]), log_level="warning")
