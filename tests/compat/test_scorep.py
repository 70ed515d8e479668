"""The launcher `python -m scorep`: its options, its variables and its experiment directory."""

import os
import re
import signal
import subprocess

import pytest
from pycubexr import CubexParser
from support.harness import PYTHON, TESTS, Run, environment, lanescope
from support.scorep import Printed

FIB = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(10)\n"


def entries(folder):
    return sorted(path.name for path in folder.iterdir())


def test_help(scorep):
    done = scorep.launch("--help")
    assert "Usage: python -m scorep" in done.stdout and "--help" in done.stdout
    assert entries(scorep.folder) == []


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ("", {}, "scorep: Did not find a script to run"),
        ("missing.py", {}, "scorep: Cannot run file 'missing.py' because: No such file"),
        ("--instrumenter-file=missing.py fib.py", {}, "scorep: Cannot run file 'missing.py'"),
        ("--instrumenter-type=other fib.py", {}, "scorep: RuntimeError"),
        ("--instrumenter-type trace fib.py", {}, "scorep: unknown option --instrumenter-type"),
        ("-h", {}, "scorep: unknown option -h"),
        ("fib.py", {"SCOREP_FILTERING_FILE": "fib.py"}, "scorep: fib.py:1: def is outside any block"),
        ("fib.py", {"SCOREP_OVERWRITE_EXPERIMENT_DIRECTORY": "no"}, "DIRECTORY is false"),
        ("fib.py", {"SCOREP_EXPERIMENT_DIRECTORY": "fib.py"}, "fib.py exists, and is no directory"),
        ("fib.py", {"SCOREP_EXPERIMENT_DIRECTORY": "no/such"}, "its parent is no directory"),
        ("fib.py", {"SCOREP_EXPERIMENT_DIRECTORY": "."}, "cannot be moved aside"),
        ("fib.py", {"SCOREP_PROFILING_MAX_CALLPATH_DEPTH": "deep"}, "set it to a number"),
    ],
)
def test_bad_input_runs_nothing_and_moves_nothing(scorep, words, env, message):
    scorep.write("fib.py", FIB + "print('ran')")
    scorep.experiment.mkdir()
    done = scorep.launch(*words.split(), status=1, **env)
    assert message in done.stderr and done.stdout == ""
    assert (entries(scorep.folder), entries(scorep.experiment)) == (["experiment", "fib.py"], [])


def test_the_script_is_the_real_main_module(scorep, python):
    source = """
        import sys
        print(sys.argv, repr(sys.path[0]), __name__, __file__, __package__, __cached__)
        print(vars(sys.modules["__main__"]) is globals(), sys.flags.optimize, sys.stdin.isatty())
    """
    script = scorep.write("folder/-script.py", source)
    done = scorep.call(
        python, "-OO", "-umscorep", "--nocompiler", "--thread=pthread", "--", script, "--help", ""
    )
    assert done.stdout == f"[{script!r}, '--help', ''] 'folder' __main__ {script} None None\nTrue 2 False\n"


def test_a_module_or_a_command(scorep):
    scorep.write("module.py", FIB + "import sys; print(__name__, sys.argv[1:])")
    for words in [("-m", "module"), ("-c", (scorep.folder / "module.py").read_text())]:
        assert scorep.launch(*words, "-v").stdout == "__main__ ['-v']\n"
        assert Printed(scorep.experiment / "traces.otf2").visits["__main__:fib"] == 177


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("open('missing')", 1),
        ("exit(7)", 7),
        ("exit('text')", 1),
        ("def (", 1),
        ("import os; os.abort()", 134),
    ],
)
def test_the_status_and_the_traceback_are_the_scripts_own(scorep, ending, status):
    script = scorep.folder / scorep.write("script.py", FIB + ending)
    plain = subprocess.run([PYTHON, script], capture_output=True, text=True, cwd=scorep.folder)
    assert scorep.launch(script, status=status).stderr == plain.stderr
    assert Printed(scorep.experiment / "traces.otf2").visits["__main__:fib"] == (
        0 if ending == "def (" else 177
    )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_pool(scorep, method):
    source = f"""
        import multiprocessing
        def square(number): return number * number
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                print(sum(pool.map(square, range(10))))
    """
    visits = scorep.trace(source, stdout="285\n").visits
    assert visits["__main__:square"] + visits["__mp_main__:square"] == 10


