"""Traces as users hand them over: packed, in a parent folder, twice, or in a format that we do not read."""

import bz2
import cProfile
import gzip
import io
import json
import lzma
import shutil
import struct
import subprocess
import tarfile
import zipfile

import pytest
from support.chrome_json import loss_counts, span, write
from support.harness import LANESCOPE, TESTS, Run, environment, lanescope
from support.tiers import needs

KEPT_RUN = TESTS / "data/runs/v1"
NAMES = "SELECT name FROM spans ORDER BY 1"


def text(name="work"):
    return json.dumps({"traceEvents": [span(name, 1, 1)]}).encode()


def zstd(content):
    """A frame of uncompressed blocks, which is all that the format needs of a writer."""
    blocks = [content[at : at + 1024] for at in range(0, len(content), 1024)]
    headers = [len(block) << 3 | (index == len(blocks) - 1) for index, block in enumerate(blocks)]
    return b"\x28\xb5\x2f\xfd\x00\x00" + b"".join(
        it.to_bytes(3, "little") + b for it, b in zip(headers, blocks)
    )


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members):
    """A member whose content is a string is a link to it."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


PACKERS = {
    "zip": zipped,
    "tar": tarred,
    "tar.gz": lambda members: gzip.compress(tarred(members)),
    "tar.zst": lambda members: zstd(tarred(members)),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/lanescope/archives"


@pytest.fixture
def file(tmp_path):
    def file(content, name="given"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return Run(tmp_path / name)

    return file


def refusal(path):
    message = lanescope("report", path, status=1).stderr
    assert "\n  fix: " in message
    return message


@pytest.mark.parametrize(
    "encode", [zstd, lambda content: content.decode().encode("utf-16")], ids=["zstd", "utf-16"]
)
def test_a_file_may_be_compressed_or_in_utf_16(file, encode):
    assert file(encode(text("é"))).column(NAMES) == ["é"]


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_an_archive_may_hold_a_trace_a_job_or_a_run(file, pack):
    one = file(pack({"home/me/t.json": text(), "__MACOSX/home/me/._t.json": b"\0\5"}), "one")
    job = file(pack({"out/0.json": text("a"), "out/1.json.gz": gzip.compress(text("b"))}), "job")
    assert (one.column(NAMES), job.column(NAMES), one.losses() + job.losses()) == (["work"], ["a", "b"], [])
    members = {f"run/{path.name}": path.read_bytes() for path in KEPT_RUN.iterdir()}
    run = file(pack(members | {"notes.txt": b"mine"}), "run")
    for query in ("SELECT * FROM spans", "SELECT * FROM device_ops", "SELECT * FROM losses"):
        assert run.rows(query) == Run(KEPT_RUN).rows(query)


def test_the_cache_keeps_only_the_last_archive_and_notices_a_change(file, cache):
    for name in "abc":
        assert file(zipped({"t.json": text(name)})).column(NAMES) == [name]
    assert len(list(cache.glob("*/members"))) == 1
    assert cache.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_nothing_is_unpacked_outside_the_cache(file, pack, tmp_path, cache):
    link = {"link": str(tmp_path)} if pack is tarred else {}
    run = file(pack({"t.json": text(), "../../../../../out": b"x", **link, "link/.out": b"x"}))
    assert run.column(NAMES) == ["work"]
    assert run.value("SELECT count FROM losses WHERE reason LIKE '%not unpacked'") == 1 + len(link)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "given"]


def test_a_cut_tar_gives_what_it_holds(file):
    whole = tarred({"0.json": text("a"), "1.json": text("b")})
    for length in (1024, 1100):
        run = file(whole[:length])
        assert (run.column(NAMES), loss_counts(run)) == (["a"], [("damaged", 1)])


def test_an_archive_that_grows_too_much_is_refused_before_it_is_written(file, cache):
    member = tarfile.TarInfo("t.json")
    member.size = 1 << 32
    small = zipped({"t.json": text()})
    size_at = small.rindex(b"PK\1\2") + 24
    for content in (
        gzip.compress(member.tobuf()),
        small[:size_at] + struct.pack("<I", 1 << 31) + small[size_at + 4 :],
    ):
        assert "limit of 256 MiB" in refusal(file(content).path)
    assert list(cache.glob("*/members")) == []


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("given", bz2.compress(text()), "compressed with bzip2"),
        ("given", lzma.compress(text()), "compressed with xz"),
        ("given", zipped({"t.json": text()})[:-30], "zip archive is cut"),
        ("given", b"", "is empty"),
        ("given", b"NVIDIA Tegra Profiler Report 2025@3", "nsys export --type sqlite"),
        (
            "given",
            zipped({"r.nsys-rep": b"NVIDIA"}),
            "archive, in which r.nsys-rep is an Nsight Systems report",
        ),
        ("r.qdrep", b"\1", "nsys export --type sqlite"),
        ("r.ncu-rep", b"NVR\0", "Nsight Compute"),
        ("r.nvvp", b"SQLite format 3\0", "nvprof"),
        ("given", b"PERFILE2h\0\0", "Linux perf"),
        ("profile.cubex", tarred({"0.data": b"x", "anchor.xml": b"<cube"}), "SCOREP_ENABLE_TRACING=true"),
        ("t.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("wall_clock.json", b'{"timemory": {}}', "ROCPROFSYS_TRACE"),
        ("t.json", b"# my trace\n" + text(), "other text or keys around it"),
        ("k.csv", b"Kernel_Name,Correlation_Id\nwork,1\n", "Start_Timestamp"),
        ("given", b"main 3\nmain;work 12\n", "folded stacks"),
        ("t.json", b'// mine\n{"traceEvents": [], "kernel_name": 1, "start_timestamp": 2}', "other text"),
        ("node-1.lane", b"\1", "one file of a run"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(file, name, content, words):
    assert words in refusal(file(content, name).path)


def test_a_profile_is_named_by_its_content_and_within_its_folder(tmp_path):
    (tmp_path / "out/deeper").mkdir(parents=True)
    cProfile.run("pass", tmp_path / "out/deeper/stats")
    assert "deeper/stats is a profile of Python's cProfile" in refusal(tmp_path / "out")


def test_a_pipe_is_refused():
    done = lanescope("report", "/dev/stdin", input=text().decode(), status=1)
    assert "is a pipe" in done.stderr


def test_the_files_that_macos_adds_to_a_run_or_an_export_are_no_damage(tmp_path):
    run = shutil.copytree(KEPT_RUN, tmp_path / "run")
    ranked = write(tmp_path / "t.json", [span("a", 1, 1)], distributedInfo={"rank": 0})
    lanescope("export", ranked.path, "--format", "parquet", "-o", tmp_path / "tables")
    for path in list(tmp_path.glob("*/**/*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    assert Run(run).losses() == Run(KEPT_RUN).losses()
    assert (Run(tmp_path / "tables").column(NAMES), Run(tmp_path / "tables").losses()) == (["a"], [])


def test_the_parent_of_a_run_names_the_run(tmp_path):
    shutil.copytree(KEPT_RUN, tmp_path / "parent/first")
    assert f"holds a run\n  fix: give {tmp_path}/parent/first\n" in refusal(tmp_path / "parent")


def test_a_run_that_cannot_be_searched_says_so(tmp_path):
    needs("user namespaces")
    shutil.copytree(KEPT_RUN, tmp_path / "run").chmod(0o600)
    # In a user namespace that maps no user, even root has only the permissions of the folder's owner.
    command = ["unshare", "--user", LANESCOPE, "report", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment())
    (tmp_path / "run").chmod(0o700)
    assert done.returncode == 1 and f"fix: chmod +x {tmp_path}/run" in done.stderr


def test_of_dated_subfolders_the_newest_is_read(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text('{"rate": 3}')
    write(tmp_path / "out/2026-01-02_09.00/t.json", [span("old", 1, 1)])
    assert (Run(tmp_path / "out").column(NAMES), Run(tmp_path / "out").losses()) == (["old"], [])
    write(tmp_path / "out/2026-01-02_10.30/t.json", [span("new", 1, 1)])
    assert Run(tmp_path / "out").column(NAMES) == ["new"]
    assert "older recordings were left out" in Run(tmp_path / "out").losses()[0]


def test_the_hosts_of_a_rocprofv3_job_are_read_together_and_other_subfolders_are_not(file, tmp_path):
    rows = b"Agent_Id,Kernel_Name,Start_Timestamp,End_Timestamp\n1,work,10,20\n"
    for host in ("node1", "node2"):
        file(rows, f"job/{host}/12_kernel_trace.csv")
        file(rows, f"tries/{host}/out_kernel_trace.csv")
    assert Run(tmp_path / "job").column("SELECT process FROM device_ops ORDER BY 1") == [0, 1]
    assert f"give one of {tmp_path}/tries/node1, {tmp_path}/tries/node2" in refusal(tmp_path / "tries")


@pytest.mark.parametrize(("twin", "code"), [("a", "duplicate"), ("b", "not_read")])
def test_a_compressed_twin_is_a_duplicate_only_if_it_has_the_same_content(tmp_path, twin, code):
    (tmp_path / "t.json").write_bytes(text("a"))
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(text(twin)))
    run = Run(tmp_path)
    assert (run.column(NAMES), loss_counts(run)) == (["a"], [(code, 1)])


def test_a_copy_of_a_file_counts_once(file, tmp_path):
    for name, content in {"t.json": text("a"), "t (1).json": text("a"), "u.json": text("b")}.items():
        file(content, f"out/{name}")
    run = Run(tmp_path / "out")
    assert (run.column(NAMES), loss_counts(run)) == (["a", "b"], [("duplicate", 1)])
