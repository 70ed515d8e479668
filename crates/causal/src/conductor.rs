//! Chooses and times the experiments, while the program runs.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::Result;
use lanescope_format::causal::{Board, LocationId};
use lanescope_format::time::Nanos;
use lanescope_launch::Recording;
use lanescope_terminal::Warnings;
use regex_lite::Regex;

use crate::Settings;
use crate::locations::Locations;
use crate::prediction::{Experiment, Progress};

/// An experiment lasts at least this long, and for at least [`LEAST_VISITS`] visits to progress
/// points.
const LEAST_LENGTH: Duration = Duration::from_millis(100);
const LEAST_VISITS: u64 = 3;
/// How long to sleep between two polls of the shared memory.
const PAUSE: Duration = Duration::from_millis(2);
/// The shorter sleep while a visit is awaited, since an experiment begins and ends at one.
const SHORT_PAUSE: Duration = Duration::from_micros(250);
/// How long a visit is awaited with short sleeps. Past it, their precision is not worth their cost.
const SHORT_PAUSES_FOR: Duration = Duration::from_millis(100);
/// An experiment is dropped if more than this share of its samples had no location yet, since it
/// would understate the gain.
const MAX_UNRESOLVED_SHARE: f64 = 0.03;

/// The shared counters at one moment. An experiment is the difference of two readings.
struct Reading {
    time: Nanos,
    delay_ns: u64,
    progress: Vec<Progress>,
    sampled_ns: Vec<u64>,
    unresolved_ns: u64,
}

pub struct Conductor<'a> {
    board: &'static Board,
    settings: &'a Settings,
    pub locations: Locations,
    wanted_points: Vec<Regex>,
    /// The name of each progress point by index, or `None` for one that is not used.
    pub points: Vec<Option<String>>,
    cycle: Vec<u8>,
    /// How many experiments each location has had.
    turns: HashMap<usize, usize>,
    /// Each location's CPU time when the last experiment was chosen.
    sampled_ns: Vec<u64>,
    /// The total time that each point's ranges have been open.
    open_ns: Vec<f64>,
    /// When `open_ns` was last added to, on a clock that leaves out the delays.
    last_poll_ns: i64,
    pub experiments: Vec<Experiment>,
}

fn load(counter: &AtomicU64) -> u64 {
    counter.load(Relaxed)
}

impl<'a> Conductor<'a> {
    pub fn new(board: &'static Board, settings: &'a Settings) -> Result<Self> {
        Ok(Self {
            board,
            settings,
            locations: Locations::new(board, settings)?,
            wanted_points: settings
                .points
                .iter()
                .map(|pattern| Regex::new(pattern))
                .collect::<Result<_, _>>()?,
            points: Vec::new(),
            cycle: settings.cycle(),
            turns: HashMap::new(),
            sampled_ns: Vec::new(),
            open_ns: Vec::new(),
            last_poll_ns: 0,
            experiments: Vec::new(),
        })
    }

    /// Each location's CPU time, over all runs so far.
    pub fn sampled_ns(&self) -> Vec<u64> {
        self.board.sampled_ns[..self.locations.all.len()]
            .iter()
            .map(load)
            .collect()
    }

