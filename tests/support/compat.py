"""Installs the stand-ins for other tools."""

import pytest

from .harness import lanescope


@pytest.fixture(scope="session")
def compat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compat")
    lanescope("compat", folder)
    return folder
