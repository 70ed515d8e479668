"""Thumbnails are written as PNG at the highest compression. The twin writes JPEG."""

import io
import time
from typing import Any

from PIL import Image, ImageFilter
from twin import FIXED, report

STEPS = 50


def shrink(upload: bytes) -> Any:
    return Image.open(io.BytesIO(upload)).resize((320, 240), Image.Resampling.LANCZOS)


def publish(thumbnail: Any, number: int) -> None:
    if FIXED:
        thumbnail.save(f"{number}.jpg")
    else:
        thumbnail.save(f"{number}.png", optimize=True)  # fault


photo = Image.merge("RGB", [Image.effect_noise((1280, 960), 60) for _ in "RGB"]).filter(
    ImageFilter.BoxBlur(2)
)
upload = io.BytesIO()
photo.save(upload, "JPEG")
started = time.perf_counter()
for number in range(STEPS):
    publish(shrink(upload.getvalue()), number)
report(started, STEPS)
