"""A copy of a run that has a file twice gives the same rows, and one that lacks a file says so."""

import shutil

import pytest
from support.harness import PYTHON, Job, Run, wait_until

SCRIPT = f"{PYTHON} -c pass; sh -c 'kill -9 $$'; {PYTHON} -c pass; true"


@pytest.fixture(scope="module", params=[[], ["--keep=1h"]], ids=["plain", "window"])
def original(record, request):
    return record(*request.param, "sh", "-c", SCRIPT)


def contents(run):
    return run.rows("SELECT * FROM processes"), run.rows("SELECT * FROM spans")


def loss_codes(run):
    return run.column("SELECT code FROM losses")


def test_files_that_are_there_twice_are_read_once(original, tmp_path):
    copy = Run(shutil.copytree(original.path, tmp_path / "copy"))
    for path in list(copy.path.rglob("*.*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    for folder in list(copy.path.glob("window/*")):
        shutil.copytree(folder, f"{folder} (1)")
    assert (contents(copy), loss_codes(copy)) == (contents(original), ["duplicate"])


def test_files_that_a_copy_has_renamed_are_not_missed(original, tmp_path):
    copy = Run(shutil.copytree(original.path, tmp_path / "copy"))
    for path in [*copy.path.glob("*.lane"), *copy.path.glob("*.note")]:
        path.rename(path.with_stem(f"{path.stem} copy"))
    assert (contents(copy), loss_codes(copy)) == (contents(original), [])


def test_of_two_copies_of_a_lane_the_later_one_is_read(record, tmp_path):
    with Job(tmp_path / "run", PYTHON, "-c", "def work(): pass\nprint(flush=True); input(); work()") as job:
        job.read_line()
        (lane,) = job.run.path.glob("*.lane")
        early = lane.read_bytes()
        job.process.communicate("\n")
    lane.rename(lane.with_stem(f"{lane.stem} (1)"))
    lane.write_bytes(early)
    assert (job.run.calls("work"), loss_codes(job.run)) == (1, ["duplicate"])


def test_each_file_that_is_missing_is_a_loss(original, tmp_path):
    expected = {".lane": "process_missing", ".note": "damaged", ".part": "damaged"}
    files = [path for path in original.path.rglob("*") if path.suffix in expected and path.stat().st_size]
    assert len(files) >= 6
    for path in files:
        copy = shutil.copytree(original.path, tmp_path / path.name, ignore=shutil.ignore_patterns(path.name))
        assert loss_codes(Run(copy)) == [expected[path.suffix]], path


def test_a_lane_is_missed_after_the_window_has_dropped_others_and_the_launcher_was_killed(tmp_path):
    script = "for _ in $(seq 400); do /bin/true; done; /bin/echo; read _"
    with Job(tmp_path / "run", "--max-size=1MB", "sh", "-c", script) as job:
        job.read_line()
        wait_until(lambda: len(list(job.run.path.glob("*.lane"))) <= 1e6 / 4096)
        wait_until(lambda: any(len(it.read_text().split()) > 200 for it in job.run.path.glob("*.roster")))
        job.kill_group()
    assert loss_codes(job.run) == ["window"]
    max(job.run.path.glob("*.lane")).unlink()
    assert sorted(loss_codes(job.run)) == ["process_missing", "window"]
    (job.run.path / "run.trimmed").unlink()
    assert sorted(loss_codes(job.run)) == ["damaged", "process_missing"]
