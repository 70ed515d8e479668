"""Files as any editor saves them, and options from later releases of the original tools."""

import subprocess

import pytest
from support.harness import PYTHON, TESTS, Run, lanescope

SAVED_AS = {
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf_bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
FILTER = "# für mich\nSCOREP_REGION_NAMES_BEGIN\nEXCLUDE *\nINCLUDE\xa0*größe\nSCOREP_REGION_NAMES_END\n"
PROGRAM = "def größe(): pass\ndef other(): pass\ngröße(); other()"


@pytest.fixture(params=SAVED_AS)
def save(request, tmp_path):
    def save(text):
        (tmp_path / "file").write_bytes(SAVED_AS[request.param](text))
        return tmp_path / "file"

    return save


def test_a_filter(record, save):
    run = record("--filter", save(FILTER), PYTHON, "-S", "-c", PROGRAM)
    assert run.column("SELECT name FROM spans WHERE kind = 'python'") == ["größe"]


def test_settings_of_rocprof_sys(rocprof_sys, save):
    for text in [
        "# mine\nROCPROFSYS_SAMPLING_FREQ = 12.5\n",
        '{"rocprofiler-systems": {"settings": {\n"command_line": [], "ROCPROFSYS_SAMPLING_FREQ": 12.5}}}',
    ]:
        assert (
            "ROCPROFSYS_SAMPLING_FREQ,12.5,"
            in rocprof_sys("avail", "--csv", CONFIG_FILE=str(save(text))).stdout
        )


def test_jobs_of_rocprofv3_in_several_documents(rocprofv3, save):
    job = "# mine\njobs:\n  - marker_trace: true\n    output_file: {}\n"
    rocprofv3("-i", save(f"{job.format('é')}---\n{job.format('b')}"), "--", "true")
    assert rocprofv3.files("pass*/*") == ["pass_1/é_results.db", "pass_2/b_results.db"]


def test_each_line_of_counters_is_a_pass_or_is_named(rocprofv3, save):
    done = rocprofv3("-o", "out", "-i", save("# mine\npmc: A\n  PMC : B, C\nrange: 1:4\n"), "--", "true")
    assert rocprofv3.files("pmc*/*") == ["pmc_1/out_results.db", "pmc_2/out_results.db"]
    assert "file:4 does not start with pmc:" in done.stderr


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (FILTER.replace("\xa0", " ").encode("latin-1"), "filter:4: *gr\ufffd\ufffde is not UTF-8"),
        (FILTER.encode("utf-16-le"), "zero bytes"),
        (FILTER.replace("*g", "*\u200bg").encode(), r"has the invisible character \u{200b}"),
    ],
)
def test_text_that_would_be_misread_is_refused(tmp_path, content, complaint):
    (tmp_path / "filter").write_bytes(content)
    done = lanescope("record", "-o", tmp_path / "run", "--filter", tmp_path / "filter", "true", status=1)
    assert complaint in done.stderr


def test_a_comment_in_sql_ends_at_a_carriage_return():
    sql = "SELECT hex('--\r') -- first\rFROM processes -- second\rLIMIT 2"
    assert Run(TESTS / "data/runs/v1-mpi").column(sql) == ["2D2D0D"] * 2


def test_options_that_ask_for_what_is_always_so_are_accepted(rocprofv3):
    rocprofv3(
        "--kernel-trace", "--process-sync", "true", "--suppress-marker-preload", "-o", "out", "--", "true"
    )
    assert rocprofv3.files() == ["out_results.db"]


@pytest.mark.parametrize("tool", ["rocprofv3", "rocprof-sys-run", "rocprof-sys-instrument", "ze_tracer"])
def test_an_option_of_a_later_release_is_refused_by_name(compat, tool):
    done = subprocess.run(
        [compat / "bin" / tool, "--of-next-year", "--", "true"], capture_output=True, text=True
    )
    assert done.returncode == 2 and f"--of-next-year is not supported by lanescope's {tool}" in done.stderr
