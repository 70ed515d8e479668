//! Samples the threads that are off the CPU. A signal would cut their waits short, so the kernel is asked where
//! they stand, and their stacks are read while they sleep.

use std::io::ErrorKind;

use lanescope_format::loss::LossCode;
use lanescope_format::time::Nanos;

use super::capture::{Batch, Capturer, Subject};
use super::writer::{Stack, Writer, write_sample};
use crate::arch::Registers;
use crate::core::recorder::report_once;
use crate::sources::python;
use crate::sources::shared::code::memory::SharedMemory;
use crate::sources::shared::ticks::WatchedThread;

/// The samples of one long wait are joined, up to this weight.
const MAX_WEIGHT_NS: u64 = 100_000_000;

/// What was last seen of one thread.
#[derive(Default)]
pub struct Wait {
    /// When, and its CPU time then.
    seen: Option<(Nanos, u64)>,
    /// Its time off the CPU that no sample stands for.
    unclaimed_ns: u64,
    /// Where it was waiting, with the weight that is not written yet.
    stack: Option<(Stack, u64)>,
}

#[derive(Default)]
pub struct Waits {
    batch: Batch,
    /// Open within a round.
    memory: Option<SharedMemory>,
}

impl Wait {
    pub fn beginning_now(thread: &WatchedThread) -> Self {
        Self {
            seen: thread.cpu_ns().map(|cpu_ns| (Nanos::now(), cpu_ns)),
            ..Self::default()
        }
    }

    pub fn write(&mut self, tid: u32) {
        if let (Some((stack, weight_ns @ 1..)), Some((time, _))) = (&mut self.stack, self.seen) {
            write_sample(tid, stack, time, std::mem::take(weight_ns), false);
        }
    }
}

impl Waits {
    /// A thread that is found waiting is taken to have waited there since the round before. Unless it
    /// `is_looked_at`, this only writes what is known.
    pub fn sample(
        &mut self,
        thread: &WatchedThread,
        wait: &mut Wait,
        is_looked_at: bool,
        capturer: &mut Capturer,
        writer: &mut Writer,
    ) {
        let Some((now, cpu_ns)) = thread
            .cpu_ns()
            .filter(|_| is_looked_at)
            .map(|cpu_ns| (Nanos::now(), cpu_ns))
        else {
            wait.write(thread.tid);
            *wait = Wait::default();
            return;
        };
        let (then, cpu_then_ns) = wait.seen.unwrap_or((now, cpu_ns));
        if cpu_ns != cpu_then_ns || wait.stack.is_none() {
            wait.write(thread.tid);
            wait.stack = self
                .stack_of(thread, capturer, writer)
                .map(|stack| (stack, 0));
        }
        let elapsed_ns = (now.0 - then.0) as u64;
        wait.seen = Some((now, cpu_ns));
        wait.unclaimed_ns += elapsed_ns.saturating_sub(cpu_ns.saturating_sub(cpu_then_ns));
        if let Some((_, weight_ns)) = &mut wait.stack {
            let claimed_ns = elapsed_ns.min(wait.unclaimed_ns);
            wait.unclaimed_ns -= claimed_ns;
            *weight_ns += claimed_ns;
            if *weight_ns >= MAX_WEIGHT_NS {
                wait.write(thread.tid);
            }
        }
    }

    pub fn end_round(&mut self) {
        self.memory = None;
    }

    /// `None` unless the thread is waiting. One that wakes while its stack is read gets another try.
    fn stack_of(
        &mut self,
        thread: &WatchedThread,
        capturer: &mut Capturer,
        writer: &mut Writer,
    ) -> Option<Stack> {
        for _ in 0..3 {
            let cpu_ns = thread.cpu_ns()?;
            let registers = waiting_at(&checked(thread.read_file("syscall"), thread)?)?;
            let memory = match &mut self.memory {
                Some(memory) => memory,
                none => none.insert(checked(SharedMemory::open(), thread)?),
            };
            memory.forget_copies();
            let python_state =
                python::sampled::get().and_then(|it| it.thread_state_of(thread.pthread?, memory));
            let subject = Subject {
                registers,
                python_state,
                time: Nanos(0),
                weight_ns: 0,
            };
            capturer.capture(subject, memory, &mut self.batch);
            if thread.cpu_ns() != Some(cpu_ns) {
                self.batch.samples.clear();
            }
            let mut found = None;
            writer.read_batch(thread.tid, &mut self.batch, |stack, _, _| {
                found = Some(stack)
            });
            if found.is_some() {
                return found;
            }
        }
        None
    }
}

fn checked<T>(result: std::io::Result<T>, thread: &WatchedThread) -> Option<T> {
    let is_obstacle = |kind| matches!(kind, ErrorKind::PermissionDenied | ErrorKind::NotFound);
    if let Err(error) = &result
        && is_obstacle(error.kind())
        && thread.ending().is_none()
        && thread.cpu_ns().is_some()
    {
        report_once!(
            LossCode::SamplesMissing,
            format!(
                "time off the CPU was not sampled: /proc does not say where a thread waits: {error}"
            ),
            "mount /proc and do not change user within the recording, or pass --sample-time cpu",
        );
    }
    result.ok()
}

/// The line is "running", or else it ends with the stack pointer and the instruction.
fn waiting_at(line: &[u8]) -> Option<Registers> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace().rev();
    let mut next = || {
        usize::from_str_radix(fields.next()?.strip_prefix("0x")?, 16)
            .ok()
            .filter(|it| *it != 0)
    };
    Some(Registers {
        instruction: next()?,
        stack: next()?,
        frame: None,
    })
}
