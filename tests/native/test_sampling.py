"""Stack samples of programs whose profiles are known, through perf events and by the timer."""

import os
import re
import resource
import shutil
import subprocess

import pytest
from support.harness import IMPORT_ERRORS, LANESCOPE, TESTS, Run, lanescope, line_of, perfetto

PROGRAMS = TESTS / "native/programs"
SOURCE = PROGRAMS / "sampled.c"
MS = 1_000_000
IN_FORKED_CHILD = "process = 1 AND stack GLOB 'Model.forward;spin*'"


def milliseconds(run, where, on_cpu=1):
    return run.value(f"SELECT total(weight_ns) FROM samples WHERE on_cpu = {on_cpu} AND ({where})") / MS


def within(run, pattern, on_cpu=1):
    """The milliseconds of the stacks that have this part."""
    return milliseconds(run, f"';' || stack || ';' GLOB '*;{pattern};*'", on_cpu)


def about(expected):
    return pytest.approx(expected, rel=0.15, abs=20)


@pytest.fixture(scope="module")
def program(build):
    return build(PROGRAMS / "sampled.c", "-O2", "-g", "-fomit-frame-pointer", "-fno-optimize-sibling-calls")


@pytest.fixture(scope="module")
def forbid_perf(build):
    return build(PROGRAMS / "forbid_perf.c")


@pytest.fixture(params=["as allowed", "perf forbidden"])
def sample(request, record, forbid_perf):
    front = [forbid_perf, "error"] if request.param == "perf forbidden" else []
    return lambda *command, **options: record("--sample", *front, *command, **options)


@pytest.fixture(scope="module")
def split(record, program):
    return record("--sample", program, "split")


def test_a_known_split_comes_within_three_points(sample, program):
    run = sample(program, "split")
    heavy, light = within(run, "main;split;heavy"), within(run, "main;split;light")
    assert 100 * heavy / (heavy + light) == pytest.approx(75, abs=3)
    assert heavy + light > 0.98 * milliseconds(run, "1")
    assert milliseconds(run, "stack GLOB '_start;__libc_start_main;*'") > 0.98 * (heavy + light)
    assert run.losses() == []


def test_the_rate_is_kept_or_the_user_is_told(record, program, split):
    def rate(run):
        return run.value("SELECT count(*) * 1e9 / total(weight_ns) FROM samples WHERE on_cpu")

    warned = re.search(r"a timer samples stacks, (\d+) times", split.stderr)
    assert rate(split) == pytest.approx(int(warned[1]) if warned else 1000, rel=0.2)
    assert rate(record("--sample=50", program, "split")) == pytest.approx(50, rel=0.2)


@pytest.mark.parametrize("verdict", ["error", "kill"])
def test_where_perf_is_forbidden_a_timer_takes_over(forbid_perf, program, tmp_path, verdict):
    command = [forbid_perf, verdict, LANESCOPE, "record", "-qo", tmp_path, "--sample=5000", program, "host"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"so a timer samples stacks, \d+ times a second\n  fix: ", done.stderr)
    assert within(Run(tmp_path), "main;host") == about(100)
    assert Run(tmp_path).value("SELECT count(*) FROM samples") < 150


def test_time_in_the_kernel_goes_to_the_call(sample, program):
    run = sample(program, "kernel")
    assert (within(run, "kernel;in_kernel;*read"), within(run, "kernel;heavy")) == (about(300), about(300))


def test_every_kind_of_thread_is_sampled(sample, program):
    run = sample(program, "threads")
    workers = """SELECT name, total(weight_ns) / 1e6 FROM samples JOIN threads USING (process, tid)
                 WHERE stack GLOB '*;worker;heavy*' GROUP BY tid ORDER BY 2"""
    assert run.rows(workers) == [("burner", about(100)), ("burner", about(200))]
    assert 100 <= within(run, "brief") < 200, "threads that are shorter than a period add up"
    assert within(run, "raw") > 150
    assert run.losses() == []


