//! Watches a device for exceptions and page faults, through a debug session of the process on
//! itself.
//!
//! The kernel lets whoever could ptrace a process attach to it, which a process always may. The
//! session's thread takes no lock that the program holds in a call, so it can acknowledge what such
//! a call waits for.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_format::record::Record;
use lanescope_format::record::metrics::DeviceFault;
use lanescope_format::time::Nanos;
use lanescope_level_zero::zet::{self, DebugSession, Happening, Obstacle, Thread};
use lanescope_level_zero::*;
use rustc_hash::FxHashMap;

use super::{Target, code};
use crate::core::threads::{self, JoinHandle};
use crate::core::{guard, life_cycle, os, recorder};

/// How long one fault's events may lie apart, and how long the program's exit may wait.
const QUIET: Duration = Duration::from_millis(20);
/// The most faults that are listed. Later ones are only counted.
const MAX_ROWS: usize = 256;
const MAX_WARNINGS: usize = 8;
/// A thread that stops at one instruction this often will never get past it.
const MAX_REPEATS: u32 = 16;
const MAX_BURST: usize = 1 << 14;
const MAX_REGISTER_TEXT: usize = 24_000;
const UNLISTED: &str = "device faults came after the first 256, and were not listed";

/// The names of Intel's register sets, by their kind less one.
const SETS: [&str; 21] = [
    "r",
    "a",
    "f",
    "ce",
    "sr",
    "cr",
    "tdr",
    "acc",
    "mme",
    "sp",
    "sba",
    "dbg",
    "fc",
    "msg",
    "mode",
    "dbgscratch",
    "scratch",
    "s",
    "status",
    "random",
    "direct",
];
const GENERAL: u32 = 1;
/// The kind of the control register. Its second word says why the thread stopped, and its third
/// says where, as an offset from the instruction base.
const CONTROL: u32 = 6;
/// The set and the index of the register that holds the instruction base.
const INSTRUCTION_BASE: (u32, u32) = (11, 4);
/// The bits of the control register's second word, and what each means.
const CAUSES: [(u32, &str); 4] = [
    (16, "page fault"),
    (28, "illegal instruction"),
    (29, "software exception"),
    (31, "breakpoint"),
];

/// The thread that watches one device. Dropping it records what has happened, and detaches.
pub struct Watcher {
    is_ending: Arc<AtomicBool>,
    thread: Option<JoinHandle>,
}

fn obstacle(error: Option<zet::Error>) -> Obstacle {
    let (cause, fix) = match error.as_ref().and_then(zet::Error::status) {
        Some(ZE_RESULT_ERROR_NOT_AVAILABLE) => ("another debugger is attached", "detach it"),
        Some(ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS) => {
            ("attaching needs permission", "allow ptrace, or run as root")
        }
        _ => (
            "the driver cannot debug this device",
            "write 1 to /sys/class/drm/card*/device/enable_eudebug (with i915, card*/prelim_enable_eu_debug), \
             and if the program has its own loader, give lanescope ZET_ENABLE_PROGRAM_DEBUGGING=1",
        ),
    };
    Obstacle {
        cause: error.map_or(cause.into(), |error| format!("{cause} ({error})")),
        fix: fix.into(),
    }
}

