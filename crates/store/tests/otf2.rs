//! Two MPI jobs with a row of every kind come back from an OTF2 archive, which the library's own
//! reader accepts.

use std::path::Path;
use std::process::Command;

use lanescope_export::otf2;
use lanescope_ingest::Header;
use lanescope_model::{
    Batch, Communicator, Detail, FileOp, FileRequest, Message, Number, Operation, Parameter,
    ParameterValue, Pause, Process, ProcessId, Progress, Rewind, Site, Span, SpanKind, Wait,
};
use lanescope_store::Trace;

const JOB_NS: i64 = 1000;
const RANKS: u32 = 3;
const WORLD: &str = "MPI_COMM_WORLD";
/// The communicator of ranks 2 and 0, in that order.
const PAIR: &str = "comm-00000000000000ab";

/// Process 0 is `mpirun`, the next six are ranks, and the last is a rank's child.
fn process(number: u32) -> Process {
    let is_rank = (1..=2 * RANKS).contains(&number);
    let start_ns = i64::from(number.div_ceil(RANKS)) * JOB_NS + i64::from(number);
    Process {
        id: ProcessId(number),
        host: format!("node{}", number % 2),
        pid: 100 + number,
        parent: number
            .checked_sub(1)
            .map(|before| ProcessId(if is_rank { 0 } else { before })),
        rank: number
            .checked_sub(1)
            .map(|position| position.min(2 * RANKS - 1) % RANKS),
        command: format!("./app 'a b' {number}").into(),
        start_ns,
        end_ns: start_ns + 500,
        exit: (number != 2).then_some(number as u8),
        ..Process::default()
    }
}

struct Rows {
    process: Process,
    has_strays: bool,
}

impl Rows {
    fn into_batch(self) -> Batch {
        let mut batch = Batch::of_process(self.process.id, Default::default());
        match (self.process.id.0, self.process.rank) {
            (7, _) => self.add_user_rows(&mut batch),
            (1..7, Some(rank)) => {
                self.add_messages(rank, &mut batch);
                let all = [
                    (WORLD, vec![0, 1, 2]),
                    ("MPI_COMM_SELF", vec![rank]),
                    (PAIR, vec![2, 0]),
                ];
                let own = all
                    .into_iter()
                    .filter(|(_, members)| members.contains(&rank));
                let row = |(name, members): (&str, _)| Communicator {
                    name: name.into(),
                    rank,
                    members,
                };
                batch.communicators.extend(own.map(row));
            }
            _ => {}
        }
        batch
    }

    fn add_span(&self, kind: SpanKind, site: Site, times_ns: [i64; 2], batch: &mut Batch) {
        let (site, [start_ns, end_ns]) = (
            batch.sites.add(site),
            times_ns.map(|time_ns| self.process.start_ns + time_ns),
        );
        batch.spans.push(Span {
            tid: self.process.pid,
            kind,
            site,
            location: site,
            start_ns,
            end_ns,
            self_ns: 0,
            depth: 0,
            detail: Detail::None,
            arguments: None,
            unfinished: false,
            recursive: false,
            detached: false,
            misnested: false,
            task: None,
        });
    }

    fn add_messages(&self, rank: u32, batch: &mut Batch) {
        let tid = self.process.pid;
        let base_ns = self.process.start_ns;
        let message = |operation, communicator: &str, peer, [start_ns, end_ns]: [i64; 2]| Message {
            tid,
            operation,
            communicator: communicator.into(),
            peer,
            tag: (!Operation::is_collective(operation)).then_some(7),
            sent_bytes: if operation == Operation::Receive {
                0
            } else {
                64
            },
            received_bytes: if operation == Operation::Send { 0 } else { 32 },
            start_ns: base_ns + start_ns,
            end_ns: base_ns + end_ns,
            wait: None,
            cancelled: false,
        };
        let waited = |tid, message: Message| Message {
            wait: Some(Wait {
                tid,
                start_ns: message.end_ns - 3,
            }),
            ..message
        };
        let nothing = Message {
            tag: None,
            received_bytes: 0,
            cancelled: true,
            ..message(Operation::Receive, WORLD, None, [90, 99])
        };
        batch.messages.extend([
            message(Operation::Send, WORLD, Some((rank + 1) % RANKS), [10, 20]),
            message(
                Operation::Receive,
                WORLD,
                Some((rank + 2) % RANKS),
                [21, 29],
            ),
            message(Operation::Allreduce, WORLD, None, [31, 39]),
            message(Operation::Send, "MPI_COMM_SELF", Some(rank), [40, 40]),
            waited(tid, message(Operation::Send, WORLD, Some(1), [50, 70])),
            waited(
                tid + 50,
                message(Operation::Receive, WORLD, Some(1), [51, 71]),
            ),
            waited(
                tid,
                Message {
                    tid: tid + 50,
                    ..message(Operation::Gather, WORLD, Some(2), [52, 72])
                },
            ),
            waited(
                tid,
                Message {
                    cancelled: true,
                    ..message(Operation::Send, WORLD, Some(0), [80, 89])
                },
            ),
            waited(tid, nothing),
        ]);
        batch
            .messages
            .extend((rank != 1).then(|| message(Operation::Broadcast, PAIR, Some(2), [100, 110])));
        if self.has_strays {
            batch.messages.extend([
                message(Operation::Barrier, "never defined", None, [120, 121]),
                waited(tid, message(Operation::Receive, WORLD, Some(9), [130, 139])),
            ]);
        }
        for (name, times_ns) in [
            ("MPI_Send", [10, 20]),
            ("MPI_Recv", [20, 30]),
            ("MPI_Allreduce", [30, 40]),
        ] {
            self.add_span(SpanKind::Api, Site::named(name), times_ns, batch);
        }
    }