def test_children_are_sampled_through_fork_and_exec(sample, program):
    run = sample(program, "children")
    by_process = """SELECT total(weight_ns) / 1e6 FROM samples WHERE on_cpu
                    AND (stack GLOB '*;children;light*' OR stack GLOB '*;main;host*')
                    GROUP BY process ORDER BY process"""
    assert run.column(by_process) == [about(50), about(100), about(100)]
    assert milliseconds(run, "stack GLOB '(inherited);children;light*'") == about(100)
    totals = {function["name"]: function["cpu_ns"] / MS for function in run.report()["sampled_functions"]}
    assert (totals["children"], totals["main"]) == (about(50), about(150))
    assert run.losses() == []


@pytest.mark.parametrize("parent", ["with_multiprocessing", "with_fork"])
def test_forked_workers_do_not_inherit_their_parents_frames(record, python_of_each_hook, parent):
    run = record("--sample", python_of_each_hook, PROGRAMS / "forks.py", parent)
    assert within(run, "worker", on_cpu=0) > 1200
    assert milliseconds(run, f"process > 0 AND stack GLOB '*{parent};*worker;*'", on_cpu=0) == 0
    assert run.column(f"SELECT DISTINCT process FROM spans WHERE name = '{parent}'") == [0]


def test_a_child_keeps_the_inherited_frame_whose_code_it_runs(record, python_of_each_hook):
    run = record("--sample", python_of_each_hook, PROGRAMS / "forks.py", "as_daemon")
    assert milliseconds(run, "process = 1 AND stack GLOB '(inherited);as_daemon;*'", on_cpu=0) > 100
    assert milliseconds(run, "process = 1 AND stack GLOB 'worker;*'", on_cpu=0) > 300


@pytest.mark.parametrize("flags", [[], ["-gdwarf-4", "-no-pie", "-Wl,--build-id=none"], ["-gz"]])
def test_inlined_functions_and_lines_outlast_the_binary(record, build, tmp_path, flags):
    program = build(PROGRAMS / "sampled.c", "-O2", "-g", "-fno-optimize-sibling-calls", *flags)
    recorded = record("--sample", program, "host")
    program.unlink()
    run = Run(shutil.copytree(recorded.path, tmp_path / "copy"))
    at_line = f"file = '{SOURCE}' AND line = {line_of(SOURCE, 'the inlined loop')}"
    assert milliseconds(run, f"stack GLOB '*;main;host;inlined' AND {at_line}") == about(100)
    places = {it["name"]: (it["file"], it["line"]) for it in run.report()["sampled_functions"]}
    assert places["inlined"] == (str(SOURCE), line_of(SOURCE, "void inlined("))
    assert run.losses() == []


def test_a_stripped_binary_has_addresses_until_its_debug_file_is_there(record, program, tmp_path):
    stripped, debug = tmp_path / "stripped", tmp_path / "stripped.debug"
    subprocess.run(["objcopy", "--only-keep-debug", "--compress-debug-sections", program, debug], check=True)
    subprocess.run(["objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", program, stripped], check=True)
    assert within(record("--sample", stripped, "host"), "main;host;inlined") == about(100)
    debug.unlink()
    symbols = subprocess.check_output(["nm", program], text=True)
    host = int(re.search(r"(\w+) T host", symbols)[1], 16)
    assert within(record("--sample", stripped, "host"), f"stripped+{host:#x}") == about(100)


def test_a_binary_that_is_gone_or_changed_is_a_loss_until_it_is_back(record, program, tmp_path):
    copy = shutil.copy(program, tmp_path / "copy")
    run = record("--sample", "sh", "-c", f"{copy} host; rm {copy}")
    assert run.losses() == [
        f"addresses in {copy} have no names or lines: No such file or directory (os error 2)"
    ]
    assert within(run, "copy+0x*") == about(100)
    for content, obstacle in [(b"text", "it is no ELF file"), (program.read_bytes()[:200], "it is damaged")]:
        copy.write_bytes(content)
        assert obstacle in run.losses()[0]
    shutil.copy("/bin/true", copy)
    assert run.losses()[0].endswith("it has changed since the recording")
    shutil.copy(program, copy)
    assert run.losses() == []
    (run.path / "run.names").write_bytes((run.path / "run.names").read_bytes()[:-9])
    assert within(run, "main;host;inlined") == about(100)


