//! Any trace comes back from both timelines and from OTF2. Ids and times are drawn from few values,
//! so that they collide.

use std::cmp::Reverse;

use lanescope_export::{chrome, otf2, perfetto};
use lanescope_ingest::Header;
use lanescope_model::table::Table;
use lanescope_model::{
    Batch, ClockOffsets, Counter, Detail, DeviceOp, KernelShape, OpKind, Process, ProcessId, Site,
    SiteRef, Span, SpanKind, Thread,
};
use lanescope_store::Trace;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

const EPOCH_NS: i64 = 1_751_410_836_000_000_001;
const IDS: &[u32] = &[0, 7, 8, (1 << 22) + 5];
const NAMES: &[&str] = &["", "step", "ranges", "a \"b\"\n\\ é\0", "device 0: power"];
/// What is kept, by table.
const COLUMNS: [(&str, &str); 5] = [
    ("processes", "host pid rank command"),
    ("threads", "tid name"),
    (
        "spans",
        "tid kind name start_ns end_ns file line correlation unfinished domain detached",
    ),
    (
        "device_ops",
        "device stream kind name start_ns end_ns bytes correlation file line direction grid_x grid_y grid_z \
         block_x block_y block_z registers shared_bytes",
    ),
    ("counters", "device name time_ns value unit"),
];

#[derive(Clone, Debug)]
struct Common {
    name: &'static str,
    line: u32,
    start_ns: i64,
    end_ns: i64,
    correlation: Option<u64>,
}

#[derive(Clone, Debug)]
enum Row {
    Span {
        tid: u32,
        kind: SpanKind,
        unfinished: bool,
        detached: bool,
    },
    Op {
        device: &'static str,
        stream: u64,
        kind: OpKind,
        size: u32,
    },
    Counter {
        device: Option<&'static str>,
        value: f64,
        unit: Option<&'static str>,
    },
}

type Rows = Vec<(Common, Row)>;

fn rows() -> impl Strategy<Value = Rows> {
    let large = || select(&[0, 1, 2, 1 << 40, u64::MAX][..]);
    let common = (
        select(NAMES),
        1..4_u32,
        0..30_i64,
        0..8_i64,
        option::of(large()),
    )
        .prop_map(|(name, line, start, length, correlation)| Common {
            name,
            line,
            start_ns: EPOCH_NS + start,
            end_ns: EPOCH_NS + start + length,
            correlation,
        });
    let devices = || select(&["0", "1.1", "GPU 0"][..]);
    let spans = &[
        SpanKind::Python,
        SpanKind::Native,
        SpanKind::Marker,
        SpanKind::Api,
        SpanKind::Operator,
    ][..];
    let ops = &[OpKind::Kernel, OpKind::Copy, OpKind::Fill, OpKind::Barrier][..];
    let row = prop_oneof![
        4 => (select(IDS), select(spans), any::<[bool; 2]>()).prop_map(|(tid, kind, [unfinished, detached])| {
            Row::Span { tid, kind, unfinished, detached: detached && kind == SpanKind::Marker }
        }),
        2 => (devices(), large(), select(ops), 0..3_u32)
            .prop_map(|(device, stream, kind, size)| Row::Op { device, stream, kind, size }),
        1 => (option::of(devices()), -99..99, option::of(Just("bytes")))
            .prop_map(|(device, eighths, unit)| Row::Counter { device, value: f64::from(eighths) / 8.0, unit }),
    ];
    collection::vec((common, row), 1..60)
}

fn trace(processes: Vec<(u32, Option<u32>, Rows)>) -> Trace {
    let process = |(index, (pid, rank, _)): (u32, &(u32, Option<u32>, Rows))| Process {
        id: ProcessId(index),
        host: format!("node{}", index % 2),
        pid: *pid,
        rank: *rank,
        command: format!("job {index}").into(),
        ..Process::default()
    };
    let header = Header {
        processes: (0..).zip(&processes).map(process).collect(),
        clock_offsets: ClockOffsets {
            monotonic_ns: -EPOCH_NS,
            wall_ns: 0,
        },
        ..Header::default()
    };
    let batches = (0..).zip(processes).map(|(id, (.., rows))| {
        let mut batch = Batch::of_process(ProcessId(id), Default::default());
        rows.into_iter()
            .for_each(|(common, row)| add(common, row, &mut batch));
        batch
            .spans
            .sort_by_key(|span| (span.end_ns, Reverse(span.start_ns)));
        batch
    });
    Trace::from_batches(header, batches).unwrap()
}

