"""A one-shot script behind a shell has a pattern that backtracks. The twin's pattern cannot."""

import re
import zlib

from twin import FIXED

NAME = re.compile(r"\w+( \w+)*$" if FIXED else r"(\w+ ?)+$")


def read_export() -> str:
    return "\n".join([f"{number},customer {number * 31}" for number in range(600_000)])


def is_valid_title(title: str) -> bool:
    return NAME.match(title) is not None  # fault


def archive(export: str) -> bytes:
    return zlib.compress(export.encode())


export = read_export()
is_valid = is_valid_title("quarterly sales by our customers!")
archive(export)