def test_stacks_go_through_signal_handlers_and_the_vdso(record, program):
    run = record("--sample", program, "interrupted")
    assert within(run, "main;interrupted;*raise;*(signal);on_signal;heavy") == about(100)
    run = record("--sample", program, "clocks")
    assert within(run, "main;clocks;clock_gettime;*clock_gettime") > 100
    assert within(run, "(cut)") + within(run, "(unknown)") == 0


def test_libraries_that_come_and_go_keep_their_names(sample, build, program):
    flags = {"first": [], "second": [], "bare": ["-nostartfiles"]}
    paths = [
        build(PROGRAMS / "sampled_plugin.c", "-shared", "-fPIC", f"-DNAME={it}", *flags[it]) for it in flags
    ]
    paths[1] = os.path.relpath(paths[1])
    run = sample(program, "plugins", *paths[:2], paths[0])
    assert [within(run, f"plugins;enter;{name}") for name in ["first", "second"]] == [about(200), about(100)]
    assert within(sample(program, "plugins", paths[2]), "plugins;enter;bare") > 30


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_time_off_the_cpu_shows_where_it_is_spent(record, build, level):
    program = build(PROGRAMS / "sampled.c", level, "-fno-optimize-sibling-calls")
    run = record("--sample", program, "waits")
    assert 250 < within(run, "main;waits;sleeper;usleep", on_cpu=0) < 450
    assert 500 < within(run, "main;waits;reader;*read", on_cpu=0) < 900
    assert within(run, "late_writer;usleep", on_cpu=0) > 450
    assert within(run, "heavy", on_cpu=0) == 0
    assert milliseconds(record("--sample", "--sample-time=cpu", program, "waits"), "1", on_cpu=0) == 0


def test_a_stack_that_is_too_deep_is_cut_and_counted(record, program):
    run = record("--sample", program, "deep")
    assert within(run, "main;deep" + ";recurse" * 501 + ";heavy") == about(50)
    assert milliseconds(run, "stack GLOB '(cut);recurse;*;heavy*'") == about(50)
    assert run.losses() == ["samples lack their frames beyond the innermost 1,024"]


def test_a_stack_that_outgrows_the_kernels_copy_is_soon_whole_again(record, program):
    run = record("--sample", program, "grows")
    assert within(run, "main;grows;heavy") == about(200)
    assert within(run, "heavy") == about(600)
    assert within(run, "main;grows;roomy;heavy") > 300


def test_a_rate_that_deep_stacks_cannot_keep_is_lowered(record, python_of_each_hook):
    code = "def down(n): return sum(map(down, [n - 1])) if n else sum(range(10_000_000))\ndown(300)"
    run = record("--sample=10000", "--python=off", python_of_each_hook, "-c", code)
    assert within(run, "<module>;down;*;down") > 0.5 * milliseconds(run, "1")


@pytest.mark.parametrize(("sanitizer", "losses"), [("address", 0), ("thread", 1)])
def test_a_sanitizer_has_nothing_to_report(record, build, sanitizer, losses):
    run = record("--sample", build(PROGRAMS / "unsuspecting.c", f"-fsanitize={sanitizer}"), "descriptors")
    assert (run.stdout, "SUMMARY" in run.stderr) == ("surprises: 0\n", False)
    assert (len(run.losses()), within(run, "work") > 70) == (losses, not losses)


def test_patched_functions_and_samples_go_together(record, program):
    run = record("--sample", "--functions", "^(split|heavy|light)$", program, "split")
    assert run.counts() == {"split": 1, "heavy": 16, "light": 16}
    assert within(run, "main;split;heavy") + within(run, "main;split;light") > 0.98 * milliseconds(run, "1")


def test_samples_survive_a_kill(record, program):
    assert within(record("--sample", program, "killed", status=137), "killed;heavy") == about(300)