def test_threads(scorep, python):
    source = (
        FIB
        + "import threading\nfor _ in 1, 2: (t := threading.Thread(target=fib, args=[10])).start(), t.join()"
    )
    trace = scorep.trace(source, python=python)
    assert len({event[1] for event in trace.events if '"__main__:fib"' in event[-1]}) == 3
    assert trace.visits["__main__:fib"] == 3 * 177


def test_dummy_records_no_python_and_still_makes_the_directory(scorep):
    source = FIB + "import scorep\nwith scorep.instrumenter.enable(), scorep.user.region('a'): fib(1)"
    assert scorep.trace(source, "--instrumenter-type=dummy").visits == {}


def test_with_no_variables_there_is_a_profile_in_a_stamped_directory(scorep):
    scorep.env = {
        "PYTHONPATH": scorep.env["PYTHONPATH"],
        "SCOREP_CUDA_ENABLE": "yes",
        "SCOREP_METRIC_PAPI": "x",
    }
    (scorep.folder / "scorep-measurement-tmp").mkdir()
    done = scorep.launch(scorep.write("fib.py", FIB))
    _, folder, failed = entries(scorep.folder)
    assert re.fullmatch(r"scorep-\d{8}_\d{4}_\d+ scorep-failed-\d{8}_\d{4}_\d+", f"{folder} {failed}")
    assert (done.stdout, done.stderr) == ("", "")
    assert entries(scorep.folder / folder) == ["MANIFEST.md", "profile.cubex", "scorep.cfg"]
    with CubexParser(scorep.folder / folder / "profile.cubex") as profile:
        visits = profile.get_metric_values(profile.get_metric_by_name("visits"))
        nodes = profile.get_cnodes_for_region(profile.get_region_by_name("__main__:fib").id)
        assert sum(visits.value(node) for node in nodes) == 177


def test_variables_and_an_existing_directory(scorep):
    scorep.write("experiment/precious", "text")
    rules = scorep.write("experiment/rules", "SCOREP_REGION_NAMES_BEGIN EXCLUDE * INCLUDE *:fib user:k*")
    source = FIB + "import scorep\nwith scorep.user.region('kept'), scorep.user.region('dropped'): pass"
    env = {
        "SCOREP_FILTERING_FILE": rules,
        "SCOREP_ENABLE_PROFILING": "2",
        "SCOREP_PROFILING_BASE_NAME": "it's",
    }
    trace = scorep.trace(source, SCOREP_MACHINE_NAME="Big Iron", **env)
    assert trace.visits == {"__main__:fib": 177, "user:kept": 1}
    assert '"Big Iron"' in trace.print("-G", trace.anchor)
    files = [
        "MANIFEST.md",
        "it's.cubex",
        "scorep.cfg",
        "scorep.filter",
        "traces",
        "traces.def",
        "traces.otf2",
    ]
    assert entries(scorep.experiment) == files
    (aside,) = scorep.folder.glob("experiment?*")
    assert entries(aside) == ["precious", "rules"]
    sourced = ". ./scorep.cfg; echo $SCOREP_PROFILING_BASE_NAME $SCOREP_PAGE_SIZE"
    assert subprocess.check_output(["sh", "-c", sourced], cwd=scorep.experiment, text=True) == "it's 8k\n"


