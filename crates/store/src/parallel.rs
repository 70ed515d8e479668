//! Spreads work over the cores. Every thread ends with the value that started it, since a command
//! may go on to launch a program, which it can do only while it has one thread.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

/// Each thread holds a few decoded blocks, so their number bounds the memory.
pub(crate) const MAX_THREADS: usize = 8;

/// The threads that this module has started and that still work. Nested work sees from it that the
/// cores are taken.
static HELPERS: AtomicUsize = AtomicUsize::new(0);

/// Returns how many cores this process may use.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// The right to keep one more core busy, until it is dropped.
pub(crate) struct SpareCore(());

impl SpareCore {
    pub fn take() -> Option<Self> {
        let add_one = |helpers| (helpers + 1 < cores().min(MAX_THREADS)).then_some(helpers + 1);
        HELPERS
            .fetch_update(Relaxed, Relaxed, add_one)
            .ok()
            .map(|_| Self(()))
    }
}

impl Drop for SpareCore {
    fn drop(&mut self) {
        HELPERS.fetch_sub(1, Relaxed);
    }
}

/// Gives each item to one of at most `max_workers` workers, and returns the workers' states.
pub(crate) fn share_out<I: Sync, S: Send, E: Send>(
    items: &[I],
    max_workers: usize,
    new_state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &I) -> Result<(), E> + Sync,
) -> Result<Vec<S>, E> {
    let next = AtomicUsize::new(0);
    let worker = |_core: Option<SpareCore>| {
        let mut state = new_state();
        while let Some(item) = items.get(next.fetch_add(1, Relaxed)) {
            work(&mut state, item)?;
        }
        Ok(state)
    };
    thread::scope(|scope| {
        let spawn = |_| {
            let core = SpareCore::take();
            scope.spawn(|| worker(core))
        };
        let helpers: Vec<_> = (1..cores().min(max_workers).min(items.len()))
            .map(spawn)
            .collect();
        let own = worker(None);
        let joined = helpers
            .into_iter()
            .map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        [own].into_iter().chain(joined).collect()
    })
}

struct Queue<T> {
    /// The next task that no thread has begun.
    unclaimed: usize,
    /// The task whose result the reader wants next.
    wanted: usize,
    end: usize,
    /// No task is begun this far or further ahead of the wanted one.
    lead: usize,
    done: BTreeMap<usize, thread::Result<T>>,
}

struct Tasks<T> {
    work: Box<dyn Fn(usize) -> T + Send + Sync>,
    queue: Mutex<Queue<T>>,
    changed: Condvar,
}

impl<T> Tasks<T> {
    fn lock(&self) -> MutexGuard<'_, Queue<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does one task, or waits for a change if none may be begun.
    fn work_or_wait<'a>(&'a self, mut queue: MutexGuard<'a, Queue<T>>) -> MutexGuard<'a, Queue<T>> {
        let task = queue.unclaimed;
        if task >= queue.end.min(queue.wanted + queue.lead) {
            return self
                .changed
                .wait(queue)
                .unwrap_or_else(PoisonError::into_inner);
        }
        queue.unclaimed += 1;
        drop(queue);
        let outcome = catch_unwind(AssertUnwindSafe(|| (self.work)(task)));
        let mut queue = self.lock();
        queue.done.insert(task, outcome);
        self.changed.notify_all();
        queue
    }
}

/// The results of numbered tasks, in order. Spare cores work ahead of the reader, which takes a
/// task itself rather than wait.
pub struct InOrder<T> {
    tasks: Arc<Tasks<T>>,
    helpers: Vec<JoinHandle<()>>,
}

impl<T: Send + 'static> InOrder<T> {
    pub fn new(count: usize, work: impl Fn(usize) -> T + Send + Sync + 'static) -> Self {
        let queue = Queue {
            unclaimed: 0,
            wanted: 0,
            end: count,
            lead: 1,
            done: BTreeMap::new(),
        };
        let tasks = Tasks {
            work: Box::new(work),
            queue: Mutex::new(queue),
            changed: Condvar::new(),
        };
        Self {
            tasks: Arc::new(tasks),
            helpers: Vec::new(),
        }
    }

    fn add_helper(&mut self, core: SpareCore) {
        let tasks = self.tasks.clone();
        let help = move || {
            let _core = core;
            let mut queue = tasks.lock();
            while queue.unclaimed < queue.end {
                queue = tasks.work_or_wait(queue);
            }
        };
        // Where no thread can be started, the reader does all the work.
        self.helpers.extend(thread::Builder::new().spawn(help));
    }
}

impl<T: Send + 'static> Iterator for InOrder<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        const LEAST_TASKS_FOR_HELP: usize = 3;
        let mut queue = self.tasks.lock();
        if queue.wanted >= queue.end {
            return None;
        }
        // Helpers join one at a time, so a reader that stops early has wasted little, and a core
        // that other work has left is soon used.
        if queue.end - queue.unclaimed >= LEAST_TASKS_FOR_HELP
            && let Some(core) = SpareCore::take()
        {
            queue.lead += 3;
            drop(queue);
            self.add_helper(core);
            queue = self.tasks.lock();
        }
        loop {
            let wanted = queue.wanted;
            if let Some(outcome) = queue.done.remove(&wanted) {
                queue.wanted += 1;
                drop(queue);
                self.tasks.changed.notify_all();
                return Some(outcome.unwrap_or_else(|panic| resume_unwind(panic)));
            }
            queue = self.tasks.work_or_wait(queue);
        }
    }
}

impl<T> Drop for InOrder<T> {
    fn drop(&mut self) {
        self.tasks.lock().end = 0;
        self.tasks.changed.notify_all();
        self.helpers.drain(..).for_each(|helper| _ = helper.join());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_in_order() {
        assert!(InOrder::new(5000, |task| task * 2).eq((0..5000).map(|task| task * 2)));
    }

    #[test]
    fn a_reader_that_stops_early_leaves_the_rest_undone() {
        let begun = Arc::new(AtomicUsize::new(0));
        let counter = begun.clone();
        assert_eq!(
            InOrder::new(5000, move |_| counter.fetch_add(1, Relaxed))
                .take(2)
                .count(),
            2
        );
        assert!(begun.load(Relaxed) < 20);
        assert_eq!(Arc::strong_count(&begun), 1);
    }

    #[test]
    #[should_panic = "task 70"]
    fn a_panic_reaches_the_reader() {
        InOrder::new(100, |task| assert!(task != 70, "task 70")).for_each(drop);
    }
}