    fn add_user_rows(&self, batch: &mut Batch) {
        let tid = self.process.pid;
        let base_ns = self.process.start_ns;
        let placed = |name| Site {
            file: Some("/app.py".into()),
            line: Some(3),
            ..Site::named(name)
        };
        self.add_span(SpanKind::Python, placed("__main__:f"), [1, 5], batch);
        self.add_span(SpanKind::Marker, placed("__main__:f"), [6, 8], batch);
        self.add_span(
            SpanKind::Marker,
            Site {
                category: Some("phase".into()),
                ..placed("user:phase")
            },
            [3, 9],
            batch,
        );
        self.add_span(
            SpanKind::Marker,
            Site {
                domain: Some("error".into()),
                ..placed("error_region")
            },
            [10, 11],
            batch,
        );
        let numbers = [
            Number::Signed(-1),
            Number::Unsigned(u64::MAX),
            Number::Real(0.1),
        ]
        .map(ParameterValue::Number);
        let values = numbers
            .into_iter()
            .chain([ParameterValue::Text("a \"b\"".into())]);
        batch
            .parameters
            .extend((20..).zip(values).map(|(at, value)| Parameter {
                tid,
                time_ns: base_ns + at,
                name: "p".into(),
                value,
            }));
        batch.pauses.push(Pause {
            start_ns: base_ns + 30,
            end_ns: base_ns + 40,
        });
        batch.rewinds.push(Rewind {
            tid: tid + 50,
            start_ns: base_ns + 50,
            end_ns: base_ns + 60,
        });
        let ops = [
            (Some(3), FileRequest::Open { flags: 0o2_001_101 }, Ok(0)),
            (
                Some(3),
                FileRequest::Write {
                    bytes: Some(9),
                    offset: None,
                },
                Ok(5),
            ),
            (
                Some(3),
                FileRequest::Read {
                    bytes: None,
                    offset: Some(2),
                },
                Err(9),
            ),
            (
                Some(3),
                FileRequest::Seek {
                    offset: -1,
                    whence: 2,
                },
                Ok(4),
            ),
            (Some(3), FileRequest::Sync, Ok(0)),
            (Some(3), FileRequest::Close, Ok(0)),
            (
                Some(1),
                FileRequest::Write {
                    bytes: Some(1),
                    offset: None,
                },
                Ok(1),
            ),
            (None, FileRequest::Open { flags: 0 }, Err(2)),
        ];
        let ops = (10..)
            .zip(ops)
            .filter(|(_, (descriptor, ..))| self.has_strays || descriptor.is_some());
        batch
            .file_ops
            .extend(ops.map(|(at, (descriptor, request, result))| {
                let start_ns = base_ns + 10 * at;
                FileOp {
                    tid,
                    request,
                    path: "/data/test.txt".into(),
                    descriptor,
                    start_ns,
                    end_ns: start_ns + 4,
                    result,
                }
            }));
    }
}

fn trace(processes: u32, has_strays: bool) -> Trace {
    let header = Header {
        processes: (0..processes).map(process).collect(),
        ..Header::default()
    };
    let batch = |id| {
        Rows {
            process: process(id),
            has_strays,
        }
        .into_batch()
    };
    Trace::from_batches(header, (0..processes).map(batch)).unwrap()
}

