//! Random traces, whose names and numbers are those that SQL most easily gets wrong.

use fastrand::Rng;
use lanescope_ingest::Header;
use lanescope_model::{
    Batch, Counter, Detail, DeviceOp, Launch, Loss, LossCode, OpKind, Process, ProcessId, Site,
    SiteRef, Sites, Span, SpanKind, Thread,
};
use lanescope_store::Trace;

const NAMES: [&str; 16] = [
    "step",
    "Step",
    "step ",
    "step\0er",
    "steps",
    "Layer.forward",
    "",
    "5",
    "5.0",
    "05",
    "-1",
    "1e1",
    "é",
    "É",
    "a%b",
    "a_b",
];
const REALS: [f64; 10] = [
    f64::NAN,
    f64::INFINITY,
    f64::NEG_INFINITY,
    0.0,
    0.5,
    -0.5,
    5.0,
    1e300,
    9_007_199_254_740_992.0,
    9_223_372_036_854_775_808.0,
];
const ROWS_PER_BATCH: usize = 1000;

/// Each process has its own blocks, so even a small trace has several.
pub fn trace(processes: u32, spans_each: usize) -> Trace {
    let process = |id: u32| Process {
        id: ProcessId(id),
        pid: 100 + id,
        parent: id.checked_sub(1).map(ProcessId),
        command: NAMES[id as usize % NAMES.len()].into(),
        start_ns: i64::from(id) * 20 - 50,
        end_ns: 1 << 40,
        ..Process::default()
    };
    let header = Header {
        processes: (0..processes).map(process).collect(),
        losses: vec![loss(None), loss(Some(ProcessId(1)))],
        ..Header::default()
    };
    let programs: Vec<_> = header
        .processes
        .iter()
        .map(|process| Program::new(process, spans_each))
        .collect();
    Trace::from_batches(header, programs.into_iter().flatten()).unwrap()
}

fn loss(process: Option<ProcessId>) -> Loss {
    Loss {
        process,
        reason: "step".into(),
        count: 5,
        fix: None,
        code: LossCode::Damaged,
    }
}

/// Gives the batches of one process.
struct Program {
    process: ProcessId,
    random: Rng,
    spans_left: usize,
    now_ns: i64,
    correlation: u64,
    /// The stack of each thread.
    open_starts: [Vec<i64>; 2],
    site_table: Sites,
    sites: Vec<SiteRef>,
}

impl Iterator for Program {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        let mut batch = Batch::of_process(self.process, self.site_table.clone());
        while self.spans_left > 0 && batch.spans.len() < ROWS_PER_BATCH {
            self.step(&mut batch);
        }
        batch.threads.extend((0..2).map(|tid| Thread {
            tid,
            name: NAMES[self.random.usize(..NAMES.len())].into(),
        }));
        batch.losses.push(loss(Some(ProcessId(self.process.0 / 2))));
        (!batch.spans.is_empty()).then_some(batch)
    }
}

impl Program {
    fn new(process: &Process, spans: usize) -> Self {
        let mut site_table = Sites::default();
        let sites = (0..).zip(NAMES).map(|(number, name)| {
            site_table.add(Site {
                file: [None, Some("a.py"), Some("")][number as usize % 3].map(Into::into),
                line: Some(number % 5).filter(|line| *line > 0),
                ..Site::named(name)
            })
        });
        Self {
            sites: sites.collect(),
            site_table,
            process: process.id,
            random: Rng::with_seed(process.id.0.into()),
            spans_left: spans,
            now_ns: process.start_ns,
            correlation: 0,
            open_starts: Default::default(),
        }
    }

    /// Opens or closes a span on one thread.
    fn step(&mut self, batch: &mut Batch) {
        let random = &mut self.random;
        self.now_ns += random.i64(1..4);
        let tid = random.u32(..2);
        let stack = &mut self.open_starts[tid as usize];
        let Some(start_ns) = stack.pop_if(|_| random.u32(..5) < 3) else {
            return stack.push(self.now_ns);
        };
        let site = self.sites[random.usize(..NAMES.len())];
        let is_launch = random.u32(..3) == 0;
        self.correlation += u64::from(is_launch);
        // A table shows the largest correlations as negative.
        let correlation = if random.u32(..20) == 0 {
            !self.correlation
        } else {
            self.correlation
        };
        self.spans_left -= 1;
        batch.spans.push(Span {
            tid,
            kind: if is_launch {
                SpanKind::Api
            } else {
                SpanKind::Python
            },
            site,
            location: site,
            start_ns,
            end_ns: self.now_ns,
            self_ns: random.i64(0..6),
            depth: stack.len() as u32,
            detail: if is_launch {
                Detail::Correlation(correlation)
            } else {
                Detail::None
            },
            arguments: None,
            unfinished: false,
            recursive: random.bool(),
            detached: false,
            misnested: false,
            task: None,
        });
        let is_linked = random.u32(..5) > 0;
        let op_start_ns = self.now_ns + random.i64(0..40);
        batch.device_ops.extend(is_launch.then(|| {
            DeviceOp {
                device: "0".into(),
                stream: random.u64(..3),
                kind: OpKind::Kernel,
                site: self.sites[random.usize(..NAMES.len())],
                location: site,
                start_ns: op_start_ns,
                end_ns: op_start_ns + random.i64(0..9),
                bytes: random
                    .choice([None, Some(5), Some(1 << 63), Some(u64::MAX >> 1)])
                    .flatten(),
                direction: None,
                pageable: None,
                shape: None,
                correlation: is_linked.then_some(correlation),
                launch: is_linked.then_some(Launch {
                    tid,
                    time_ns: start_ns,
                    has_span: true,
                }),
                graph_node: None,
                queued: None,
            }
        }));
        batch
            .counters
            .extend((random.u32(..4) == 0).then(|| Counter {
                device: None,
                name: NAMES[random.usize(..NAMES.len())].into(),
                time_ns: self.now_ns,
                value: REALS[random.usize(..REALS.len())],
                unit: None,
                sampled: None,
            }));
    }
}