impl Watcher {
    /// Attaches to the root device, which answers for its tiles.
    pub fn start(target: &Target) -> Option<Self> {
        let device = Target {
            handle: target.root,
            ..target.clone()
        }
        .device();
        // Unless the launcher has found it safe, even asking may crash the driver.
        let is_safe =
            life_cycle::session().is_some_and(|session| session.settings.options.ze_debugging);
        let attach = || match is_safe && device.can_attach().map_err(Some)? {
            true => device.attach(os::pid()).map_err(Some),
            false => Err(None),
        };
        let session = attach()
            .map_err(|error| target.report("faults were", obstacle(error)))
            .ok()?;
        let is_ending = Arc::new(AtomicBool::new(false));
        let mut watch = Watch {
            target: target.clone(),
            session,
            rows: 0,
            stops: Default::default(),
        };
        let flag = is_ending.clone();
        let thread = threads::spawn("lanescope-debug", move || {
            guard::run((), || watch.run(&flag))
        });
        if thread.is_none() {
            let cause = "a thread could not start".into();
            let fix = "raise the limit on threads (ulimit -u)".into();
            target.report("faults were", Obstacle { cause, fix });
        }
        Some(Self { is_ending, thread })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.is_ending.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Watch {
    target: Target,
    session: DebugSession,
    rows: usize,
    /// Where each thread last stopped, and how often in a row.
    stops: FxHashMap<Thread, (Option<u64>, u32)>,
}

/// Events that came close together. One bad access in a kernel stops many threads.
#[derive(Default)]
struct Burst {
    time: Option<Nanos>,
    accesses: Vec<(u64, zet_debug_page_fault_reason_t)>,
    threads: Vec<Thread>,
}

impl Watch {
    fn run(&mut self, is_ending: &AtomicBool) {
        let mut burst = Burst::default();
        let failure = loop {
            let is_last = is_ending.load(Relaxed);
            // Dropping the event acknowledges it.
            let next = self
                .session
                .next_event(if is_last { Duration::ZERO } else { QUIET });
            let next = next.map(|event| event.map(|event| event.happening()));
            match next {
                Ok(Some(Happening::PageFault {
                    address, reason, ..
                })) => burst.accesses.push((address, reason)),
                Ok(Some(Happening::ThreadStopped(thread))) => burst.threads.push(thread),
                Ok(Some(Happening::Detached(_))) => {
                    break Some("the driver ended the debug session".into());
                }
                Err(error) => break Some(error.to_string()),
                Ok(None) if is_last => break None,
                Ok(_) => {}
            }
            let len = burst.accesses.len() + burst.threads.len();
            burst.time = burst.time.or((len > 0).then(Nanos::now));
            let is_over = len > 0 && matches!(next, Ok(None)) || len >= MAX_BURST;
            if is_over && !self.settle(std::mem::take(&mut burst)) {
                break Some(
                    "a thread kept stopping at one instruction, and was left to the driver".into(),
                );
            }
        };
        self.settle(burst);
        if let Some(cause) = failure {
            self.target.report(
                "later faults were",
                Obstacle {
                    cause,
                    fix: String::new(),
                },
            );
        }
    }

    /// Records a row for each place and cause, and resumes the threads. Returns whether they get
    /// anywhere.
    fn settle(
        &mut self,
        Burst {
            time,
            accesses,
            threads,
        }: Burst,
    ) -> bool {
        let mut places = Vec::<(_, Vec<Thread>)>::new();
        let mut is_moving = true;
        for thread in &threads {
            let place = self.cause_and_instruction(*thread).unzip();
            let (last, repeats) = self.stops.entry(*thread).or_default();
            *repeats = if *last == place.1 { *repeats + 1 } else { 1 };
            *last = place.1;
            is_moving &= *repeats < MAX_REPEATS;
            match places.iter_mut().find(|(other, _)| *other == place) {
                Some((_, threads)) => threads.push(*thread),
                None => places.push((place, vec![*thread])),
            }
        }
        let time = time.unwrap_or_else(Nanos::now);
        for ((cause, instruction), threads) in places {
            self.record(time, cause.flatten(), None, instruction, &threads);
        }
        // Intel's driver tells of an access only if it stopped no thread.
        accesses
            .into_iter()
            .for_each(|access| self.record(time, None, Some(access), None, &[]));
        threads
            .into_iter()
            .for_each(|thread| _ = self.session.resume(thread));
        is_moving
    }

    fn cause_and_instruction(&self, thread: Thread) -> Option<(Option<&'static str>, u64)> {
        let control = self.session.read_registers(thread, CONTROL, 0..1).ok()?;
        let [_, status, offset] = control.as_chunks().0.first_chunk()?.map(u32::from_le_bytes);
        let base = self.session.read_registers(
            thread,
            INSTRUCTION_BASE.0,
            INSTRUCTION_BASE.1..INSTRUCTION_BASE.1 + 1,
        );
        let base = base
            .ok()
            .and_then(|bytes| bytes.first_chunk().copied())
            .map_or(0, u64::from_le_bytes);
        let cause = CAUSES
            .into_iter()
            .find(|(bit, _)| status >> bit & 1 == 1)
            .map(|(_, cause)| cause);
        Some((cause, base.wrapping_add(offset.into())))
    }

    /// Formats a thread's registers, a line for each, with its words from the lowest. The general
    /// ones come last, in case there is no room.
    fn registers(&self, thread: Thread) -> String {
        let mut sets = self
            .session
            .register_sets(thread)
            .or_else(|_| self.target.device().register_sets())
            .unwrap_or_default();
        sets.sort_by_key(|set| set.kind == GENERAL);
        let mut text = String::new();
        for set in sets
            .into_iter()
            .filter(|set| set.is_readable && set.bytes > 0)
        {
            let name = SETS
                .get((set.kind as usize).wrapping_sub(1))
                .map_or(format!("set{}_", set.kind), |name| (*name).into());
            let bytes = self
                .session
                .read_registers(thread, set.kind, 0..set.count)
                .unwrap_or_default();
            for (index, register) in bytes.chunks(set.bytes as usize).enumerate() {
                let word = |bytes: &[u8]| {
                    bytes
                        .iter()
                        .rev()
                        .map(|byte| format!("{byte:02x}"))
                        .collect::<String>()
                };
                let words = register.chunks(4).map(word).collect::<Vec<_>>().join(" ");
                if text.len() + words.len() > MAX_REGISTER_TEXT {
                    return text + "(cut)\n";
                }
                let _ = writeln!(text, "{name}{index}: {words}");
            }
        }
        text
    }

    fn record(
        &mut self,
        time: Nanos,
        cause: Option<&str>,
        access: Option<(u64, zet_debug_page_fault_reason_t)>,
        instruction: Option<u64>,
        threads: &[Thread],
    ) {
        self.rows += 1;
        if self.rows > MAX_ROWS {
            return recorder::count_loss(LossCode::MetricsMissing, UNLISTED, 1);
        }
        let reason = match access {
            Some((_, ZET_DEBUG_PAGE_FAULT_REASON_MAPPING_ERROR)) => {
                "page fault: nothing is mapped there"
            }
            Some((_, ZET_DEBUG_PAGE_FAULT_REASON_PERMISSION_ERROR)) => {
                "page fault: the access is not permitted"
            }
            Some(_) => "page fault",
            None => cause.unwrap_or("exception"),
        };
        let location = code::locate(self.target.root, instruction.as_slice())
            .pop()
            .unwrap_or_default();
        let thread = threads.first().map_or(
            String::new(),
            |Thread {
                 slice,
                 subslice,
                 eu,
                 thread,
             }| {
                let others = if threads.len() > 1 {
                    format!(", and {} more", threads.len() - 1)
                } else {
                    String::new()
                };
                format!("slice {slice}, subslice {subslice}, EU {eu}, thread {thread}{others}")
            },
        );
        let registers = threads
            .first()
            .map(|thread| self.registers(*thread))
            .unwrap_or_default();
        recorder::write_shared_record(Record::DeviceFault(DeviceFault {
            device: self.target.number,
            time,
            reason: reason.into(),
            kernel: location.kernel.as_ref().map(|kernel| kernel.0),
            line: location.line.as_ref().map(|line| line.0),
            address: access.map(|access| access.0),
            instruction,
            thread: (*thread).into(),
            registers: (*registers).into(),
        }));
        if self.rows <= MAX_WARNINGS {
            let parts = [
                Some(format!("{} had a fault ({reason})", self.target.label)),
                access.map(|(address, _)| format!(" at address {address:#x}")),
                location
                    .kernel
                    .map(|(_, name)| format!(" in {}", lanescope_symbols::demangle(&name))),
                location
                    .line
                    .map(|(_, place)| format!(" ({}:{})", place.file, place.line.unwrap_or(0))),
                (!thread.is_empty()).then(|| format!(", on {thread}")),
            ];
            recorder::report_loss(
                LossCode::DeviceFault,
                parts.into_iter().flatten().collect::<String>(),
                "its registers are in the table device_faults",
            );
        }
    }
}