    /// Runs the program, and returns its status.
    pub fn run_once(&mut self, recording: &Recording, warnings: &mut Warnings) -> Result<u8> {
        let whole_run = self.settings.end_to_end.then(|| self.choose(false));
        whole_run
            .flatten()
            .inspect(|(location, speedup_percent)| self.begin(*location, *speedup_percent));
        let is_over = AtomicBool::new(false);
        let conduct = || match whole_run {
            Some(choice) => self.time_whole_run(choice, &is_over),
            None => self.conduct(&is_over),
        };
        std::thread::scope(|scope| {
            let mut thread = None;
            let started = || thread = Some(scope.spawn(conduct));
            let status = lanescope_launch::record_with(
                recording,
                &mut |warning| warnings.say(warning),
                started,
            );
            is_over.store(true, Relaxed);
            if let Some(thread) = thread {
                thread.thread().unpark();
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
            Ok(status?)
        })
    }

    /// Runs experiments for as long as the program runs. Each begins and ends at a visit.
    fn conduct(&mut self, is_over: &AtomicBool) {
        let start = Instant::now();
        let delay = self.settings.delay;
        let duration = self.settings.duration.unwrap_or(Duration::MAX);
        self.wait(is_over, PAUSE, |_| start.elapsed() >= delay);
        while start.elapsed() < delay.saturating_add(duration) && self.try_one(is_over).is_some() {}
        self.board.begin_experiment(LocationId(0), 0);
        self.wait(is_over, PAUSE, |_| false);
    }

    /// Runs one experiment, or waits a little if there is no sample to choose by. Returns `None` if
    /// the program ends first.
    fn try_one(&mut self, is_over: &AtomicBool) -> Option<()> {
        let Some((location, speedup_percent)) = self.choose(true) else {
            self.board.begin_experiment(LocationId(0), 0);
            let start = Instant::now();
            return self.wait(is_over, PAUSE, |_| start.elapsed() >= LEAST_LENGTH / 4);
        };
        self.begin(location, speedup_percent);
        self.await_visit(is_over)?;
        let first = self.read();
        let start = Instant::now();
        let visits = self.visits();
        self.wait(is_over, PAUSE, |this| {
            start.elapsed() >= LEAST_LENGTH && this.visits() + 1 >= visits + LEAST_VISITS
        })?;
        self.await_visit(is_over)?;
        self.keep(location, speedup_percent, &first, &self.read());
        Some(())
    }

    /// Times the whole run as one experiment. The first run has no `choice`, and only shows where
    /// the time goes.
    fn time_whole_run(&mut self, choice: Option<(usize, u8)>, is_over: &AtomicBool) {
        let first = self.read();
        self.wait(is_over, PAUSE, |_| false);
        if let Some((location, speedup_percent)) = choice {
            self.keep(location, speedup_percent, &first, &self.read());
        }
    }

    /// Chooses the next location and its speedup. Locations get their turns in proportion to their
    /// samples: with `recent`, those since the last choice, and otherwise all.
    fn choose(&mut self, recent: bool) -> Option<(usize, u8)> {
        let now = self.sampled_ns();
        let before = std::mem::replace(&mut self.sampled_ns, now.clone());
        let weight =
            |location: usize| now[location] - before.get(location).filter(|_| recent).unwrap_or(&0);
        // A location's claim is its weight over the cycles that it would then have had. A cycle
        // that has begun counts as half, so that it tends to be finished before another starts.
        let claim = |location: &usize| {
            let turns = self.turns.get(location).copied().unwrap_or(0);
            weight(*location)
                / (turns / self.cycle.len() * 2 + 2 - usize::from(turns % self.cycle.len() > 0))
                    as u64
        };
        let location = (1..now.len())
            .filter(|location| weight(*location) > 0)
            .max_by_key(claim)?;
        Some((
            location,
            self.cycle[self.turns.get(&location).unwrap_or(&0) % self.cycle.len()],
        ))
    }

    fn begin(&mut self, location: usize, speedup_percent: u8) {
        self.board
            .begin_experiment(LocationId(location as u16), speedup_percent);
        self.last_poll_ns = Nanos::now().0;
    }

    /// Stores the experiment that lies between two readings, unless too many of its samples were
    /// unresolved.
    fn keep(&mut self, location: usize, speedup_percent: u8, first: &Reading, last: &Reading) {
        let sampled = last
            .sampled_ns
            .iter()
            .enumerate()
            .map(|(at, ns)| (at, ns - first.sampled_ns.get(at).unwrap_or(&0)));
        let sampled_ns: BTreeMap<_, _> = sampled.filter(|(_, ns)| *ns > 0).collect();
        let unresolved_ns = last.unresolved_ns - first.unresolved_ns;
        if unresolved_ns as f64
            > MAX_UNRESOLVED_SHARE * (unresolved_ns + sampled_ns.values().sum::<u64>()) as f64
        {
            return;
        }
        let progress = last.progress.iter().enumerate().map(|(point, last)| {
            let first = first.progress.get(point).copied().unwrap_or_default();
            Progress {
                visits: last.visits - first.visits,
                arrivals: last.arrivals - first.arrivals,
                departures: last.departures - first.departures,
                open: last.open,
                open_ns: last.open_ns - first.open_ns,
            }
        });
        let whole_run = Progress {
            visits: 1,
            ..Progress::default()
        };
        *self.turns.entry(location).or_default() += 1;
        self.experiments.push(Experiment {
            location,
            speedup_percent,
            start_ns: first.time.0 as u64,
            elapsed_ns: (last.time.0 - first.time.0) as u64,
            delay_ns: last.delay_ns - first.delay_ns,
            progress: if self.settings.end_to_end {
                vec![whole_run]
            } else {
                progress.collect()
            },
            sampled_ns,
        });
    }

    /// The counters of each progress point. They are zero for a point that is not used.
    fn progress(&self) -> impl Iterator<Item = Progress> {
        let points = self
            .board
            .points
            .values()
            .zip(&self.points)
            .zip(&self.open_ns);
        points.map(|((point, name), open_ns)| {
            let [visits, departures, arrivals] =
                [&point.visits, &point.departures, &point.arrivals]
                    .map(|counter| load(&counter.count));
            let progress = Progress {
                visits,
                arrivals,
                departures,
                open: arrivals.saturating_sub(departures),
                open_ns: *open_ns,
            };
            name.as_ref().map(|_| progress).unwrap_or_default()
        })
    }

    pub fn visits(&self) -> u64 {
        self.progress()
            .map(|progress| progress.visits + progress.departures)
            .sum()
    }

    fn read(&self) -> Reading {
        Reading {
            time: Nanos::now(),
            delay_ns: self.board.delay().nanos(),
            progress: self.progress().collect(),
            sampled_ns: self.sampled_ns(),
            unresolved_ns: load(&self.board.unresolved_ns),
        }
    }

    fn await_visit(&mut self, is_over: &AtomicBool) -> Option<()> {
        let start = Instant::now();
        let visits = self.visits();
        self.wait(is_over, SHORT_PAUSE, |this| {
            this.visits() > visits || start.elapsed() > SHORT_PAUSES_FOR
        })?;
        self.wait(is_over, PAUSE, |this| this.visits() > visits)
    }

    /// Polls until `is_done`. Returns `None` if the program ends first.
    fn wait(
        &mut self,
        is_over: &AtomicBool,
        pause: Duration,
        is_done: impl Fn(&Self) -> bool,
    ) -> Option<()> {
        loop {
            self.poll();
            if is_done(self) {
                return Some(());
            }
            if is_over.load(Relaxed) {
                return None;
            }
            std::thread::park_timeout(pause);
        }
    }

    /// Takes in new progress points, adds to the time that ranges have been open, and answers the
    /// agents' requests.
    fn poll(&mut self) {
        while let Some(name) = self.board.points.name(self.points.len()) {
            let name = lanescope_model::text::from_bytes(&name);
            let is_wanted = self.wanted_points.is_empty()
                || self
                    .wanted_points
                    .iter()
                    .any(|pattern| pattern.is_match(&name));
            self.points.push(is_wanted.then_some(name));
            self.open_ns.push(0.0);
        }
        let clock_ns = Nanos::now().0 - self.board.delay().nanos() as i64;
        let passed_ns = (clock_ns - std::mem::replace(&mut self.last_poll_ns, clock_ns)) as f64;
        let open: Vec<_> = self.progress().map(|progress| progress.open).collect();
        self.open_ns
            .iter_mut()
            .zip(open)
            .for_each(|(total, open)| *total += passed_ns * open as f64);
        self.locations.answer();
    }
}