def test_a_window_a_pause_and_a_choice_of_threads(record, program):
    run = record("--sample", "--sample-delay=200ms", "--sample-duration=300ms", program, "waits")
    first, last = run.rows("SELECT min(time_ns) - start_ns, max(time_ns) - start_ns FROM samples, processes")[
        0
    ]
    assert 200 * MS < first < last < 600 * MS
    run = record("--sample", "--paused", program, "paused")
    assert within(run, "heavy") == 0 and 100 < within(run, "light") < 220
    run = record("--sample", "--sample-threads=2", program, "threads")
    assert (run.value("SELECT count(DISTINCT tid) FROM samples"), within(run, "worker")) == (1, about(200))


def test_cpu_use_and_memory_are_counters(record, program, split):
    run = record("--usage=50", program, "phases")
    values = {it["name"]: it for it in run.report()["counters"]}
    assert values["CPU use"]["min"] <= 5 and 20 < values["CPU use"]["max"] < 150
    assert 96 << 20 < values["resident memory"]["last"] < 128 << 20 < values["virtual memory"]["last"]
    assert values["resident memory"]["count"] == pytest.approx(
        run.report()["duration_ns"] / (20 * MS), rel=0.4
    )
    assert run.value("SELECT count(*) FROM samples") == 0
    assert len(split.report()["counters"]) == 3
    assert record("--sample", "--usage=0", program, "host").report()["counters"] == []


def test_python_frames_are_merged_with_native_ones(record, build, python):
    script, plugin = (
        PROGRAMS / "sampled.py",
        build(PROGRAMS / "sampled_plugin.c", "-shared", "-fPIC", "-DNAME=hot"),
    )
    run = record("--sample", "--python=off", python, script, plugin)
    assert run.stderr == "" or "a timer samples" in run.stderr
    assert within(run, "<module>;main;Model.forward;spin") == about(150)
    assert milliseconds(run, IN_FORKED_CHILD) == about(150)
    assert within(run, "main;Model.größe;spin") == about(50)
    assert within(run, "main;sort;*;*qsort*;*compare;spin") == about(150)
    assert within(run, "main;native;*;enter;hot") == about(100)
    assert [within(run, f"main;<module>;brief{number};spin") for number in range(3)] == [about(50)] * 3
    assert within(run, "Thread.run;doze", on_cpu=0) > 200
    hottest = "SELECT file, line FROM samples WHERE stack GLOB '*;spin' GROUP BY 1, 2 ORDER BY count(*) DESC"
    assert run.rows(hottest)[0] == (str(script), line_of(script, "range(20000)"))
    assert within(run, "_PyEval_EvalFrameDefault;*spin") == 0
    assert run.losses() == []


def test_python_calls_and_samples_go_together(record, build, python_of_each_hook):
    plugin = build(PROGRAMS / "sampled_plugin.c", "-shared", "-fPIC", "-DNAME=hot")
    run = record("--sample", python_of_each_hook, PROGRAMS / "sampled.py", plugin)
    assert (run.calls("Model.forward"), within(run, "main;Model.forward;spin")) == (2, about(150))
    assert milliseconds(run, IN_FORKED_CHILD) == about(150)
    assert within(run, "*lanescope*") == 0


def test_the_report_sums_samples_by_function(split):
    report = split.report()
    heavy, light = report["sampled_functions"][:2]
    assert (heavy["name"], light["name"], heavy["library"]) == ("heavy", "light", False)
    assert heavy["cpu_ns"] / MS == pytest.approx(within(split, "heavy"))
    assert heavy["self_cpu_ns"] / MS == pytest.approx(milliseconds(split, "stack GLOB '*;heavy'"))
    assert report["samples"] == split.value("SELECT count(*) FROM samples")
    text = lanescope("report", split.path).stdout
    assert re.search(r"Your sampled functions(.*\n)+.* heavy +\S*sampled\.c:\d+", text)


def folded(trace, *options):
    lines = lanescope("export", trace, "--format=folded", "-o-", *options).stdout.splitlines()
    return {stack: int(nanos) for stack, nanos in (line.rsplit(" ", 1) for line in lines)}


