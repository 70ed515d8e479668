//! Samples the threads that are off the CPU. A signal would cut their waits short, so the kernel is
//! asked where they stand, and their stacks are read while they sleep.

use std::io::ErrorKind;

use lanescope_format::loss::LossCode;
use lanescope_format::time::Nanos;

use super::capture::{Batch, Capturer, SampleRequest};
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
    /// When the thread was last looked at, and its CPU time then.
    seen: Option<(Nanos, u64)>,
    /// The thread's time off the CPU that no sample stands for yet.
    unclaimed_ns: u64,
    /// Where the thread was waiting, with the weight that is not written yet.
    stack: Option<(Stack, u64)>,
}

/// The sampler of waiting threads.
#[derive(Default)]
pub struct Waits {
    batch: Batch,
    /// The process's memory, which is kept open only during a round.
    memory: Option<SharedMemory>,
}

impl Wait {
    pub fn beginning_now(thread: &WatchedThread) -> Self {
        Self {
            seen: thread.cpu_ns().map(|cpu_ns| (Nanos::now(), cpu_ns)),
            ..Self::default()
        }
    }

    /// Writes the weight that has built up, as one sample.
    pub fn write(&mut self, tid: u32) {
        if let (Some((stack, weight_ns @ 1..)), Some((time, _))) = (&mut self.stack, self.seen) {
            write_sample(tid, stack, time, std::mem::take(weight_ns), false);
        }
    }
}

impl Waits {
    /// Looks at one thread. One that is found waiting is taken to have waited there since the round
    /// before. Unless the thread `is_looked_at`, this only writes what is already known.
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

    /// Takes the thread's stack, if it is waiting. One that wakes while its stack is read gets
    /// another try.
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
            let python_state = python::sampled::get()
                .and_then(|python| python.thread_state_of(thread.pthread?, memory));
            let request = SampleRequest {
                registers,
                python_state,
                time: Nanos(0),
                weight_ns: 0,
            };
            capturer.capture(request, memory, &mut self.batch);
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

/// Reports an error that stands in the way of all such samples, but not one from a thread that has
/// just ended.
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

/// Parses the thread's `syscall` file in /proc. Its line is "running", or else ends with the stack
/// pointer and the instruction.
fn waiting_at(line: &[u8]) -> Option<Registers> {
    let mut fields = str::from_utf8(line).ok()?.split_ascii_whitespace().rev();
    let mut next = || {
        usize::from_str_radix(fields.next()?.strip_prefix("0x")?, 16)
            .ok()
            .filter(|address| *address != 0)
    };
    Some(Registers {
        instruction: next()?,
        stack: next()?,
        frame: None,
    })
}
