"""A recording leaves the program a reserve of the disk, and gives up its oldest events for that."""

import shutil

import pytest
from support.harness import PYTHON, TESTS, Run, with_own_mounts

PROGRAMS = TESTS / "record/programs"
PROGRAM = f"{PYTHON} {PROGRAMS}/small_disk.py"
CALLS = 5000
MIB = 1 << 20


def record_on_small_disk(folder, command, size="2m", status=0):
    """Returns the run, copied off the disk."""
    script = f"""mount -t tmpfs -o size={size} none small; cd small
        lanescope record -qo run {command} || status=$?
        cp -r run ..; exit ${{status:-0}}"""
    done = with_own_mounts(script, folder)
    assert done.returncode == status, done.stderr
    assert done.stderr.count("warning") == done.stderr.count("disk is nearly full") == 1, done.stderr
    return Run(folder / "run", done)


def loss_codes(run):
    return set(run.column("SELECT code FROM losses WHERE severity != 'info'"))


def assert_newest_steps_are_whole(run, count, process=0):
    """Returns how many steps are left."""
    own = f"process = {process}"
    kept_from_ns = run.value(f"SELECT kept_from_ns FROM processes WHERE {own}")
    whole = f"{own} AND name LIKE 'step %' AND start_ns > {kept_from_ns}"
    steps = run.rows(f"SELECT name, start_ns FROM spans WHERE {whole} ORDER BY 2")
    assert [name for name, _ in steps] == [f"step {n}" for n in range(count - len(steps), count)]
    calls = f"SELECT count(*) FROM spans WHERE {own} AND name = 'tiny' AND start_ns >= {steps[0][1]}"
    assert run.value(calls) == CALLS * len(steps)
    outer = f"{own} AND file LIKE '%small_disk.py' AND start_ns < {kept_from_ns} AND depth < 3"
    assert run.column(f"SELECT name FROM spans WHERE {outer} ORDER BY depth") == ["<module>", "main", "epoch"]
    assert run.calls("(unknown)") == 0
    return len(steps)


@pytest.mark.parametrize("options", ["", "--keep=1h", "--max-size=1GB"])
@pytest.mark.parametrize(("ending", "status"), [("", 0), ("kill", 137)])
def test_the_newest_events_stay_and_the_reserve_stays_free(tmp_path, options, ending, status):
    run = record_on_small_disk(tmp_path, f"{options} {PROGRAM} 150 {ending}", status=status)
    assert loss_codes(run) == {"disk_reserve"}
    assert 5 <= assert_newest_steps_are_whole(run, 150) < 150
    assert run.calls("Event.wait") == 1
    assert ending or int(run.stdout) > 0.7 * MIB


def test_many_busy_processes_share_the_room(tmp_path):
    script = f"for _ in 1 2 3 4 5 6; do {PROGRAM} 60 & done; wait"
    run = record_on_small_disk(tmp_path, f"sh -c '{script}'", size="4m")
    assert min(map(int, run.stdout.split())) > 0.5 * MIB
    assert loss_codes(run) == {"disk_reserve"}
    last = run.value("SELECT process FROM spans WHERE name = 'step 59' ORDER BY end_ns DESC LIMIT 1")
    assert run.value(f"SELECT count(*) FROM spans WHERE process = {last} AND name = 'tiny'") > 0


@pytest.mark.parametrize("options", ["", "--keep=1h"])
def test_more_processes_than_the_disk_has_room_for_do_not_take_the_last_of_it(tmp_path, options):
    script = f"""mount -t tmpfs -o size=2m none small; cd small
        lanescope record -qo run {options} sh -c 'for _ in $(seq 20); do {PROGRAM} 20 & done; wait'"""
    done = with_own_mounts(script, tmp_path)
    assert done.returncode == 0 and "warning" in done.stderr
    assert min(map(int, done.stdout.split())) > 50_000


@pytest.mark.parametrize("options", ["", "--keep=1h"])
def test_a_script_of_short_commands_leaves_the_reserve_free(tmp_path, options):
    script = "for _ in $(seq 400); do /bin/true; done; head -c 300000 /dev/zero >result && /bin/echo last"
    run = record_on_small_disk(tmp_path, f"{options} sh -c '{script}'", size="1m")
    assert (run.stdout, loss_codes(run)) == ("last\n", {"disk_reserve"})
    assert run.value("SELECT count(*) FROM processes WHERE command = '/bin/echo last'") == 1