fn add(
    Common {
        name,
        line,
        start_ns,
        end_ns,
        correlation,
    }: Common,
    row: Row,
    batch: &mut Batch,
) {
    let placed = Site {
        file: Some("train.py".into()),
        line: Some(line),
        ..Site::named(name)
    };
    let placed = batch.sites.add(placed);
    let plain = batch.sites.add(Site::named(name));
    match row {
        Row::Span {
            tid,
            kind,
            unfinished,
            detached,
        } => {
            let (site, location) = match kind {
                SpanKind::Python | SpanKind::Native => (placed, placed),
                SpanKind::Marker if line == 1 => (
                    batch.sites.add(Site {
                        domain: Some("io".into()),
                        ..Site::named(name)
                    }),
                    SiteRef::UNKNOWN,
                ),
                _ => (plain, placed),
            };
            let clashes = |other: &Span| {
                let this = (start_ns, end_ns);
                let that = (other.start_ns, other.end_ns);
                let first = this.min(that);
                let second = this.max(that);
                other.tid == tid
                    && (first.0 == second.0 || second.0 < first.1 && first.1 < second.1)
            };
            if batch.threads.iter().all(|thread| thread.tid != tid) {
                batch.threads.push(Thread {
                    tid,
                    name: format!("worker {tid}"),
                });
            }
            batch.spans.push(Span {
                tid,
                kind,
                site,
                location,
                start_ns,
                end_ns,
                self_ns: 0,
                depth: 0,
                detail: correlation
                    .filter(|_| kind == SpanKind::Api)
                    .map_or(Detail::None, Detail::Correlation),
                arguments: None,
                unfinished,
                recursive: false,
                detached,
                task: None,
                misnested: kind != SpanKind::Marker && batch.spans.iter().any(clashes),
            });
        }
        Row::Op {
            device,
            stream,
            kind,
            size,
        } => batch.device_ops.push(DeviceOp {
            device: device.into(),
            stream,
            kind,
            site: plain,
            location: placed,
            start_ns,
            end_ns,
            bytes: (kind != OpKind::Kernel && size > 0).then_some(u64::from(size) << 32),
            direction: (kind == OpKind::Copy).then_some(["HtoD", "PtoP", "unknown"][size as usize]),
            pageable: (kind == OpKind::Copy && size == 0).then_some(true),
            shape: (kind == OpKind::Kernel && line > 1).then_some(KernelShape {
                grid: [size; 3],
                block: [line, 2, 1],
                registers: size,
                shared_bytes: size,
            }),
            correlation,
            launch: None,
            graph_node: None,
            queued: None,
        }),
        Row::Counter {
            device,
            value,
            unit,
        } => batch.counters.push(Counter {
            device: device.map(Into::into),
            name: format!("load of {name}"),
            time_ns: start_ns,
            value,
            unit: unit.map(Into::into),
            sampled: None,
        }),
    }
}

/// A sorted line for each row. Processes are numbered anew, so their commands tell them apart.
fn lines(trace: &Trace) -> Vec<String> {
    let mut lines = Vec::new();
    let mut batches = trace.batches();
    while let Some(batch) = batches.advance().unwrap() {
        assert_eq!(batch.losses, []);
        let owner = if batch.processes.is_empty() {
            &trace.processes()[batch.process.0 as usize].command
        } else {
            ""
        };
        for (name, kept) in COLUMNS {
            let table = Table::named(name).unwrap();
            let columns = || {
                table
                    .columns
                    .iter()
                    .filter(|column| kept.split(' ').any(|name| name == column.name))
            };
            let cells = |row| {
                columns()
                    .map(|column| (column.cell)(batch, row))
                    .collect::<Vec<_>>()
            };
            lines.extend(
                (0..(table.rows)(batch)).map(|row| format!("{owner} {name} {:?}", cells(row))),
            );
        }
    }
    lines.sort();
    lines
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_row_is_kept(processes in collection::vec((select(IDS), option::of(0..3_u32), rows()), 1..4)) {
let trace = trace(processes);
let folder = tempfile::tempdir()?;
        let formats: [(_, fn(&_, &_, &_) -> _); _] =
            [("chrome", chrome::export), ("perfetto", perfetto::export), ("otf2", otf2::export)];
        for (format, export) in formats {
let path = folder.path().join(format);
let mut expected = lines(&trace);
            if format == "otf2" {
                // Its strings end at a zero byte.
                expected.iter_mut().for_each(|line| *line = line.replace(r"\0", r"\\x00"));
            }
            export(&trace, &(i64::MIN..=i64::MAX), &path).unwrap();
            let found = lines(&lanescope_store::open(&path, &Default::default())?);
            let first_difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
            prop_assert_eq!((first_difference, found.len()), (None, expected.len()), "{:?}", format);
        }
    }
}
