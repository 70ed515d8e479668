"""The recording leaves /dev/shm and the address space to the program."""

import resource
import subprocess

import pytest
from support.harness import PYTHON, TESTS, Run, with_own_mounts

PROGRAMS = TESTS / "record/programs"
MIB = 1 << 20
PEAK = "print(open('/proc/self/status').read().split('VmPeak:')[1].split()[0])"


def record_with_shm(folder, size, case, status=0):
    script = f"""mount -t tmpfs -o size={size} none /dev/shm
        TMPDIR=$PWD lanescope record -qo run {PYTHON} {PROGRAMS}/shared_memory.py {case}"""
    done = with_own_mounts(script, folder)
    assert (done.returncode, done.stderr) == (status, "")
    return Run(folder / "run", done)


@pytest.mark.parametrize("calls", [1, 200_000])
def test_an_idle_process_takes_little_shared_memory_however_busy_it_was(tmp_path, calls):
    run = record_with_shm(tmp_path, "1g", f"idle_children {calls}")
    assert int(run.stdout) <= 256_000
    assert (run.calls("work"), run.losses()) == (8 * calls, [])


def test_busy_processes_leave_most_of_a_small_shm_alone(tmp_path):
    run = record_with_shm(tmp_path, "16m", "busy_children")
    assert int(run.stdout) <= 4.5 * MIB
    assert (run.calls("work"), run.losses()) == (8 * 500_000, [])


def test_a_kill_loses_nothing_after_the_program_has_filled_shm(tmp_path):
    run = record_with_shm(tmp_path, "16m", "fill_and_die", status=137)
    assert (run.calls("work"), run.calls("x" * 10_000), run.losses()) == (203_000, 1, [])


def added_address_space(record, options, command):
    """Returns it in MiB, with the run."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (4096 * MIB,) * 2)

    untraced = subprocess.check_output(command, preexec_fn=limit)
    run = record(*options, *command, preexec_fn=limit)
    return (int(run.stdout) - int(untraced)) / 1024, run


@pytest.mark.parametrize("options", [[], ["--sample", "--io"], ["--keep=500ms", "--throttle"]], ids=str)
def test_the_agent_takes_little_address_space_even_after_many_forks(record, options):
    code = f"""import os, time
def work(): pass
for _ in range(3):
    if os.fork(): os._exit(os.wait()[1])
for _ in range(4): [work() for _ in range(50_000)]; time.sleep(0.1)
{PEAK}"""
    added, run = added_address_space(record, options, [PYTHON, "-c", code])
    assert added < 45 and run.calls("work") > 0


@pytest.mark.parametrize("options", [[], ["--sample"]], ids=str)
def test_threads_that_never_call_malloc_get_no_arena(record, build, options):
    added, run = added_address_space(record, options, [build(PROGRAMS / "quiet_threads.c")])
    assert added < 45
    assert (run.calls("work"), run.losses()) == (120_000, [])
