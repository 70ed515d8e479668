//! Fits each host's clock to the first host's, with one offset and one drift, from what their ranks
//! exchanged.
//!
//! Hosts are placed one by one, each within the bounds that its `ties` to those before it set.
//! Where ties among many hosts still disagree, whole clocks are then moved, and if need be tilted,
//! until none does. No single event is ever moved.

mod line;
mod repair;
mod ties;

use lanescope_model::{Fit, shared_hash};
use rustc_hash::{FxHashMap, FxHashSet};

use self::line::{Corridor, Line};
pub use self::ties::Ties;
use crate::parallel::MAX_THREADS;
use crate::{Result, Trace};

const ERROR_PASSES: usize = 3;

pub fn needs_fits(trace: &Trace) -> bool {
    !trace.clocks().is_empty() && trace.as_run().is_some_and(|run| !run.has_fits())
}

/// Reads the ties of a trace, which may be a share of one that has this many `processes`.
pub fn find_ties(trace: &Trace, processes: usize) -> Result<Ties> {
    let new = || Ties::new(processes);
    let shares = trace.share_out_processes(MAX_THREADS, new, |ties, process| {
        ties.add_process(trace, process)
    })?;
    let mut ties = new();
    ties.by_process
        .extend(shares.into_iter().flat_map(|share| share.by_process));
    Ok(ties)
}

/// What one host's ranks have of a tie: their last start and their first end, since the host's
/// first process began.
#[derive(Clone, Copy)]
struct Side {
    tie: u64,
    host: usize,
    start: f64,
    end: f64,
}

/// One host's sides, each with the index of its tie.
type Sides<'a> = Vec<(usize, &'a Side)>;

#[derive(Clone, Default)]
struct Host {
    /// The start of the host's first process, counted from the start of the trace.
    anchor: f64,
    line: Line,
}

/// The last start and the first end of a tie.
#[derive(Clone, Copy)]
struct Window(f64, f64);

impl Window {
    const OPEN: Self = Self(f64::NEG_INFINITY, f64::INFINITY);

    fn narrow(&mut self, Self(start, end): Self) {
        *self = Self(self.0.max(start), self.1.min(end));
    }
}

impl Host {
    fn corridor(&self, sides: &Sides, windows: &[Window]) -> Corridor {
        Corridor::new(
            sides
                .iter()
                .map(|(tie, side)| (side.end, windows[*tie].0 - self.anchor - side.end)),
            sides
                .iter()
                .map(|(tie, side)| (side.start, windows[*tie].1 - self.anchor - side.start)),
        )
    }

    fn window(&self, side: &Side) -> Window {
        let placed = |time: f64| {
            if time.is_finite() {
                self.anchor + time + self.line.at(time)
            } else {
                time
            }
        };
        Window(placed(side.start), placed(side.end))
    }
}

/// Returns a fit for each of the trace's clocks.
pub fn fit(trace: &Trace, shares: Vec<Ties>) -> Vec<Fit> {
    let anchors: Vec<_> = trace
        .clocks()
        .iter()
        .map(|clock| {
            clock
                .processes
                .first()
                .map_or(trace.start_ns(), |id| trace.process(*id).start_ns)
        })
        .collect();
    let hosts = anchors.iter().map(|anchor| Host {
        anchor: (anchor - trace.start_ns()) as f64,
        ..Host::default()
    });
    solve(sides(trace, shares, &anchors), hosts.collect())
}

fn sides(trace: &Trace, shares: Vec<Ties>, anchors: &[i64]) -> Vec<Side> {
    let clocks = trace.clocks().iter().enumerate();
    let hosts: FxHashMap<_, _> = clocks
        .flat_map(|(host, clock)| clock.processes.iter().map(move |id| (*id, host)))
        .collect();
    let mut by_process: Vec<_> = shares
        .into_iter()
        .flat_map(|share| share.by_process)
        .collect();
    by_process.sort_by_key(|(process, _)| *process);
    let mut sides = Vec::new();
    let mut attempts = FxHashMap::<_, u32>::default();
    for (process, own) in by_process {
        // A job that is started again has the same series again.
        let host = hosts[&process];
        let rank = trace.process(process).rank.ok_or(process);
        for series in own.iter().map(|side| side.series).collect::<FxHashSet<_>>() {
            *attempts.entry((rank, series)).or_default() += 1;
        }
        let since = |time_ns: i64| match time_ns {
            i64::MIN | i64::MAX => time_ns as f64 * f64::INFINITY,
            _ => (time_ns - anchors[host]) as f64,
        };
        sides.extend(own.into_iter().map(|side| Side {
            tie: shared_hash((side.series, side.number, attempts[&(rank, side.series)])),
            host,
            start: since(side.start_ns),
            end: since(side.end_ns),
        }));
    }
    sides
}

