"""`why` finds each planted fault in a fresh recording."""

import pytest
from support.faults import FAULTS, PROGRAMS, assert_explained
from support.gpu import NEEDS_GPU
from support.harness import PYTHON

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("name", FAULTS)
def test_the_planted_fault_comes_first(record, name):
    assert_explained(record(PYTHON, PROGRAMS / f"{name}.py"), name)
