"""docutils renders a page a step. The argument adds that share to each step's time."""

import sys
import time

import lanescope
from docutils.core import publish_string

PAGE = "".join(
    f"Part {number}\n=======\n\nSome *text*, and a list:\n\n- one\n- two\n\n" for number in range(60)
)


def planted(seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


for _ in range(12):
    with lanescope.region("step"):
        started = time.perf_counter()
        publish_string(PAGE, writer="html5")
        planted((time.perf_counter() - started) * float(sys.argv[1]))
