"""`record` as the program's parent: children, streams, signals and statuses."""

import os
import pty
import signal
import subprocess
import time

import pytest
from support.harness import LANESCOPE, PYTHON, TESTS, Job, Run, lanescope, wait_until
from support.level_zero import Simulator

PROGRAMS = TESTS / "record/programs"
CHILDREN = PROGRAMS / "children.py"
WAYS = (
    "fork spawn forkserver subprocess cleared huge_environment own_preload isolated posix_spawn shell system"
)


@pytest.mark.parametrize("way", WAYS.split())
def test_children_are_followed(record, python_of_each_hook, way):
    run = record(python_of_each_hook, CHILDREN, way)
    assert run.value("SELECT process FROM spans WHERE name = 'in_child'") > 0
    assert run.value("SELECT exit FROM spans JOIN processes USING (process) WHERE name = 'in_child'") == 0
    if way != "system":
        assert run.column("SELECT process FROM processes WHERE parent IS NULL") == [0]


def test_every_form_of_exec_is_followed_with_its_arguments_intact(record, build):
    run = record(build(PROGRAMS / "exec_forms.c"))
    assert run.stdout.splitlines() == [
        "execl 1 2 3 4",
        "execlp",
        "execle 1 2 yes",
        "execvpe yes",
        "fexecve yes",
        "popen",
    ]
    assert (
        run.value(
            "SELECT count(*) FROM processes WHERE command LIKE 'sh -c ''echo%' AND parent = 0 AND exit = 0"
        )
        == 5
    )
    assert run.value("SELECT count(*) FROM processes WHERE command = '/bin/echo popen'") == 1


def test_a_daemon_goes_on_recording_after_record_returns(record, tmp_path):
    try:
        run = record(PYTHON, CHILDREN, "daemon", tmp_path / "go")
        assert "still running" in run.stderr
        assert run.calls("in_child") == 0
    finally:
        (tmp_path / "go").touch()
    wait_until(lambda: run.calls("in_child") == 1 and run.losses() == [])
    assert run.rows("SELECT parent, exit FROM processes") == [(None, 0), (0, 0), (1, 0)]


def test_the_recording_outlives_the_launcher(tmp_path):
    with Job(tmp_path / "run", PYTHON, "-c", "def work(): pass\nprint(flush=True); input(); work()") as job:
        job.read_line()
        job.process.kill()
        job.process.communicate("\n")
    assert (job.run.calls("work"), job.run.value("SELECT exit FROM processes")) == (1, 0)


def test_a_child_that_a_signal_kills_has_that_exit(record):
    run = record("sh", "-c", "sh -c 'kill -TERM $$'; exit 5", status=5, env={"RANK": "3"})
    assert run.rows("SELECT exit, rank FROM processes") == [(5, 3), (143, 3)]


def test_streams_pass_through_and_the_summary_keeps_off_stdout(tmp_path):
    done = lanescope("record", "-o", tmp_path / "run", "sh", "-c", "cat; echo to stderr >&2", input="line\n")
    assert done.stdout == "line\n"
    assert done.stderr.startswith("to stderr\n")
    assert f"lanescope report {tmp_path}/run" in done.stderr


def test_a_closed_stdout_is_seen_while_the_program_runs(tmp_path):
    with Job(tmp_path / "run", "sh", "-c", "exec >&-; read reply") as job:
        assert job.process.stdout.read() == ""
        job.process.stdin.write("bye\n")
        job.process.stdin.close()
        assert job.process.wait() == 0


def test_options_after_the_program_are_the_programs(record):
    assert record("echo", "-o", "--force", "--", "-q").stdout == "-o --force -- -q\n"


def test_ignored_and_blocked_signals_and_closed_streams_are_inherited(tmp_path):
    def inherit():
        for ignored in (signal.SIGHUP, signal.SIGPIPE, signal.SIGCHLD):
            signal.signal(ignored, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        os.close(0)

    for number, probe in enumerate([["grep", "^Sig[IB]", "/proc/self/status"], ["ls", "/proc/self/fd"]]):
        for prepare in (inherit, None):
            recorded = [LANESCOPE, "record", "--force", "-qo", tmp_path / str(number), *probe]
            assert subprocess.check_output(recorded, preexec_fn=prepare) == subprocess.check_output(
                probe, preexec_fn=prepare
            )


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(tmp_path, send):
    with Job(tmp_path / "run", PYTHON, PROGRAMS / "signals.py") as job:
        assert job.read_line() == "ready"
        for sent in (signal.SIGINT, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            send(job.process.pid, sent)
            assert job.read_line() == sent.name
            time.sleep(0.1)
        send(job.process.pid, signal.SIGTERM)
        assert (job.process.stdout.read(), job.process.wait()) == ("", 0)


def test_ctrl_c_at_a_terminal_arrives_once_and_the_summary_still_comes(tmp_path):
    script = (
        "import time\ntry: print('ready', flush=True); time.sleep(60)\n"
        "finally: time.sleep(0.3); print('cleaned up')"
    )
    pid, terminal = pty.fork()
    if not pid:
        os.execv(LANESCOPE, [LANESCOPE, "record", "-o", tmp_path / "run", PYTHON, "-c", script])
    screen = b""
    for expected, keys in [(b"ready", b"\x03"), (b"Timeline:", b"")]:
        while expected not in screen:
            screen += os.read(terminal, 4096)
        os.write(terminal, keys)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 130
    assert b"cleaned up\r\n" in screen
    assert b"exit 130" in screen


def test_address_sanitizer_does_not_mind(record, build):
    run = record(build(PROGRAMS / "hello.c", "-fsanitize=address"), status=3)
    assert (run.stdout, run.stderr) == ("hello\n", "")


def test_a_recording_inside_a_recording_has_its_own_run(record, tmp_path):
    outer = record(LANESCOPE, "record", "-qo", tmp_path / "inner", PYTHON, "-c", "def work(): pass\nwork()")
    assert (outer.calls("work"), Run(tmp_path / "inner").calls("work"), outer.stderr) == (0, 1, "")


def test_awkward_folders(tmp_path):
    """The run's path may hold anything. The agent's may not, so it goes elsewhere."""
    folder = tmp_path / "a b:c'd"
    folder.mkdir()
    command = [PYTHON, "-c", "import os; os.environ.clear(); os.system('/bin/true')"]
    lanescope("record", "-q", *command, cwd=folder, env={"XDG_CACHE_HOME": str(folder), "HOME": "/proc"})
    (run,) = map(Run, folder.glob("lanescope-python*"))
    assert run.value("SELECT count(*) FROM processes WHERE command = '/bin/true'") == 1


def test_a_run_holds_no_environment(record):
    run = record(PYTHON, "-c", "pass", env={"TOKEN": "hunter2-secret"})
    assert not any(b"hunter2" in path.read_bytes() for path in run.path.iterdir())
    assert not any("hunter2" in name for name in run.counts())


def test_demo_and_doctor(tmp_path):
    done = lanescope("demo", "-o", tmp_path / "run", env={"PYTHONPATH": "", "TMPDIR": str(tmp_path)})
    assert len(done.stdout.splitlines()) < 45
    assert "Losses:    none" in done.stdout
    assert Run(tmp_path / "run").calls("train step") == 40
    report = lanescope("doctor", env=Simulator("1.33", tmp_path).environment()).stdout
    assert "Level Zero ok       work on Simulated GPU" in report
    assert "OpenCL     ok" in report
    assert "recording  ok" in report
    assert "Python     ok" in report
