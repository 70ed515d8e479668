"""A threaded, forking program is killed with its launcher. LANESCOPE_TEST_KILLS says how many times."""

import os

import pytest
from support.harness import PYTHON, TESTS, with_own_mounts

PROGRAMS = TESTS / "record/programs"
KILLS = int(os.environ.get("LANESCOPE_TEST_KILLS", 12))
# Each has a /dev/shm of its own, in which any pool is one that was left behind.
ROOMY = "mount -t tmpfs -o size=1g none /dev/shm"
MOUNTS = {
    "roomy": ROOMY,
    "full disk": f"{ROOMY}; mount -t tmpfs -o size=32k none small",
    "full shm": "mount -t tmpfs -o size=4k none /dev/shm; echo >/dev/shm/full",
}


@pytest.mark.timeout(120 + KILLS)
@pytest.mark.parametrize("machine", MOUNTS)
def test_each_acknowledged_event_is_kept_once_or_its_loss_is_told(build, tmp_path, machine):
    is_full = machine == "full disk"
    killer = f"{PYTHON} {PROGRAMS}/killer.py {build(PROGRAMS / 'killed.c')} small {KILLS} {'full' * is_full}"
    done = with_own_mounts(f"{MOUNTS[machine]}; TMPDIR=$PWD {killer}", tmp_path)
    assert done.returncode == 0, done.stderr
    with_events, with_losses = map(int, done.stdout.split())
    assert with_events >= KILLS * 3 // 4 and bool(with_losses) == is_full