def test_folded_stacks_come_from_samples_or_else_from_spans(record, program, python_of_each_hook):
    run = record("--sample", program, "waits")
    sums = "SELECT stack || iif(on_cpu, '', ';(off CPU)'), sum(weight_ns) FROM samples GROUP BY 1"
    assert folded(run.path) == {stack: nanos for stack, nanos in run.rows(sums) if nanos}
    assert folded(run.path, "--to=0") == {}
    run = record(python_of_each_hook, "-c", "def f(n): return n and f(n - 1)\nf(2)")
    stacks = folded(run.path)
    own = [stacks["<module>" + ";f" * depth] for depth in [1, 2, 3]]
    assert own == run.column("SELECT self_ns FROM spans WHERE name = 'f' ORDER BY depth")
    assert sum(stacks.values()) == run.value("SELECT sum(self_ns) FROM spans")


@pytest.mark.parametrize("format", ["perfetto", "chrome"])
def test_timelines_draw_samples_as_a_flame_chart(split, tmp_path, format):
    path = tmp_path / "trace"
    lanescope("export", split.path, "--format", format, "-o", path)
    leaves = """SELECT leaf.name, sum(leaf.dur) / 1e6 FROM slice leaf JOIN slice up ON leaf.parent_id = up.id
                WHERE up.name = 'split' AND leaf.name IN ('heavy', 'light') GROUP BY 1 ORDER BY 1"""
    errors, drawn = perfetto(path, IMPORT_ERRORS, leaves)
    assert errors == [] and [name for name, _ in drawn] == ["heavy", "light"]
    for name, length in drawn:
        assert 0.8 * within(split, name) < length < 2 * within(split, name)
    assert Run(path).value("SELECT count(*) FROM spans") == 0
    assert Run(path).rows("SELECT * FROM samples") == split.rows("SELECT * FROM samples")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--sample=0"], "1..=10000"),
        (["--sample=fast"], "invalid digit"),
        (["--sample-time=cpu"], "--sample"),
        (["--sample", "--sample-threads=4-2"], "as in 0,2-5"),
        (["--sample", "--sample-duration=0"], "above 0"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, complaint):
    assert complaint in lanescope("record", "-o", tmp_path / "run", *options, "true", status=2).stderr


def test_a_static_binary_runs_and_is_reported(record, build):
    run = record("--sample", build(TESTS / "record/programs/hello.c", "-static"), status=3)
    assert "was not traced" in run.losses()[0]


UNSUSPECTING = "waits own_profiler blocked descriptors small_stacks signal_stacks credentials"
UNSUSPECTING += " first_thread_exits namespace forks"


@pytest.fixture(scope="module")
def unsuspecting(build):
    return build(PROGRAMS / "unsuspecting.c", "-Wl,-z,now")


@pytest.mark.parametrize("case", UNSUSPECTING.split())
def test_the_program_does_not_notice(sample, unsuspecting, case):
    run = sample(unsuspecting, case)
    assert run.stdout == subprocess.check_output([unsuspecting, case], text=True)
    assert within(run, "work") > 70
    assert run.losses() == []


@pytest.mark.parametrize("ticks", ["timer", "perf signals", "perf copies"])
def test_a_thread_that_blocks_the_signal_is_sampled_only_if_the_kernel_copies_its_stack(
    record, forbid_perf, unsuspecting, ticks
):
    """The thread works for 300 ms, blocks every signal, and works for 800 ms more."""
    options = {
        "timer": ["--sample", forbid_perf, "error"],
        "perf signals": ["--sample=2000"],  # Stacks are not copied at so high a rate.
        "perf copies": ["--sample"],
    }
    run = record(*options[ticks], unsuspecting, "blocked_raw")
    lockable_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    machine_can_copy = "a timer samples" not in run.stderr and not 0 <= lockable_bytes < 1 << 20
    if ticks == "perf copies" and machine_can_copy:
        assert (within(run, "work"), run.losses()) == (about(1100), [])
    else:
        assert within(run, "work") == about(300)
        assert run.losses() == ["a thread was not sampled while it blocked signal 33 by a raw system call"]