/// A sorted line for each row.
fn lines(trace: &Trace) -> Vec<String> {
    let mut lines = Vec::new();
    let mut batches = trace.batches();
    while let Some(batch) = batches.advance().unwrap() {
        let spans = batch.spans.iter().map(|span| {
            (
                span.tid,
                span.kind,
                &batch.sites[span.site],
                span.start_ns,
                span.end_ns,
            )
        });
        macro_rules! add {
            ($($rows:expr),*) => { $(lines.extend($rows.into_iter().map(|row| format!("{:?} {row:?}", batch.process)));)* };
        }
        add!(
            spans,
            &batch.processes,
            &batch.losses,
            &batch.communicators,
            &batch.messages
        );
        add!(
            &batch.parameters,
            &batch.pauses,
            &batch.rewinds,
            &batch.file_ops
        );
    }
    lines.sort();
    lines
}

/// Each run of spaces in the output counts as one.
fn printed(anchor: &Path) -> String {
    let output = Command::new("otf2-print")
        .args(["-Werror", "-A"])
        .arg(anchor)
        .output()
        .expect("run scripts/setup");
    assert_eq!(
        (
            output.status.code(),
            &*String::from_utf8_lossy(&output.stderr)
        ),
        (Some(0), "")
    );
    String::from_utf8_lossy(&output.stdout)
        .split(' ')
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

fn with_archive(trace: &Trace, check: impl FnOnce(&Path, u64)) {
    let folder = tempfile::tempdir().unwrap();
    let anchor = folder.path().join("traces.otf2");
    check(
        &anchor,
        otf2::write(trace, &anchor, Some("cluster"))
            .unwrap()
            .total(),
    );
}

fn assert_reads_as(anchor: &Path, expected: &Trace) {
    let found = lines(&lanescope_store::open(anchor, &Progress::default()).unwrap());
    let expected = lines(expected);
    let first_difference = found
        .iter()
        .zip(&expected)
        .find(|(found, expected)| found != expected);
    assert_eq!((first_difference, found.len()), (None, expected.len()));
}

#[test]
fn every_row_comes_back() {
    with_archive(&trace(8, false), |anchor, left_out| {
        assert_eq!(left_out, 0);
        assert_reads_as(anchor, &trace(8, false));
    });
}

#[test]
fn what_has_no_place_is_counted_and_leaves_no_half() {
    with_archive(&trace(8, true), |anchor, left_out| {
        // Each of the six ranks has two messages with no route, and one process has an open that
        // failed.
        assert_eq!(left_out, 2 * 6 + 1);
        assert_reads_as(anchor, &trace(8, false));
    });
}

#[test]
fn a_rank_that_was_not_recorded_is_still_a_peer() {
    with_archive(&trace(3, false), |anchor, _| {
        assert!(printed(anchor).contains("Name: \"MPI Rank 2\""));
        assert_reads_as(anchor, &trace(3, false));
    });
}

#[test]
fn the_library_sees_what_score_p_would_have_written() {
    with_archive(&trace(8, false), |anchor, _| {
        let printed = printed(anchor);
        let count = |parts: &[&str]| {
            printed
                .lines()
                .filter(|line| parts.iter().all(|part| line.contains(part)))
                .count()
        };
        for (expected, parts) in [
            (1, &["SYSTEM_TREE_NODE 0 Name: \"cluster\""][..]),
            (2, &["LOCATION_GROUP ", " Name: \"Process\""]),
            (2, &["LOCATION_GROUP ", " Name: \"MPI Rank 2\""]),
            (2, &["COMM ", " Name: \"MPI_COMM_WORLD\""]),
            (
                4,
                &[
                    "MPI_COLLECTIVE_END",
                    "BCAST",
                    PAIR,
                    "Root: 0 (\"Master thread\"",
                ],
            ),
            // Each job's rank 0 sends to its own rank 1.
            (1, &["MPI_SEND 1 ", "Receiver: 1 (\"Master thread\" <3>)"]),
            (1, &["MPI_SEND 7 ", "Receiver: 1 (\"Master thread\" <9>)"]),
            (
                1,
                &[
                    "REGION ",
                    "Name: \"__main__:f\"",
                    "Role: FUNCTION, Paradigm: USER",
                    "/app.py",
                    "Begin: 3",
                ],
            ),
            (1, &["REGION ", "Name: \"user:phase\"", "PHASE"]),
            (
                1,
                &[
                    "GROUP ",
                    "Name: \"error\"",
                    "REGIONS",
                    "1 Member: \"error_region\"",
                ],
            ),
            (
                1,
                &[
                    "IO_CREATE_HANDLE",
                    "Handle: \"[POSIX I/O]",
                    "/data/test.txt",
                    "WRITE_ONLY",
                    "TRUNCATE",
                ],
            ),
            (2, &["MEASUREMENT_ON_OFF", "Mode: OFF"]),
            (2, &["MEASUREMENT_ON_OFF", " 3057 "]),
        ] {
            assert_eq!(count(parts), expected, "{parts:?} in\n{printed}");
        }
    });
}
