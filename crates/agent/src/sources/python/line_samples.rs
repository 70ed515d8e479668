//! Notes, about 100 times a second, the line of the user's that each running Python thread is on.
//! That gives a place to a loop which makes no long calls.
//!
//! The saver thread does this from outside, with no GIL and no signal, through copies of memory that
//! the kernel makes. While the Python threads are idle it looks only when it wakes to save anyway.

use std::time::{Duration, Instant};

use lanescope_format::record::{PythonLine, Record, Text};
use lanescope_sys::processes::Stat;
use rustc_hash::{FxHashMap, FxHashSet};

use super::sampled::{self, PythonFrame, Sampled};
use crate::core::source::Watcher;
use crate::core::{clock, os, recorder};
use crate::sources::shared::code::memory::SharedMemory;
use crate::sources::shared::ticks;

/// The mean time between looks. Each differs by up to a quarter, so that the looks do not fall into
/// step with a periodic program.
const PERIOD: Duration = Duration::from_millis(10);
/// Looking takes at most one part in this many of a core, however many threads there are.
const TIME_SHARE_DIVISOR: u32 = 100;
/// What is known of threads and of code objects is read anew after this long. It is also the
/// stretch over which the program's activity is measured.
const REFRESH_PERIOD: Duration = Duration::from_millis(200);
/// The program is idle once its Python threads have used less than one part in this many of a core
/// for [`TIME_UNTIL_IDLE`].
const IDLE_SHARE_DIVISOR: u32 = 50;
const TIME_UNTIL_IDLE: Duration = Duration::from_secs(1);
const MAX_FRAMES: usize = 1024;
/// The limit on a function's name and file together, which keeps the record within a small chunk.
const MAX_TEXT_BYTES: usize = 1900;
const MAX_LINE_TABLE_BYTES: usize = 256 << 10;
/// A function's name and file are trusted once they have been read again this many times.
const CONFIRMATIONS: usize = 12;

struct PythonThread {
    /// The address of its `PyThreadState`.
    state: usize,
    /// The CPU time that it had used at the last look.
    cpu_ns: u64,
}

/// The sampler of lines.
pub struct LineSampler {
    may_keep_files_open: bool,
    memory: Option<SharedMemory>,
    /// The threads that are in some Python frame, by tid.
    threads: FxHashMap<u32, PythonThread>,
    /// The addresses of code objects that are not the user's.
    library_code: FxHashSet<usize>,
    /// The values of `text` that have been [confirmed](Self::confirm_text).
    confirmed: FxHashSet<Vec<u8>>,
    refreshed: Instant,
    /// The CPU time that the Python threads have used since then.
    used: Duration,
    active_until: Instant,
    /// The sampler's own CPU time for one look, smoothed.
    cost: Duration,
    text: Vec<u8>,
    line_table: Vec<u8>,
}

impl LineSampler {
    pub fn new(may_keep_files_open: bool) -> Self {
        let now = Instant::now();
        Self {
            may_keep_files_open,
            memory: None,
            threads: FxHashMap::default(),
            library_code: FxHashSet::default(),
            confirmed: FxHashSet::default(),
            refreshed: now,
            used: Duration::ZERO,
            active_until: now + TIME_UNTIL_IDLE,
            cost: Duration::ZERO,
            text: Vec::new(),
            line_table: Vec::new(),
        }
    }

    fn refresh(&mut self, python: &Sampled, memory: &mut SharedMemory, now: Instant) {
        if std::mem::take(&mut self.used) * IDLE_SHARE_DIVISOR >= now - self.refreshed {
            self.active_until = now + TIME_UNTIL_IDLE;
        }
        self.refreshed = now;
        self.library_code.clear();
        self.confirmed.clear();
        self.find_threads(python, memory);
    }

    fn find_threads(&mut self, python: &Sampled, memory: &mut SharedMemory) {
        let known = std::mem::take(&mut self.threads);
        for (tid, state) in python.threads(memory) {
            let cpu_ns = known.get(&tid).map_or(0, |thread| thread.cpu_ns);
            self.threads.insert(tid, PythonThread { state, cpu_ns });
        }
    }