def test_what_is_said_when_asked(scorep):
    done = scorep.launch(
        "-v", "--keep-files", "--mpi", "--kokkos", scorep.write("fib.py", FIB), SCOREP_VERBOSE="ON"
    )
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"[Score-P]"}
    assert {line.split()[0] for line in done.stderr.splitlines()} == {"scorep:"}
    assert "--mpi is deprecated" in done.stderr and "--kokkos has no effect" in done.stderr
    assert Run(done.stderr.split()[-1]).calls("__main__:fib") == 177


def test_a_killed_job_leaves_what_the_manifest_says(scorep):
    script = scorep.write("script.py", FIB + "print(flush=True)\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command, env = [PYTHON, "-m", "scorep", script], environment(**scorep.env)
    with subprocess.Popen(command, cwd=scorep.folder, env=env, start_new_session=True, **pipes) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGKILL)
        job.stdout.read()
    (words,) = re.findall(r"^    lanescope (.*)", (scorep.experiment / "MANIFEST.md").read_text(), re.M)
    lanescope(*words.split(), cwd=scorep.folder)
    assert Printed(scorep.folder / "trace/traces.otf2").visits["__main__:fib"] == 177


def test_io(scorep):
    source = """
        import scorep
        with scorep.instrumenter.enable("expect io"):
            with open("test.txt", "w") as file: file.write("test")
            with open("test.txt") as file: file.read()
    """
    trace = scorep.trace(source, "--noinstrumenter", "--io=runtime:posix")
    found = {
        (stack, kind) for kind, stack, text in trace.paths if re.search(r"\[POSIX I/O\].*/test.txt", text)
    }
    assert {stack[0] for stack, _ in found} == {"user_instrumenter:expect io"}
    assert {(stack[-1].removesuffix("64"), kind) for stack, kind in found} == {
        ("open", "IO_CREATE_HANDLE"),
        ("lseek", "IO_SEEK"),
        *((call, f"IO_OPERATION_{stage}") for call in ("read", "write") for stage in ("BEGIN", "COMPLETE")),
        ("close", "IO_DESTROY_HANDLE"),
    }


@pytest.mark.parametrize("way", ["collectives", "messages"])
def test_two_ranks_give_one_archive(scorep, mpi, way):
    scorep.experiment.mkdir()
    done = scorep.call(
        *mpi.run(2), PYTHON, "-m", "scorep", "--mpp=mpi", TESTS / "jobs/programs/mpi_late.py", way, **mpi.env
    )
    assert (done.stdout, done.stderr, len(entries(scorep.folder))) == ("", "", 2)
    trace = Printed(scorep.experiment / "traces.otf2")
    assert (trace.visits["__main__:exchange"], trace.visits["__main__:prepare_slowly"]) == (20, 10)
    assert set(re.findall('"(MPI Rank .)"', trace.print("-G", trace.anchor))) == {"MPI Rank 0", "MPI Rank 1"}

    def ends(kinds, peer):
        texts = [text for kind in kinds for _, text in trace.of(kind)]
        return sorted(re.search(rf"{peer} .*(Communicator: .*Length: \d+)", text)[1] for text in texts)

    sends = ends(["MPI_SEND", "MPI_ISEND"], "Receiver: 0")
    assert (len(sends), sends) == (10 * (way == "messages"), ends(["MPI_RECV", "MPI_IRECV"], "Sender: 1"))
    straggler = Run(scorep.experiment).why()["straggler"]
    assert (straggler["rank"], straggler["doing"][0]["where"]) == (1, "__main__:prepare_slowly")


def test_a_rank_that_fails_ends_the_job(scorep, mpi):
    source = (
        "import os\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank == 0: os._exit(3)\nMPI.COMM_WORLD.recv()"
    )
    command = [*mpi.run(2), PYTHON, "-m", "scorep", "--mpp=mpi", scorep.write("script.py", source)]
    done = subprocess.run(
        command, cwd=scorep.folder, env=environment(**scorep.env | mpi.env), capture_output=True
    )
    (trace,) = [*scorep.folder.glob("experiment.job-*/run")] or [scorep.experiment]
    assert done.returncode != 0 and Run(trace).calls("MPI_Init_thread") == 2
