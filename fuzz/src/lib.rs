//! Runs one fuzz case through the readers.
//!
//! A case is a folder of files in one string of bytes, so one target serves runs and every
//! importer. Reading it may fail, but must not panic, hang or take much memory.

#![forbid(unsafe_code)]

mod lane;

use std::ops::RangeInclusive;
use std::path::{Component, Path};
use std::{fs, io};

use lanescope_analysis::{diff, last};
use lanescope_compat::{rocprof_sys, rocprofv3};
use lanescope_export::{LeftOut, chrome, cube, folded, otf2, perfetto};
use lanescope_ingest::archive::Archive;
use lanescope_model::table::TABLES;
use lanescope_model::{Progress, SpanKind};
use lanescope_store::Trace;
use lanescope_viewer::Index;

/// The bytes before each file's name, which ends with the line.
const FILE_MARK: &[u8] = b"\n\xfeFILE ";
type Export = fn(&Trace, &RangeInclusive<i64>, &Path) -> anyhow::Result<LeftOut>;
/// The exports that are fuzzed, each with a name for its output.
const FORMATS: [(Export, &str); 10] = [
    (chrome::export, "t.json"),
    (perfetto::export, "t.pftrace"),
    (otf2::export, "otf2"),
    (rocprofv3::export_csv, "csv"),
    (rocprofv3::export_json, "t_results.json"),
    (rocprofv3::export_rocpd, "t.db"),
    (rocprofv3::export_pftrace, "t_results.pftrace"),
    (cube::export, "t.cubex"),
    (folded::export, "t.folded"),
    (rocprof_sys::export_timemory, "t.timemory"),
];
/// The number of [`FORMATS`], from the first, that can be read back.
const IMPORTED_FORMATS: usize = 7;
const MAX_SEED_EVENTS: usize = 40;

/// Splits at a mark. Marks survive a mutation that adds or removes bytes, as lengths would not.
fn split<'a>(bytes: &'a [u8], mark: &'static [u8]) -> impl Iterator<Item = &'a [u8]> {
    let mut start = 0;
    memchr::memmem::find_iter(bytes, mark)
        .chain([bytes.len()])
        .map(move |end| &bytes[std::mem::replace(&mut start, end + mark.len())..end])
}

fn is_lane(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == lanescope_format::run::lane::EXTENSION)
}

/// Makes a case of a file or a folder.
pub fn pack(path: &Path) -> io::Result<Vec<u8>> {
    let root = if path.is_dir() {
        path
    } else {
        path.parent().unwrap_or(path)
    };
    let mut pending = vec![path.to_owned()];
    let mut case = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir()?.flatten().map(|entry| entry.path()));
            pending.sort();
        } else {
            let name = path.strip_prefix(root).unwrap_or(&path);
            let bytes = fs::read(&path)?;
            let bytes = if is_lane(name) {
                lane::unseal(&bytes)
            } else {
                bytes
            };
            case.extend(
                [
                    FILE_MARK,
                    name.as_os_str().as_encoded_bytes(),
                    b"\n",
                    &bytes,
                ]
                .concat(),
            );
        }
    }
    Ok(case)
}

fn unpack(case: &[u8], folder: &Path) {
    for file in split(case, FILE_MARK).skip(1) {
        let (name, bytes) = file.split_at(memchr::memchr(b'\n', file).map_or(0, |end| end + 1));
        let name = Path::new(str::from_utf8(name).unwrap_or_default().trim_end());
        if name
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
        {
            let path = folder.join(name);
            let _ = path.parent().map(fs::create_dir_all);
            let _ = fs::write(
                path,
                if is_lane(name) {
                    lane::seal(bytes)
                } else {
                    bytes.into()
                },
            );
        }
    }
}

/// Reads a case. Returns how many spans and ops it has, if it opens.
pub fn read(case: &[u8]) -> Option<u64> {
    let folder = tempfile::tempdir().ok()?;
    let output = tempfile::tempdir().ok()?;
    unpack(case, folder.path());
    let cache = tempfile::tempdir().ok()?;
    let archive = folder
        .path()
        .read_dir()
        .ok()?
        .flatten()
        .find_map(|entry| Archive::at(&entry.path()));
    let unpacked = archive
        .map(|archive| archive.unpack(cache.path(), &Progress::default()))
        .transpose()
        .ok()?;
    let path = unpacked
        .as_ref()
        .map_or(folder.path(), |unpacked| &unpacked.content);
    let trace = lanescope_store::open(path, &Progress::default())
        .ok()?
        .with_temporary_cache();
    let mut batches = trace.batches();
    let mut events = 0;
    while let Some(batch) = batches.advance().ok()? {
        events += (batch.spans.len() + batch.device_ops.len()) as u64;
        for (table, column) in TABLES
            .iter()
            .flat_map(|table| table.columns.iter().map(move |column| (table, column)))
        {
            (0..(table.rows)(batch)).for_each(|row| _ = (column.cell)(batch, row));
        }
    }
    // One reader to a case, which keeps it quick.
    match FORMATS.get(case.len() % (FORMATS.len() + 6)) {
        Some((export, name)) => {
            _ = export(&trace, &(i64::MIN..=i64::MAX), &output.path().join(name))
        }
        None if case.len().is_multiple_of(3) => {
            let _ = last::last_state(&trace);
            let _ = diff::Digest::of(&trace);
        }
        None => _ = Index::open(trace),
    }
    Some(events)
}

/// Returns the first cases, each with its kind. They are the kept runs, a little of each in every
/// format that can be imported, and the files in `seeds/` for the formats that we do not write.
pub fn seeds() -> Vec<(String, Vec<u8>)> {
    let runs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/runs");
    let mut runs: Vec<_> = runs
        .read_dir()
        .expect("the kept runs")
        .flatten()
        .map(|entry| entry.path())
        .collect();
    runs.sort();
    let mut seeds = Vec::new();
    for run in runs {
        seeds.push(("run".into(), pack(&run).expect("a kept run")));
        let trace = Trace::open_run(&run).expect("a kept run");
        let mut batches = trace.batches();
        let mut starts = Vec::new();
        while let Some(batch) = batches.advance().expect("a kept run") {
            starts.extend(batch.device_ops.iter().map(|op| op.start_ns));
            starts.extend(
                batch
                    .spans
                    .iter()
                    .filter(|span| span.kind != SpanKind::Python)
                    .map(|span| span.start_ns),
            );
        }
        starts.sort_unstable();
        let middle = &starts[starts.len() / 2..];
        let window = middle.first().map_or(i64::MIN, |start_ns| *start_ns)
            ..=middle
                .get(MAX_SEED_EVENTS)
                .map_or(i64::MAX, |start_ns| *start_ns);
        for (export, name) in &FORMATS[..IMPORTED_FORMATS] {
            let folder = tempfile::tempdir().expect("a temporary folder");
            export(&trace, &window, &folder.path().join(name)).expect("an export");
            seeds.push((
                name.to_string(),
                pack(&folder.path().join(name)).expect("an export"),
            ));
        }
    }
    let others = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("seeds")
        .read_dir()
        .expect("the seed files");
    let mut others: Vec<_> = others.flatten().map(|entry| entry.path()).collect();
    others.sort();
    seeds.extend(
        others
            .iter()
            .map(|path| ("other".into(), pack(path).expect("a seed file"))),
    );
    seeds
}
