"""The two tiers of tests. The full one needs all that scripts/setup installs, and fails without it.

The quick one, `scripts/test --quick`, needs only Rust, a C compiler and one Python.
"""

import os

import pytest

IS_QUICK = bool(os.environ.get("LANESCOPE_TEST_QUICK"))


def needs(tool):
    """Ends the test here in the quick tier. Call it before using a tool that only the full tier has."""
    if IS_QUICK:
        pytest.skip(f"the quick tier has no {tool}")