fn solve(mut sides: Vec<Side>, mut hosts: Vec<Host>) -> Vec<Fit> {
    sides.sort_unstable_by_key(|side| (side.tie, side.host));
    sides.dedup_by(|other, side| {
        let is_same = (other.tie, other.host) == (side.tie, side.host);
        if is_same {
            side.start = side.start.max(other.start);
            side.end = side.end.min(other.end);
        }
        is_same
    });
    let ties: Vec<_> = sides
        .chunk_by(|one, next| one.tie == next.tie)
        .filter(|tie| tie.len() > 1)
        .collect();
    let mut by_host = vec![Vec::new(); hosts.len()];
    for (index, tie) in ties.iter().enumerate() {
        tie.iter()
            .for_each(|side| by_host[side.host].push((index, side)));
    }
    let order = place_all(&ties, &by_host, &mut hosts);
    let hosts = repair::settle(&ties, &hosts).unwrap_or(hosts);
    let errors = errors(ties.len(), &by_host, &hosts, order);

    let latest_starts: Vec<_> = ties.iter().map(|tie| latest_start(tie, &hosts)).collect();
    let fit = |((host, sides), [below, above]): ((&Host, &Sides), [f64; 2])| Fit {
        offset_ns: host.line.offset.round() as i64,
        drift_ppm: host.line.slope * 1e6,
        error_ns: Some(below.max(above))
            .filter(|error| error.is_finite())
            .map(|error| error.ceil() as i64),
        ties: sides.len() as u64,
        violations: sides
            .iter()
            .filter(|(tie, side)| host.window(side).1 < latest_starts[*tie])
            .count() as u64,
    };
    hosts.iter().zip(&by_host).zip(errors).map(fit).collect()
}

/// Fits the hosts one by one, and returns their order. The next is always the host with the most
/// ties to those before it.
fn place_all(ties: &[&[Side]], by_host: &[Sides], hosts: &mut [Host]) -> Vec<usize> {
    let mut windows = vec![Window::OPEN; ties.len()];
    let mut is_met = vec![false; ties.len()];
    let mut met = vec![Some(0_usize); hosts.len()];
    let mut order = Vec::new();
    while let Some(index) = (0..hosts.len())
        .rev()
        .max_by_key(|host| met[*host])
        .filter(|host| met[*host].take().is_some())
    {
        let host = &mut hosts[index];
        let sides = &by_host[index];
        // The ranks of a collective leave it at about the same time.
        let hints = sides.iter().filter(|(_, side)| side.start.is_finite());
        let hints = hints.map(|(tie, side)| (side.end, windows[*tie].1 - host.anchor - side.end));
        let mut hints: Vec<_> = hints.filter(|(_, value)| value.is_finite()).collect();
        // In a ring its other bound comes by way of later hosts. With none to come, its wall clock
        // is the better guess.
        let has_both = sides.iter().any(|(_, it)| it.start.is_finite())
            && sides.iter().any(|(_, it)| it.end.is_finite());
        let corridor = host.corridor(sides, &windows);
        host.line = corridor
            .hug()
            .filter(|_| has_both)
            .unwrap_or_else(|| corridor.fit(&mut hints));
        for (tie, side) in sides {
            windows[*tie].narrow(host.window(side));
            if !std::mem::replace(&mut is_met[*tie], true) {
                ties[*tie]
                    .iter()
                    .for_each(|side| met[side.host] = met[side.host].map(|count| count + 1));
            }
        }
        order.push(index);
    }
    order
}

/// Returns how far below and above its line each host's true one can lie. The bounds spread from
/// the first host, to and fro.
fn errors(ties: usize, by_host: &[Sides], hosts: &[Host], mut order: Vec<usize>) -> Vec<[f64; 2]> {
    let mut sure_windows = vec![Window::OPEN; ties];
    let mut errors = vec![[f64::INFINITY; 2]; hosts.len()];
    for _ in 0..ERROR_PASSES {
        for index in order.iter().copied() {
            let host = &hosts[index];
            let sides = &by_host[index];
            let times = sides
                .iter()
                .flat_map(|(_, side)| [side.start, side.end])
                .filter(|time| time.is_finite());
            let span = [times.clone().reduce(f64::min), times.reduce(f64::max)]
                .map(Option::unwrap_or_default);
            let found = if index == 0 {
                [0.0; 2]
            } else {
                host.corridor(sides, &sure_windows)
                    .errors_of(host.line, span)
            };
            let [below, above] = [0, 1].map(|side| found[side].min(errors[index][side]));
            errors[index] = [below, above];
            for (tie, side) in sides {
                let Window(start, end) = host.window(side);
                sure_windows[*tie].narrow(Window(start - below, end + above));
            }
        }
        order.reverse();
    }
    errors
}

