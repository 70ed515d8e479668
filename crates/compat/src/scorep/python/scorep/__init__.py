"""lanescope's stand-in for Score-P's Python bindings. Run a script with `python -m scorep script.py`."""

from . import instrumenter, user

__all__ = ["instrumenter", "user"]

# The version is that of the bindings whose interface this follows.
__version__ = "4.5.1"