    fn sample_threads(
        &mut self,
        python: &Sampled,
        memory: &mut SharedMemory,
        write: &mut dyn FnMut(Record) -> bool,
    ) {
        let newest_state = python.newest_thread_state(memory);
        if !self
            .threads
            .values()
            .any(|thread| Some(thread.state) == newest_state)
        {
            self.find_threads(python, memory);
        }
        let mut threads = std::mem::take(&mut self.threads);
        threads.retain(|tid, thread| {
            let Some(cpu_ns) = ticks::cpu_ns(*tid) else {
                return false;
            };
            let used_ns = cpu_ns.saturating_sub(std::mem::replace(&mut thread.cpu_ns, cpu_ns));
            self.used += Duration::from_nanos(used_ns);
            if used_ns > 0
                && Stat::of(format_args!("self/task/{tid}")).is_some_and(|stat| stat.is_runnable)
                && let Some(line) = self.users_line(python, thread.state, memory)
            {
                write(Record::LineSample { tid: *tid, line });
            }
            true
        });
        self.threads = threads;
    }

    /// Reads the line of a thread's innermost frame of the user's. The thread runs on meanwhile, so
    /// this may find nothing.
    fn users_line(
        &mut self,
        python: &Sampled,
        state: usize,
        memory: &mut SharedMemory,
    ) -> Option<PythonLine<'_>> {
        memory.forget_copies();
        let mut next = python.top_frame(state, memory);
        for _ in 0..MAX_FRAMES {
            let address = next?;
            next = python.caller_of(address, memory);
            let code = python.code_of(address, memory);
            let Some(code) = code.filter(|code| !self.library_code.contains(code)) else {
                continue;
            };
            let Some(frame) = python.frame(address, memory) else {
                continue;
            };
            self.text.clear();
            let (name_len, _) = python.describe(frame, memory, &mut self.text)?;
            if sampled::is_library(&self.text[name_len..]) {
                self.library_code.insert(code);
                continue;
            }
            self.line_table.clear();
            self.line_table.reserve_exact(MAX_LINE_TABLE_BYTES);
            let line = python.line(frame, memory, &mut self.line_table)?;
            if !self.confirm_text(python, frame, memory) {
                continue;
            }
            let (name, file) = self.text.split_at(name_len);
            return (self.text.len() <= MAX_TEXT_BYTES).then_some(PythonLine {
                name: Text(name),
                file: Text(file),
                line,
                is_library: false,
            });
        }
        None
    }

    /// Whether `text` really is the name and the file of the frame's function.
    ///
    /// Code that `eval` has made may be freed between two reads, and the memory of its names may
    /// then hold a string of the program's data, which must stay out of the run. A loop can also put
    /// new code at the same address at once. So the text must come out the same many times in a row,
    /// each time from a code object that is alive.
    fn confirm_text(
        &mut self,
        python: &Sampled,
        frame: PythonFrame,
        memory: &mut SharedMemory,
    ) -> bool {
        if self.confirmed.contains(&self.text) {
            return true;
        }
        let mut again = Vec::new();
        let is_confirmed = (0..CONFIRMATIONS).all(|_| {
            memory.forget_copies();
            again.clear();
            python.has_live_code(frame, memory)
                && python.describe(frame, memory, &mut again).is_some()
                && again == self.text
        });
        is_confirmed && self.confirmed.insert(again)
    }
}

impl Watcher for LineSampler {
    fn look(&mut self, write: &mut dyn FnMut(Record) -> bool) -> Option<Duration> {
        let now = Instant::now();
        let Some(python) = sampled::get() else {
            // The interpreter may be about to start.
            return (super::is_linked() && now < self.active_until).then_some(PERIOD);
        };
        if recorder::is_pause_on() {
            return None;
        }
        let own_cpu = || Duration::from_nanos(ticks::cpu_ns(os::tid()).unwrap_or(0));
        let cpu_before = own_cpu();
        let mut memory = self.memory.take().or_else(|| SharedMemory::open().ok())?;
        memory.forget_copies();
        if now - self.refreshed >= REFRESH_PERIOD {
            self.refresh(python, &mut memory, now);
            // The file stops working if the process's first thread ends.
            if self.threads.is_empty() {
                return None;
            }
        }
        self.sample_threads(python, &mut memory, write);
        self.memory = self.may_keep_files_open.then_some(memory);
        self.cost = (7 * self.cost + own_cpu().saturating_sub(cpu_before)) / 8;

        let jitter = (clock::now().0 % 101) as u32;
        let period = PERIOD.max(self.cost * TIME_SHARE_DIVISOR) * (150 + jitter) / 200;
        let is_active = now < self.active_until || self.used * IDLE_SHARE_DIVISOR >= REFRESH_PERIOD;
        is_active.then_some(period)
    }
}
