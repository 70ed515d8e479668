//! Recognises the formats that users may take for a trace and that we do not read, and says what to
//! give instead.

use std::path::Path;

use memchr::memmem;

use self::Sign::{Column, Contains, Ends, Named, Passes, Starts};
use crate::{Error, Refusal, archive};

pub struct Foreign {
    /// Words that complete the sentence "the file is".
    pub what: &'static str,
    pub fix: &'static str,
    /// Whether a profiler wrote it, so that it is probably what the user meant by its folder.
    pub is_profile: bool,
    /// The signs of the format. Any one of them identifies it.
    signs: &'static [Sign],
}

enum Sign {
    /// The content starts with these bytes.
    Starts(&'static [u8]),
    /// The first few kilobytes hold this text.
    Contains(&'static str),
    /// It is a CSV file or a SQLite database with this column.
    Column(&'static str),
    /// The first few kilobytes pass this test.
    Passes(fn(&[u8]) -> bool),
    /// The file's name ends so.
    Ends(&'static str),
    Named(&'static str),
}

const fn profile(what: &'static str, fix: &'static str, signs: &'static [Sign]) -> Foreign {
    Foreign {
        what,
        fix,
        is_profile: true,
        signs,
    }
}

const fn other(what: &'static str, fix: &'static str, signs: &'static [Sign]) -> Foreign {
    Foreign {
        what,
        fix,
        is_profile: false,
        signs,
    }
}

const EXPORT_NSIGHT: &str =
    "convert it with `nsys export --type sqlite FILE`, and give the .sqlite file";
const RECORD: &str = "record the program with `lanescope record`";
const RECORD_SAMPLES: &str = "record the program with `lanescope record --sample`";
const GIVE_SOURCE: &str = "give the run or the trace that it was made from";
const UNPACK: &str = "unpack it, or compress it with gzip or zstd instead";

pub const PIPE: Foreign = other(
    "a pipe or a device, and a trace is read more than once",
    "save the trace to a file first",
    &[],
);
const EMPTY: Foreign = other(
    "empty",
    "check that the profiler finished, and that the disk had room",
    &[],
);
const NESTED_ARCHIVE: Foreign = other(
    "an archive within a folder",
    "give the archive's own path",
    &[],
);

/// The formats that we know. The first that matches decides.
#[rustfmt::skip]
const FORMATS: &[Foreign] = &[
    other("a Git LFS pointer, not the file that it stands for", "fetch the file with `git lfs pull`",
        &[Starts(b"version https://git-lfs")]),
    other("compressed with bzip2", UNPACK, &[Starts(b"BZh")]),
    other("compressed with xz", UNPACK, &[Starts(b"\xfd7zXZ\0")]),
    other("compressed with lz4", UNPACK, &[Starts(b"\x04\x22\x4d\x18")]),
    other("compressed twice", "unpack it once", &[Starts(b"\x1f\x8b"), Starts(b"\x28\xb5\x2f\xfd")]),
    other("a 7z archive", "unpack it, or pack it with zip or tar instead", &[Starts(b"7z\xbc\xaf\x27\x1c")]),
    other("a RAR archive", "unpack it, or pack it with zip or tar instead", &[Starts(b"Rar!\x1a\x07")]),
    other("a spreadsheet", "give the CSV file as the profiler wrote it, since spreadsheets round its times",
        &[Ends(".xlsx"), Ends(".xls"), Ends(".ods")]),
    other("one file of a run", "give the folder that holds it", &[Ends(".lane"), Named("run.json")]),
    other("one file of an OTF2 archive", "give the .otf2 file, or the folder that holds it",
        &[Ends(".evt"), Ends(".def")]),
    profile("a Cube profile, which has totals and no timeline",
        "open it with Cube, or run again with SCOREP_ENABLE_TRACING=true and give the folder with traces.otf2",
        &[Ends(".cubex"), Ends(".cube"), Starts(b"anchor.xml\0"), Contains("<cube version")]),
    profile("an Nsight Systems report, whose format only NVIDIA's tools read", EXPORT_NSIGHT,
        &[Starts(b"NVIDIA Tegra Profiler Report"), Ends(".nsys-rep"), Ends(".qdrep")]),
    profile("a raw Nsight Systems capture",
        "make a report of it with Nsight's QdstrmImporter, then convert that with `nsys export --type sqlite`",
        &[Ends(".qdstrm")]),
    profile("an Nsight Compute report, which has metrics of single kernels and no timeline",
        "print it with `ncu --import FILE`; for a timeline, record the program with `lanescope record`",
        &[Starts(b"NVR\0"), Ends(".ncu-rep"), Ends(".nsight-cuprof-report")]),
    profile("a database of nvprof or NVIDIA's Visual Profiler",
        "record with `lanescope record`, or with `nsys profile` and then `nsys export --type sqlite`",
        &[Ends(".nvvp"), Ends(".nvprof"), Contains("CREATE TABLE StringTable")]),
    profile("a table of `nsys stats`", "give the .sqlite file that nsys wrote beside it",
        &[Column("Total Time (ns)"), Column("Duration (ns)")]),
    profile("a recording of Linux perf",
        "read it with `perf report`, or record the program with `lanescope record --sample`",
        &[Starts(b"PERFILE2"), Named("perf.data")]),
    profile("a profile of Python's cProfile (pstats), which has totals and no timeline",
        "read it with `python -m pstats FILE`, or record the program with `lanescope record`",
        &[Ends(".pstats"), Ends(".cprof"), Starts(b"\xfb\xa9\x03"), Starts(b"\xfb\x29\x03"), Starts(b"{\xa9\x03"),
            Starts(b"{\x29\x03")]),
    profile("a profile of pprof or cProfile (pstats), which has totals and no timeline", RECORD_SAMPLES,
        &[Ends(".pprof"), Ends(".prof")]),
    profile("a profile of Callgrind or gprof, which has totals and no timeline", RECORD_SAMPLES,
        &[Starts(b"# callgrind format"), Starts(b"gmon")]),
    profile("a causal profile, which has predictions and no timeline",
        "read it with Coz's viewer; for a timeline, record the program with `lanescope record`",
        &[Ends(".coz"), Contains(r#""causal":"#)]),
    profile("a profile of rocprof-sys (timemory), which has totals and no timeline",
        "run again with ROCPROFSYS_TRACE=1, and give the folder with perfetto-trace.proto",
        &[Contains(r#""timemory":"#), Named("wall_clock.txt")]),
    profile("a table of rocprof's statistics or counters, which has no timeline",
        "give the results.json, database or *_trace.csv of a recording with --kernel-trace or --hip-trace",
        &[Ends("_stats.csv"), Ends(".stats.csv"), Column("Counter_Name")]),
    other("a trace in JSON with other text or keys around it",
        "keep only the JSON as the profiler wrote it; Chrome's events belong in a list under traceEvents",
        &[Contains(r#""traceEvents""#), Contains(r#""ph":"#), Contains(r#""rocprofiler-sdk-tool":"#)]),
    other("a table of rocprofv3 that has no kernels, copies or calls with their times",
        "give a *_trace.csv that has Start_Timestamp, End_Timestamp, and Kernel_Name, Direction or Function",
        &[Column("Correlation_Id")]),
    profile("a database or table of rocprof v1", "give the results.json that rocprof wrote beside it",
        &[Column("BeginNs")]),
    profile("a database of AMD's rocmProfileData", "convert it with that project's rpd2tracing.py, and give the JSON",
        &[Ends(".rpd"), Contains(r#"CREATE TABLE "rocpd_op""#)]),
    profile("a text log of ze_tracer or unitrace",
        "run again with --chrome-call-logging and --chrome-device-timeline (--chrome-kernel-logging for unitrace), \
         and give the JSON",
        &[Contains("Timing Results: ==="), Contains("Timing Summary ==="), Contains("Device Timeline: "),
            Contains(">>>> [")]),
    profile("a profile in speedscope's format", "open it with speedscope, or have its writer give Chrome's trace JSON",
        &[Contains("speedscope.app/file-format-schema"), Ends(".speedscope.json")]),
    profile("a CPU profile of V8", "open it with Chrome's developer tools", &[Ends(".cpuprofile")]),
    profile("a profile for the Firefox Profiler", "open it there, or record the program with `lanescope record --sample`",
        &[Contains(r#""preprocessedProfileVersion""#)]),
    profile("a Tracy capture", RECORD, &[Ends(".tracy"), Starts(b"tr\xfdP")]),
    profile("a Memray capture", "read it with `memray flamegraph FILE`", &[Starts(b"memray")]),
    profile("a PyTorch execution trace, which has operators and no times",
        "give the file that the profiler's export_chrome_trace wrote", &[Contains("-chakra"), Contains("[pytorch|profiler|execution_")]),
    other("a TensorBoard event file", "give the log folder, if a profile was recorded into it",
        &[Contains("brain.Event:")]),
    other("a pickle, such as PyTorch's memory snapshot",
        "for a timeline, give the file that the profiler's export_chrome_trace wrote",
        &[Ends(".pickle"), Ends(".pkl")]),
    profile("a list of folded stacks, which has totals and no timeline", GIVE_SOURCE,
        &[Ends(".folded"), Ends(".collapsed"), Passes(is_folded)]),
    other("one table in Parquet", "give the folder that `lanescope export` wrote, or the run", &[Starts(b"PAR1")]),
    other("an HDF5 or Arrow file", "if Nsight Systems exported it, export with `--type sqlite` instead",
        &[Starts(b"\x89HDF"), Starts(b"ARROW1")]),
    other("an HTML page", "open it in a browser; give the trace itself, not a report or a download page",
        &[Contains("<!doctype html"), Contains("<!DOCTYPE html"), Starts(b"<html")]),
    other("a program or a core dump", RECORD, &[Starts(b"\x7fELF")]),
];

/// Tells which of these formats a file has. `start` is the first few kilobytes of its content,
/// after any decompression.
pub fn identify(file_name: &str, start: &[u8]) -> Option<&'static Foreign> {
    let file_name = file_name.to_lowercase();
    let is_shown = |sign: &Sign| match sign {
        Starts(bytes) => start.starts_with(bytes),
        Contains(text) => memmem::find(start, text.as_bytes()).is_some(),
        Column(name) => memmem::find(header(start), name.as_bytes()).is_some(),
        Passes(test) => test(start),
        Ends(ending) => file_name.ends_with(ending),
        Named(name) => file_name == *name,
    };
    match start {
        [] => Some(&EMPTY),
        _ if is_plain_archive(&file_name, start) => Some(&NESTED_ARCHIVE),
        _ => FORMATS
            .iter()
            .find(|format| format.signs.iter().any(is_shown)),
    }
}

/// Returns the part of a table's file that names its columns.
fn header(start: &[u8]) -> &[u8] {
    if start.starts_with(super::SQLITE_MAGIC) {
        return start;
    }
    let first_line = start
        .split(|byte| matches!(byte, b'\n' | b'\r'))
        .next()
        .unwrap_or_default();
    if first_line.contains(&b',') && !first_line.contains(&b'{') {
        first_line
    } else {
        &[]
    }
}

/// Whether the lines are like `main;work 12`.
fn is_folded(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(start);
    let whole_lines = text.rsplit_once('\n').map_or("", |(lines, _)| lines);
    let has_count = |line: &str| {
        line.rsplit_once(' ')
            .is_some_and(|(_, count)| count.parse::<u64>().is_ok())
    };
    whole_lines.contains(';') && whole_lines.lines().all(has_count)
}

/// Whether the file is a zip or tar archive of a user's, and not a format that is built on one.
pub fn is_plain_archive(file_name: &str, start: &[u8]) -> bool {
    let is_cube = file_name.ends_with(".cubex") || start.starts_with(b"anchor.xml\0");
    let is_spreadsheet = file_name.ends_with(".xlsx") || file_name.ends_with(".ods");
    archive::Kind::of(start).is_some() && !is_cube && !is_spreadsheet
}

impl Foreign {
    pub fn refuse(&self, path: &Path) -> Error {
        Error::Unknown(Refusal {
            path: path.into(),
            what: format!("is {}", self.what),
            fix: self.fix.into(),
        })
    }
}