def test_a_stage_that_has_ended_gives_way_to_the_next_and_not_to_a_last_command(tmp_path):
    run = record_on_small_disk(tmp_path, f"sh -c '{PROGRAM} 60; {PROGRAM} 100; /bin/true; /bin/true'")
    assert loss_codes(run) == {"disk_reserve"}
    second = run.value("SELECT process FROM spans WHERE name = 'step 99'")
    assert assert_newest_steps_are_whole(run, 100, second) >= 5


@pytest.mark.parametrize("options", ["", "--keep=1h"])
def test_room_is_given_back_as_the_program_fills_the_disk(tmp_path, options):
    run = record_on_small_disk(tmp_path, f"{options} {PROGRAM} 60 take_three_quarters", size="4m")
    assert (loss_codes(run), run.calls("step 59"), run.calls("epoch")) == ({"disk_reserve"}, 1, 1)


def test_the_newest_events_survive_a_program_that_takes_the_last_byte(tmp_path):
    script = f"""mount -t tmpfs -o size=8m none small; cd small
        lanescope record -qo run {PROGRAM} 40 take_all more; cp -r run .."""
    done = with_own_mounts(script, tmp_path)
    assert done.returncode == 0, done.stderr
    run = Run(tmp_path / "run")
    assert (loss_codes(run), run.calls("step 79"), run.calls("epoch")) == ({"disk_reserve"}, 1, 1)


@pytest.mark.parametrize("size", ["2g", "16g"])
def test_a_slow_program_loses_nothing_while_others_have_filled_the_disk(tmp_path, size):
    script = f"""mount -t tmpfs -o size={size} none small; cd small
        lanescope record -qo run {PROGRAM} 10 idle_on_full_disk more; cp -r run .."""
    done = with_own_mounts(script, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    run = Run(tmp_path / "run")
    assert (run.losses(), run.calls("tiny")) == ([], 20 * CALLS)


@pytest.fixture(scope="module")
def changing_saver(build):
    return build(PROGRAMS / "changing_saver.c")


@pytest.mark.parametrize(("mode", "steps"), [("threads", 1600), ("unshare", 1600), ("unshare", 1602)])
def test_dropping_goes_on_when_another_thread_saves_and_spares_the_programs_files(
    tmp_path, changing_saver, mode, steps
):
    run = record_on_small_disk(tmp_path, f"{changing_saver} {mode} {steps}", size="8m")
    assert (loss_codes(run), run.calls(f"step {steps - 1}")) == ({"disk_reserve"}, 1)
    assert int(run.stdout) > 2 * MIB


def test_a_run_that_is_moved_after_its_first_part_loses_nothing(tmp_path, changing_saver):
    script = f"""mount -t tmpfs -o size=64m none small; cd small
        lanescope record -qo run {changing_saver} move 3000; lanescope report moved; cp -r moved .."""
    done = with_own_mounts(script, tmp_path)
    assert done.returncode == 0, done.stderr
    run = Run(tmp_path / "moved")
    assert list(run.path.glob("*.part"))
    assert (run.losses(), run.value("SELECT count(*) FROM spans WHERE name LIKE 'step %'")) == ([], 3000)


def test_a_long_run_that_fits_is_whole_and_each_of_its_files_is_missed(tmp_path):
    script = f"""mount -t tmpfs -o size=8m none small; cd small
        lanescope record -qo run {PROGRAM} 30; lanescope snapshot run -o ../run"""
    done = with_own_mounts(script, tmp_path)
    run = Run(tmp_path / "run")
    assert (done.stderr, run.losses(), run.calls("tiny")) == ("", [], 30 * CALLS)
    parts = list(run.path.glob("*.part"))
    assert len(parts) > 1
    for part in parts:
        copy = Run(shutil.copytree(run.path, tmp_path / part.name, ignore=shutil.ignore_patterns(part.name)))
        assert loss_codes(copy) == {"damaged"}


def test_a_copy_without_the_summary_says_so(tmp_path):
    run = record_on_small_disk(tmp_path, f"{PROGRAM} 60")
    (summary,) = run.path.glob("*.summary")
    summary.unlink()
    assert loss_codes(run) == {"disk_reserve", "damaged"}
