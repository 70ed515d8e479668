"""The user's line behind a long call, and the lines that running threads are on."""

import pytest
from support.harness import PYTHON, TESTS, VERSIONS, Run, interpreter, lanescope, line_of

LINES = TESTS / "python/programs/lines.py"
LONG = "end_ns - start_ns >= 10000"


def line(comment):
    return line_of(LINES, f"  # {comment}")


def callers(run, name, condition="1"):
    query = f"SELECT call_line FROM spans WHERE name = '{name}' AND {condition} ORDER BY start_ns"
    return [number for (number,) in run.rows(query)]


def check_calls(run):
    direct = [line("first call"), line("second call")] * 3 + [line("within the library")] * 4
    assert callers(run, "slow", "call_file IS NOT NULL")[:10] == direct
    copies = [line("first copy"), line("second copy")]
    assert callers(run, "deepcopy") == [copies[0]] * 5 + [copies[1]] * 5
    assert callers(run, "Copied.__deepcopy__") == [copies[0]] * 2 + [copies[1]] * 2
    assert callers(run, "produce")[:2] == [line("first item"), line("second item")]
    assert callers(run, "fail") == [line("failing")]
    assert callers(run, "descend") == [line("deep")] + [line("recursion")] * 700
    assert set(callers(run, "quick", LONG)) <= {line("often"), line("first call") + 1}
    assert set(callers(run, "quick", f"NOT {LONG}")) == {None}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_long_call_has_the_users_line(record, version):
    run = record(interpreter(version), LINES, "calls")
    check_calls(run)
    assert run.rows("SELECT call_file, call_line, args FROM spans WHERE name = 'calls'") == [
        (str(LINES), line("main"), None)
    ]
    within = f"JOIN spans main ON main.name = '<module>' AND main.file = '{LINES}'"
    inside = "call.start_ns > main.start_ns AND call.end_ns < main.end_ns AND call.kind = 'python'"
    lacking = "call.end_ns - call.start_ns >= 10000 AND call.call_line IS NULL"
    assert run.value(f"SELECT count(*) FROM spans call {within} WHERE {inside} AND {lacking}") == 0
    assert run.losses() == []


@pytest.mark.parametrize("version", VERSIONS)
def test_a_thread_has_lines_only_within_the_users_frames(record, version):
    run = record(interpreter(version), LINES, "threads")
    check_calls(run)
    assert callers(run, "slow")[0] is None and callers(run, "calls") == [None]


@pytest.mark.parametrize("version", VERSIONS)
def test_new_code_at_an_old_address_has_its_own_lines(record, version):
    assert callers(record(interpreter(version), LINES, "generated"), "slow") == list(range(1, 21))


def test_lines_hold_where_a_filter_leaves_callers_out(record):
    run = record("--exclude", "*:calls", "--exclude", "*:_deepcopy_list", PYTHON, LINES, "calls")
    assert callers(run, "calls") == callers(run, "_deepcopy_list") == []
    check_calls(run)


def test_a_forked_child_has_its_own_lines(record):
    run = record(PYTHON, LINES, "forks")
    assert callers(run, "Copied.__deepcopy__", "process = 1") == [line("around the fork")]


def test_the_command_is_the_users_code(record):
    run = record(PYTHON, "-c", "import time\ndef slow(): time.sleep(0.001)\nslow()")
    assert run.rows("SELECT call_file, call_line FROM spans WHERE name = 'slow'") == [("<string>", 3)]


@pytest.mark.parametrize("form", ["perfetto", "chrome", "parquet", "csv", "otf2"])
def test_callers_come_back_from_an_export(record, tmp_path, form):
    lanescope("export", record(PYTHON, LINES, "calls").path, "--format", form, "-o", tmp_path / "out")
    check_calls(Run(tmp_path / "out"))


def sampled_lines(run):
    query = f"SELECT line, function, count(*) FROM line_samples WHERE file = '{LINES}' GROUP BY 1, 2"
    return {(number, function): count for number, function, count in run.rows(query)}


@pytest.mark.parametrize("version", VERSIONS)
def test_running_threads_are_sampled_and_waiting_ones_are_not(record, version):
    run = record(interpreter(version), LINES, "loops")
    counts = sampled_lines(run)
    hottest = sorted(counts, key=counts.get)[-2:]
    assert set(hottest) == {(line("spinning"), "spin"), (line("in a library"), "parse")}
    assert counts.get((line("asleep"), "loops"), 0) < min(counts[place] for place in hottest) / 2
    assert run.value(f"SELECT count(*) FROM line_samples WHERE file != '{LINES}'") == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_a_loop_at_the_top_level_has_its_line(record, version):
    counts = sampled_lines(record(interpreter(version), LINES, "module"))
    assert max(counts, key=counts.get) == (line("at the top level"), "<module>")


@pytest.mark.parametrize("version", VERSIONS)
def test_data_in_the_memory_of_freed_code_is_not_taken_for_its_name(record, version):
    code = """import time
template, end = compile("sum(range(150))", "", "eval"), time.process_time() + 1
while time.process_time() < end:
    eval(template.replace(co_filename="gen%d.py" % 123))
    ["secret%02d" % number for number in range(12)]"""
    files = record(interpreter(version), "-c", code).column("SELECT DISTINCT file FROM line_samples")
    assert set(files) - {"gen123.py"} == {"<string>"}


def test_an_idle_program_is_left_alone_until_it_runs_again(record):
    run = record(PYTHON, LINES, "wakeups")
    assert int(run.stdout) < 50
    assert sampled_lines(run)[line("spinning"), "spin"] > 5


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stack_sample_has_the_users_line(record, version):
    run = record("--sample", "--", interpreter(version), LINES, "loops")
    query = "SELECT user_file, user_line FROM samples WHERE {} GROUP BY 1, 2 ORDER BY sum(weight_ns) DESC"
    for condition, comment in [
        ("on_cpu AND stack GLOB '*;spin;*'", "spinning"),
        ("on_cpu AND stack GLOB '*;parse;dumps*'", "in a library"),
        ("NOT on_cpu AND stack GLOB '*;loops;*' AND stack NOT GLOB '*Thread.*'", "asleep"),
    ]:
        condition += " AND stack NOT GLOB '*;spin*'" if comment == "asleep" else ""
        assert run.rows(query.format(condition))[0] == (str(LINES), line(comment))