fn latest_start(tie: &[Side], hosts: &[Host]) -> f64 {
    tie.iter()
        .map(|side| hosts[side.host].window(side).0)
        .fold(f64::NEG_INFINITY, f64::max)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const ROUND: f64 = 2e8;

    /// What a host's clock reads at a true time, where `line` is the right correction.
    fn reading(line: Line, time: f64) -> f64 {
        (time - line.offset) / (1.0 + line.slope)
    }

    proptest! {
            #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() })]

            #[test]
            fn skewed_hosts_line_up_within_the_stated_error(
                skews in prop::collection::vec((-5e9..5e9, -1e-4..1e-4), 1..6),
                delays in prop::collection::vec(2e3..3e5, 97),
                is_ring in any::<bool>(),
                lateness in prop::sample::select(vec![0.0, 5e7]),
            ) {
                let truth: Vec<_> = [(0.0, 0.0)].into_iter().chain(skews).map(|(offset, slope)| Line { offset, slope }).collect();
    let mut sides = Vec::new();
    let mut delays = delays.into_iter().cycle();
                let mut add = |tie: usize, host: usize, start: f64, end: f64| {
                    sides.push(Side { tie: tie as u64, host, start: reading(truth[host], start), end: reading(truth[host], end) })
                };
                for (round, host) in (0..200).flat_map(|round| (0..truth.len()).map(move |host| (round, host))) {
    let now = round as f64 * ROUND;
    let delay = delays.next().unwrap();
                    if is_ring {
                        add(round * 8 + host, host, now, f64::INFINITY);
                        add(round * 8 + host, (host + 1) % truth.len(), f64::NEG_INFINITY, now + delay);
                    } else {
                        add(round, host, now - delay - if host == 1 { 0.0 } else { lateness }, now + delays.next().unwrap());
                    }
                }
                let fits = solve(sides, vec![Host::default(); truth.len()]);
                for (fit, truth) in fits.iter().zip(&truth) {
                    let line = Line { offset: fit.offset_ns as f64, slope: fit.drift_ppm / 1e6 };
                    let miss = [0.0, 199.0 * ROUND].map(|time| (line.at(reading(*truth, time)) - truth.at(reading(*truth, time))).abs());
                    let miss = miss[0].max(miss[1]);
                    prop_assert_eq!(fit.violations, 0);
                    prop_assert!(miss <= fit.error_ns.unwrap() as f64 + 2.0, "{} {:?}", miss, fit);
                    prop_assert!(miss < 1e6, "{} {:?}", miss, fit);
                }
            }
        }

    /// The first host is slow to leave each collective, so it bounds the drift of the others far
    /// less than they do.
    #[test]
    fn hosts_that_are_tied_closely_to_each_other_and_loosely_to_the_first_line_up() {
        for seed in 0..60_u64 {
            let random = |key: (u64, usize, u8)| (shared_hash((seed, key)) % 1000) as f64 / 1000.0;
            let mut sides = Vec::new();
            for (tie, host) in (0..60).flat_map(|tie| (0..4).map(move |host| (tie, host))) {
                let truth = Line {
                    offset: 1e9 * host as f64,
                    slope: (random((0, host, 0)) - 0.5) * 4e-4,
                };
                let slack = 10_f64.powf(2.0 + 4.0 * random((0, host, 1)));
                let [start, end] = [(-slack, 2), (slack, 3)].map(|(slack, key)| {
                    reading(
                        truth,
                        tie as f64 * 5e6 + slack * (0.2 + random((tie, host, key))),
                    )
                });
                sides.push(Side {
                    tie,
                    host,
                    start,
                    end,
                });
            }
            let fits = solve(sides, vec![Host::default(); 4]);
            assert!(
                fits.iter().all(|fit| fit.violations == 0),
                "{seed}: {fits:?}"
            );
        }
    }

    #[test]
    fn a_clock_that_steps_has_violations_and_one_with_no_ties_no_error() {
        let side = |tie: u64, host, shift: f64| Side {
            tie,
            host,
            start: tie as f64 * ROUND + shift,
            end: tie as f64 * ROUND + shift + 1e4,
        };
        let sides = (0..30).flat_map(|tie| {
            [
                side(tie, 0, 0.0),
                side(tie, 1, if (10..20).contains(&tie) { 1e7 } else { 0.0 }),
            ]
        });
        let fits = solve(sides.collect(), vec![Host::default(); 3]);
        assert!(
            fits[0].violations + fits[1].violations >= 10 && fits[1].error_ns > Some(4_000_000),
            "{fits:?}"
        );
        assert_eq!(fits[2], Fit::default());
    }
}
