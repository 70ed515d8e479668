"""A helper of the original package, which scripts call."""

import os


def add_to_ld_library_path(path: str) -> None:
    """Puts `path` in front, unless it is there already."""
    present = os.environ.get("LD_LIBRARY_PATH", "")
    if path not in present.split(":"):
        os.environ["LD_LIBRARY_PATH"] = f"{path}:{present}" if present else path
