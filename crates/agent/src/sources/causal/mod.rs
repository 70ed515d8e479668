//! The program's side of a causal profile. To see what would happen if some code were faster, each
//! sample in it holds every other thread back by the time that it would have saved.

pub mod delays;
pub mod points;
mod waits;

use std::any::Any;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use lanescope_format::causal::{Board, LocationId};
use lanescope_format::loss::LossCode;
use lanescope_sys::scheduler::Times;

use crate::core::session::Session;
use crate::core::source::Source;
use crate::core::{process, recorder};
use crate::sources::shared::code::modules::{self, Modules};
use crate::sources::shared::code::walker::Walker;
use crate::sources::shared::ticks::{self, Listener, Round, Tick, WatchedThread};

const PERIOD: Duration = Duration::from_millis(1);
const MAX_FRAMES: usize = 256;

static BOARD: OnceLock<&'static Board> = OnceLock::new();

/// Returns the memory that is shared with the experiments' driver, if this is a causal profile.
#[inline(always)]
pub fn board() -> Option<&'static Board> {
    BOARD.get().copied()
}

/// The source that carries out a causal profile's experiments.
pub struct Causal;

impl Source for Causal {
    /// The board is opened this early because a library's constructor may ask for a progress point.
    fn prepare(&self, session: &'static Session) {
        if !session.settings.options.causal {
            return;
        }
        match Board::open(&Board::path_for(&session.settings.run_folder)) {
            Ok(board) => {
                let _ = BOARD.set(board);
                waits::add_wrappers();
                process::wrap_waits_for_children(|wait| delays::while_blocked(wait));
            }
            Err(error) => recorder::report_loss(
                LossCode::OptionIgnored,
                format!(
                    "a process took no part in the experiments: their board cannot be opened: {error}"
                ),
                "run all of the program on one host, as one user",
            ),
        }
    }

    fn start(&self, _: &'static Session) {
        if let Some(board) = board() {
            delays::begin_thread(board.delay());
            ticks::start(Box::new(Experimenter(board)), Some(PERIOD));
        }
    }

    fn after_fork(&self, session: &'static Session) {
        self.start(session);
    }

    fn stop(&self) {
        delays::end_thread();
    }
}

struct Experimenter(&'static Board);

#[derive(Default)]
struct PerThread {
    walker: Mutex<Walker>,
    /// The thread's time on a core and in the run queue, as far as it has been added to the
    /// board's.
    scheduled_ns: [AtomicU64; 2],
}

impl Experimenter {
    /// Decides whether a sample belongs to the frame at `address`. It continues past code that is
    /// out of scope, and breaks with `None` at code that is not resolved yet.
    fn judge(&self, modules: &Modules, address: usize) -> ControlFlow<Option<LocationId>> {
        let Some((loaded, place)) = modules.at(address).zip(modules.locate(address)) else {
            return ControlFlow::Continue(());
        };
        let module = self
            .0
            .modules
            .find_or_add(loaded.module.path.as_os_str().as_bytes());
        let is_in_scope = |module: &usize| {
            self.0
                .modules
                .get(*module)
                .is_some_and(|entry| !entry.is_out_of_scope.load(Relaxed))
        };
        match module
            .filter(is_in_scope)
            .map(|module| self.0.location(module, place.address))
        {
            None | Some(Some(LocationId(0))) => ControlFlow::Continue(()),
            Some(location) => ControlFlow::Break(location),
        }
    }
}

impl Listener for Experimenter {
    fn round_period(&self) -> Duration {
        Duration::from_millis(100)
    }

    /// Only the C library's threads take part, since any other has no thread-locals in which to
    /// keep its debt.
    fn wants(&self, thread: &WatchedThread) -> bool {
        thread.pthread.is_some()
    }

    fn attach(&self, _: &WatchedThread) -> Box<dyn Any + Send + Sync> {
        Box::<PerThread>::default()
    }

    /// The sample belongs to the innermost frame that is in scope.
    fn tick(
        &self,
        Tick {
            thread,
            registers,
            mut memory,
            cpu_ns,
        }: Tick,
    ) {
        let Some(Ok(mut walker)) = thread
            .attachment::<PerThread>()
            .map(|own| own.walker.try_lock())
        else {
            return;
        };
        let mut location = Some(LocationId(0));
        let mut frames = 0..MAX_FRAMES;
        modules::with(|modules| {
            walker.walk(modules, &mut memory, registers, |frame| {
                match frames.next() {
                    Some(_) => self
                        .judge(modules, frame.address)
                        .map_break(|found| location = found),
                    None => ControlFlow::Break(()),
                }
            })
        });
        delays::count_sample(self.0, location, cpu_ns);
    }

    fn round(&self, threads: &[Arc<WatchedThread>], _: Round) {
        for (thread, own) in threads
            .iter()
            .filter_map(|thread| Some((thread, thread.attachment::<PerThread>()?)))
        {
            let text = String::from_utf8(thread.read_file("schedstat").unwrap_or_default())
                .unwrap_or_default();
            let times = Times::parse(&text).into_iter();
            let times = times.flat_map(|times| [times.running_ns, times.ready_ns]);
            for ((total, known), now) in
                self.0.scheduled_ns.iter().zip(&own.scheduled_ns).zip(times)
            {
                total.fetch_add(now.saturating_sub(known.swap(now, Relaxed)), Relaxed);
            }
        }
    }
}
