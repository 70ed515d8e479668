"""A program that is stopped and continued, as its parent and its terminal see it."""

import os
import pty
import select
import signal
import subprocess
import time

import pytest
from support.harness import LANESCOPE, PYTHON, Run, environment, wait_until

STOPS_ITSELF = (
    "import os, sys; print(os.getpid(), flush=True); os.kill(os.getpid(), int(sys.argv[1])); sys.exit(7)"
)


@pytest.fixture
def start(tmp_path):
    """Starts a recording as a shell starts a job: in a process group of its own, within the session."""
    launchers = []

    def start(code, *arguments):
        command = [
            LANESCOPE,
            "record",
            "-q",
            "-o",
            tmp_path / "run",
            PYTHON,
            "-c",
            code,
            *map(str, arguments),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        launchers.append(subprocess.Popen(command, env=environment(), process_group=0, **pipes))
        return launchers[-1], int(launchers[-1].stdout.readline())

    yield start
    for launcher in launchers:
        if launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()


def stopping_signal(launcher):
    def state():
        return os.waitid(os.P_PID, launcher.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)

    wait_until(state)
    return state().si_status


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU])
@pytest.mark.parametrize("continued", ["group", "launcher", "program"])
def test_the_launcher_stops_and_continues_with_the_program(start, number, continued):
    launcher, program = start(STOPS_ITSELF, int(number))
    assert stopping_signal(launcher) == number
    os.kill({"group": -launcher.pid, "launcher": launcher.pid, "program": program}[continued], signal.SIGCONT)
    assert launcher.wait(30) == 7


def test_the_launcher_ends_when_the_stopped_program_is_killed(start, tmp_path):
    launcher, program = start(STOPS_ITSELF, int(signal.SIGSTOP))
    stopping_signal(launcher)
    os.kill(program, signal.SIGKILL)
    assert launcher.wait(30) == Run(tmp_path / "run").value("SELECT exit FROM processes") == 137


def test_a_request_to_stop_the_launcher_stops_the_program(start):
    launcher, program = start("import os, sys; print(os.getpid(), flush=True); sys.stdin.read()")
    launcher.send_signal(signal.SIGTSTP)
    assert stopping_signal(launcher) == signal.SIGTSTP
    with open(f"/proc/{program}/status") as status:
        assert "State:\tT (stopped)\n" in status
    launcher.send_signal(signal.SIGCONT)
    launcher.stdin.close()
    assert launcher.wait(30) == 0


def test_a_program_that_declines_to_stop_keeps_its_job_running(start):
    code = "import os, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTSTP])\n"
    launcher, _ = start(code + "print(os.getpid(), flush=True); s.sigwait([s.SIGTSTP])")
    os.killpg(launcher.pid, signal.SIGTSTP)
    assert launcher.wait(30) == 0


@pytest.mark.parametrize(
    ("program", "suspend", "question"),
    [
        (f"{PYTHON} -qi", "import os; os.kill(os.getpid(), 20)", "print('answer', 6 * 7)"),
        ("bash --norc -i", "suspend", "echo answer $((6 * 7))"),
    ],
    ids=["python", "shell with its own process group"],
)
def test_the_shell_gets_its_prompt_back_and_fg_resumes(tmp_path, program, suspend, question):
    def say(line, wanted):
        os.write(terminal, line.encode() + b"\n")
        seen, deadline = b"", time.monotonic() + 30
        while wanted.encode() not in seen:
            assert time.monotonic() < deadline, seen
            if select.select([terminal], [], [], 0.1)[0]:
                seen += os.read(terminal, 4096)

    terminal, far_end = pty.openpty()
    shell = subprocess.Popen(
        ["setsid", "--ctty", "bash", "--norc", "-i"],
        env=environment(TERM="dumb", HISTFILE="/dev/null", PYTHON_HISTORY="/dev/null"),
        **dict.fromkeys(["stdin", "stdout", "stderr"], far_end),
    )
    try:
        say(f"{LANESCOPE} record -q -o {tmp_path}/run {program}\n{question}", "answer 42")
        say(suspend, "Stopped")
        say("echo shell $((1 + 1))", "shell 2")
        say(f"fg\n{question}", "answer 42")
        say("exit()" if "-qi" in program else "exit", "")
        wait_until(lambda: Run(tmp_path / "run").column("SELECT exit FROM processes") == [0])
    finally:
        os.close(terminal)
        os.close(far_end)
        shell.wait(30)
