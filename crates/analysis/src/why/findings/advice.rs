//! Gives a verdict its place, and words that say what was seen and what to do, with figures.

use std::collections::BTreeMap;
use std::io;

use lanescope_knowledge::advice;
use lanescope_model::units::{bytes, counted, duration, rate, share};

use super::candidates::Sums;
use super::place::{Nodes, Spot, heaviest};
use super::ranking::{Facts, Verdict};
use super::topics::Topics;
use crate::compilations::Compiled;
use crate::why::cause::Cause;
use crate::why::process::op::{OpClass};
use crate::why::process::tree::Kind;
use crate::why::program::Model;
use crate::why::program::walk::ThreadId;
use crate::why::replay::percent;
use crate::why::{Finding, StepTimes};

const MAX_STEPS_LISTED: usize = 4;

pub struct Adviser<'a> {
    pub facts: &'a Facts<'a>,
    pub topics: &'a Topics<'a>,
    pub steps: Option<&'a StepTimes>,
}

/// What the loaders' workers do.
struct Loading {
    workers: usize,
    busy_ns: i64,
    /// The time of the one owner that takes most of `busy_ns`, and its nodes.
    heaviest_ns: i64,
    nodes: Nodes,
}

impl Adviser<'_> {
    fn model(&self) -> &Model {
        self.facts.walk.model
    }

    pub fn finding(&self, verdict: &Verdict) -> io::Result<Option<Finding>> {
        let loading = self
            .loading()
            .filter(|_| verdict.topic.cause == Cause::DataLoading);
        let nodes = loading
            .as_ref()
            .map_or(&verdict.sums.nodes, |loading| &loading.nodes);
        // Of work that is uneven or rare, the call is to change, and not what lies within it.
        let descends = verdict.cause != Cause::Imbalance && !verdict.is_rare();
        let Some(mut spot) = Spot::of(
            self.model(),
            self.topics,
            nodes,
            verdict.topic.cause,
            descends,
        )?
        else {
            return Ok(None);
        };
        let slow_steps = self.slow_steps(verdict);
        let seen = match &loading {
            Some(loading) => self.of_workers(verdict, loading, &spot),
            None => self.seen(verdict, &mut spot)?,
        };
        let sentences = [
            Some(seen),
            self.of_slow_steps(verdict, &slow_steps),
            Some(self.remedy(verdict, &spot)?).filter(|_| loading.is_none()),
        ];

        let doubt = self.facts.outcome.doubt_of(verdict.gain);
        let low = (verdict.gain.min(verdict.other_gain) - doubt).max(0.0);
        let high = (verdict.gain.max(verdict.other_gain) + doubt).min(1.0);
        let known = |share: f64| verdict.is_gain_known.then(|| percent(share));
        let thread = heaviest(verdict.sums.threads.clone()).unwrap_or(0);
        Ok(Some(Finding {
            cause: verdict.cause,
            place: spot.place,
            path: spot.path,
            process: self.facts.walk.threads[thread].process,
            time_ns: verdict.time_ns,
            share_percent: percent(self.share_of(verdict)),
            gain_percent: known(verdict.gain),
            gain_low_percent: known(low),
            gain_high_percent: known(high),
            slow_steps,
            advice: sentences
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" "),
        }))
    }

    /// Returns the share of the time that a verdict takes on a rank, or on all of its threads together.
    fn share_of(&self, verdict: &Verdict) -> f64 {
        let ranks = match verdict.cause {
            Cause::Unknown => return verdict.gain,
            Cause::Imbalance => 1,
            _ => self.facts.walk.program.len(),
        };
        (verdict.time_ns as f64 / ranks as f64 / self.facts.outcome.recorded_ns.max(1.0)).min(1.0)
    }

    /// Returns the function that is compiled again and again, where the recording names it.
    fn recompiled(&self) -> Option<&Compiled> {
        let compiled = self.facts.background.compiled.iter();
        compiled
            .filter(|compiled| compiled.repeats > 0)
            .max_by_key(|compiled| compiled.time_ns)
    }

    /// Words a sum of time as so much a step, or as it is where there are no steps.
    fn per_step(&self, time_ns: i64) -> String {
        let time_ns = time_ns / self.facts.walk.program.len() as i64;
        match self.steps.filter(|steps| steps.steady > 0) {
            Some(steps) => format!(
                "{} a {}",
                duration(time_ns / steps.steady as i64),
                steps.noun()
            ),
            None => duration(time_ns),
        }
    }

    fn loading(&self) -> Option<Loading> {
        let ledger = self.facts.ledger;
        let busy = ledger
            .loaders
            .iter()
            .filter(|(topic, _)| topic.cause != Cause::Waiting);
        let mut by_thread = BTreeMap::<ThreadId, i64>::new();
        for (thread, time_ns) in busy.clone().flat_map(|(_, sums)| &sums.threads) {
            *by_thread.entry(*thread).or_default() += time_ns;
        }
        let nodes = || busy.clone().flat_map(|(_, sums)| &sums.nodes);
        let is_users = |node| self.model().tree[node].context.is_under_users_function;
        // Threads that only pass batches on, or wait for the workers' sockets, are no workers.
        let has_users_code = nodes().any(|(node, _)| is_users(*node));
        let is_working = |node| self.model().tree[node].context.wait.is_none();
        let nodes = || {
            nodes().filter(move |(node, _)| {
                is_users(**node) || (!has_users_code && is_working(**node))
            })
        };
        let owner = heaviest(nodes().map(|(node, time_ns)| (self.topics.owner(*node), *time_ns)))?;
        let mut owned = Nodes::default();
        let mut workers = BTreeMap::<ThreadId, i64>::new();
        for (_, sums) in busy {
            for (node, time_ns) in sums
                .nodes
                .iter()
                .filter(|(node, _)| self.topics.owner(**node) == owner)
            {
                *owned.entry(*node).or_default() += time_ns;
                workers.extend(
                    sums.threads
                        .keys()
                        .map(|thread| (*thread, by_thread[thread])),
                );
            }
        }
        let busy_ns: i64 = workers.values().sum();
        // Each epoch may start its workers afresh, so those that are at work together are counted.
        let together =
            (busy_ns as f64 / self.facts.profile.whole_ns.max(1) as f64 - 0.05).ceil() as usize;
        Some(Loading {
            workers: workers.len().min(together.max(1)),
            busy_ns,
            heaviest_ns: owned.values().sum(),
            nodes: owned,
        })
    }

    fn of_workers(&self, verdict: &Verdict, loading: &Loading, spot: &Spot) -> String {
        let name = &spot.place.name;
        let ranks = self.facts.walk.program.len();
        let workers = loading.workers.div_ceil(ranks);
        let mended_ns = (self.facts.outcome.time_ns(0) * (1.0 - verdict.gain)).max(1.0);
        let needed =
            ((loading.busy_ns as f64 / ranks as f64 / mended_ns).ceil() as usize).max(workers + 1);
        let allowed_ns =
            mended_ns * loading.workers as f64 - (loading.busy_ns - loading.heaviest_ns) as f64;
        let speed_up = loading.heaviest_ns as f64 / allowed_ns;
        let or_faster = match speed_up {
            1.05.. => format!(", or make {name} {speed_up:.1} times as fast"),
            _ => String::new(),
        };
        format!(
            "The program waits {} for its batches. The {} {} of {} time in {name}. Use {needed} workers or more{or_faster}.",
            self.per_step(verdict.time_ns),
            match workers {
                1 => "one worker spends".into(),
                _ => format!("{workers} workers spend"),
            },
            share(loading.heaviest_ns, loading.busy_ns),
            if workers == 1 { "its" } else { "their" },
        )
    }

    /// Says what the trace shows.
    fn seen(&self, verdict: &Verdict, spot: &mut Spot) -> io::Result<String> {
        let model = self.model();
        let sums = verdict.sums;
        let time = self.per_step(verdict.time_ns);
        let name = spot.place.name.clone();
        let innermost = model.places.text(model.tree[spot.heaviest].frame.name)?;
        let blocked_in = match model.tree[spot.heaviest].frame.kind {
            Kind::Wait(_) => format!(", blocked in {innermost}"),
            _ => String::new(),
        };
        let elsewhere = self.elsewhere(sums);
        Ok(match verdict.cause {
            Cause::DataLoading => format!("Loading takes {time}, and nothing runs beside it."),
            Cause::HostBusy if verdict.is_rare() => format!("It takes {time}{elsewhere}."),
            Cause::HostBusy if verdict.is_gain_known => {
                format!("It takes {time}{elsewhere}. The gain is for removing all of that.")
            }
            Cause::HostBusy => format!(
                "It takes {time}{elsewhere}. This may be the work that the program is there for, so the gain cannot be told."
            ),
            Cause::BlockingSync => format!(
                "The host waits for the device in {innermost}, so the two take turns instead of working together."
            ),
            Cause::LaunchBound => self.of_launches(&time),
            Cause::Compilation => self.of_compilations(&time, spot),
            Cause::Checkpointing => format!("Saving takes {time}."),
            Cause::Evaluation => format!("Evaluating takes {time}."),
            Cause::Allocation => format!("{name} takes {time}."),
            Cause::GarbageCollection => format!("Collections stop the program for {time}."),
            Cause::WaitingForGil => {
                format!("Threads wait {time} for the GIL, while {name} holds it.")
            }
            Cause::Lock if sums.awaited.is_empty() => {
                format!("Threads wait {time} for a lock whose holder is not in the trace.")
            }
            Cause::Lock => {
                format!("Threads wait {time} for a lock, while its holder is in {name}.")
            }
            Cause::WaitingForCore => {
                let cores = self.facts.cores.map(|cores| {
                    format!(
                        " The program may use {}.",
                        counted(cores.ceil() as u64, "core", "cores")
                    )
                });
                format!(
                    "Threads are ready to run for {time}, but get no core.{}",
                    cores.unwrap_or_default()
                )
            }
            Cause::Sleeping => format!("It sleeps for {time}{elsewhere}."),
            Cause::FileIo => format!("It waits {time} for files{elsewhere}{blocked_in}."),
            Cause::Network => format!("It waits {time} for a socket{elsewhere}{blocked_in}."),
            Cause::Waiting => self.of_outsider(&time, sums),
            Cause::Imbalance => self.of_imbalance(verdict, &name),
            Cause::WaitingForRank => format!("Ranks spend {time} in communication."),
            Cause::ExposedCopy => self.of_copy(verdict, spot),
            Cause::DeviceWork => format!("This kernel runs for {time}, the most of any."),
            Cause::StartUp => format!("Imports and other start-up take {time}."),
            Cause::Unknown => format!("The trace does not tell what the host does for {time}."),
            Cause::WaitingForStream | Cause::Paused => String::new(),
        })
    }

    /// Says what to do, in the words of the framework on the stack if one is known.
    fn remedy(&self, verdict: &Verdict, spot: &Spot) -> io::Result<String> {
        let model = self.model();
        let mut files = Vec::new();
        let nodes = verdict
            .sums
            .nodes
            .iter()
            .map(|(node, time_ns)| (*node, *time_ns));
        let in_library = nodes.filter(|(node, _)| !model.tree[*node].frame.is_users_function());
        for node in model
            .tree
            .stack(heaviest(in_library).unwrap_or(spot.heaviest))
        {
            if let Some(definition) = model.tree[node].frame.definition {
                files.push(model.places.text(definition.file())?);
            }
        }
        let changing = self
            .recompiled()
            .and_then(|compiled| compiled.changing.as_ref());
        let is_pageable = verdict
            .candidate
            .is_some_and(|candidate| candidate.pinned_rate.is_some());
        Ok(match verdict.cause {
            _ if self.blocks_event_loop(verdict) => "It blocks the event loop, so every other request waits too. Await an asynchronous form of the call, or run it with asyncio.to_thread.",
            Cause::HostBusy if !verdict.is_gain_known => "`lanescope predict` tells what a given speed-up would gain.",
            Cause::HostBusy => "Cache or vectorise it, do it less often, or do it beside the other work.",
            Cause::Imbalance if verdict.is_serial => "The gain is for taking that off the path, as a background thread would. Sharing it out gains less.",
            Cause::Compilation if changing.is_some_and(|argument| argument.is_value) => "Pass it as an array or a tensor, and not as a static argument or a Python number.",
            Cause::Compilation if self.recompiled().is_some() && changing.is_none() => "Define and compile it once, outside the loop, and pass what changes as an argument.",
            Cause::Waiting => "Record that too, to see where its time goes.",
            Cause::ExposedCopy if is_pageable => "Pin the memory once, as with pin_memory=True, and to gain more copy on a stream of its own.",
            Cause::ExposedCopy => "Copy the next data on a stream of its own while the device computes, or keep it on the device.",
            Cause::Unknown if self.facts.walk.trace.is_run() => "Record with --sample to see it.",
            Cause::Unknown => "Record the host's calls too, as `lanescope record` does.",
            cause => advice::for_cause(cause.name(), &files).unwrap_or(cause.advice()),
        }
        .into())
    }

    /// Whether most of the time is that of requests which wait for an event loop, while its thread
    /// is in a blocking call or in rare, long work.
    fn blocks_event_loop(&self, verdict: &Verdict) -> bool {
        let walk = self.facts.walk;
        let is_event_loop = |thread: ThreadId| {
            let thread = &walk.threads[thread];
            let mut tracks = walk.program.iter();
            tracks.any(|track| {
                track.process == thread.process && track.event_loops.contains(&thread.tid)
            })
        };
        let awaited = verdict.sums.awaited.iter();
        let on_loop = awaited.filter(|(thread, _)| is_event_loop(**thread));
        let can_block = match verdict.cause {
            Cause::Sleeping | Cause::FileIo | Cause::Network => true,
            Cause::HostBusy => verdict.is_rare(),
            _ => false,
        };
        can_block && on_loop.map(|(_, time_ns)| time_ns).sum::<i64>() > verdict.sums.time_ns / 2
    }

    /// Says in which threads the time is spent, if not in the program's own.
    fn elsewhere(&self, sums: &Sums) -> String {
        let walk = self.facts.walk;
        let others: Vec<_> = sums
            .threads
            .keys()
            .filter(|thread| !walk.is_programs(**thread))
            .collect();
        if heaviest(sums.threads.clone()).is_none_or(|thread| walk.is_programs(thread)) {
            return String::new();
        }
        let is_own = |thread: &&ThreadId| {
            walk.program
                .iter()
                .any(|track| track.process == walk.threads[**thread].process)
        };
        let workers = match others.iter().all(is_own) {
            true => counted(others.len() as u64, "thread", "threads"),
            false => counted(others.len() as u64, "process", "processes"),
        };
        format!(" in {workers} that the program waits for")
    }

    fn of_outsider(&self, time: &str, sums: &Sums) -> String {
        let walk = self.facts.walk;
        let awaited = heaviest(sums.awaited.clone()).map(|thread| walk.threads[thread].process);
        match awaited.filter(|process| *process != walk.program[0].process) {
            Some(process) => format!(
                "It waits {time} for {}.",
                walk.trace.process(process).program_name()
            ),
            None => {
                format!("It waits {time} for a thread or process whose work is not in the trace.")
            }
        }
    }

    fn of_launches(&self, time: &str) -> String {
        let ops = self.facts.profile.ops.values();
        let count: u64 = ops.clone().map(|ops| ops.count).sum();
        let mean_ns = ops.map(|ops| ops.time_ns).sum::<i64>() / count.max(1) as i64;
        let rounds = self.steps.map_or(1, |steps| steps.steady.max(1))
            * self.facts.walk.program.len() as u64;
        format!(
            "The host takes {time} to launch {}, which run for {} each.",
            counted(count / rounds, "op", "ops"),
            duration(mean_ns)
        )
    }

    /// Also moves the finding to the function that is compiled, where the recording names it.
    fn of_compilations(&self, time: &str, spot: &mut Spot) -> String {
        let Some(compiled) = self.recompiled() else {
            return format!("Compiling takes {time}.");
        };
        if spot.place.name != compiled.name {
            spot.place.name.clone_from(&compiled.name);
            spot.path.push(compiled.name.clone());
        }
        let reason = compiled.changing.as_ref().map_or(
            "Its arguments stay alike, so it is defined anew each time, or a global changes."
                .into(),
            |argument| format!("What changes is {argument}."),
        );
        format!(
            "It is compiled {} times, which takes {time}. {reason}",
            compiled.count
        )
    }

    fn of_imbalance(&self, verdict: &Verdict, name: &str) -> String {
        let walk = self.facts.walk;
        let is_of_ranks = walk.program.len() > 1;
        let threads = &verdict.sums.threads;
        let idle = format!(
            "On average each is idle for {}.",
            self.per_step(verdict.time_ns * walk.program.len() as i64)
        );
        let who = if is_of_ranks { "ranks" } else { "workers" };
        let most = threads.iter().max_by_key(|(_, time_ns)| **time_ns);
        let Some((most, most_ns)) =
            most.filter(|_| is_of_ranks || threads.len() == verdict.workers)
        else {
            return format!("{} {who} share {name} unevenly. {idle}", verdict.workers);
        };
        let process = walk.trace.process(walk.threads[*most].process);
        let busiest = match process.rank.filter(|_| is_of_ranks) {
            Some(rank) => format!("Rank {rank}"),
            None => format!("Thread {}", walk.threads[*most].tid),
        };
        let others_ns = (verdict.sums.time_ns - most_ns) / (verdict.workers.max(2) as i64 - 1);
        match *most_ns as f64 / others_ns.max(1) as f64 {
            ..1.15 => match self.usual_straggler() {
                Some(rank) => format!("Rank {rank} keeps the others waiting. {idle}"),
                None => format!("The {who} take turns at being the slowest. {idle}"),
            },
            ratio @ ..50.0 => format!(
                "{busiest} works {ratio:.1} times as long in {name} as the other {who}. {idle}"
            ),
            _ => format!("{busiest} works in {name} while the other {who} wait. {idle}"),
        }
    }

    /// Returns the rank that is the last to come to most collectives.
    fn usual_straggler(&self) -> Option<u32> {
        let mut ranks = self.facts.background.ranks.iter();
        let straggler = ranks.find(|rank| 3 * rank.arrived_last > 2 * rank.collectives)?;
        Some(straggler.rank)
    }

    fn of_copy(&self, verdict: &Verdict, spot: &Spot) -> String {
        let ops = verdict.sums.ops;

        let memory = match self.model().tree[spot.heaviest].frame.kind {
            Kind::Op(OpClass::Copy {
                is_to_host,
                is_pageable,
            }) => {
                let kind = is_pageable.map_or("the host's", |is_pageable| {
                    if is_pageable { "pageable" } else { "pinned" }
                });
                format!(" {} {kind} memory", if is_to_host { "to" } else { "from" })
            }
            _ => String::new(),
        };
        let speed = match ops.bytes {
            0 => String::new(),
            all => format!(
                " Each moves {} at {}.",
                bytes(all / ops.count),
                rate(all as f64 * 1e9 / ops.time_ns.max(1) as f64)
            ),
        };
        let pinned = verdict
            .candidate
            .and_then(|candidate| candidate.pinned_rate);
        let pinned =
            pinned.map(|pinned| format!(" Pinned memory would give about {}.", rate(pinned)));
        format!(
            "Copies{memory} take {}, and nothing overlaps them.{speed}{}",
            self.per_step(ops.time_ns),
            pinned.unwrap_or_default()
        )
    }

    /// Lists the slow steps in which a rare topic takes much of its time, from the first.
    fn slow_steps(&self, verdict: &Verdict) -> Vec<u64> {
        let steps = &verdict.sums.slow_steps;
        let most_ns = steps.values().max().copied().unwrap_or(0);
        let affected = steps
            .iter()
            .filter(|(_, time_ns)| verdict.is_rare() && **time_ns > most_ns / 4);
        affected.map(|(number, _)| u64::from(*number)).collect()
    }

    fn of_slow_steps(&self, verdict: &Verdict, numbers: &[u64]) -> Option<String> {
        let steps = self.steps.filter(|_| !numbers.is_empty())?;
        let most_ns =
            verdict.sums.slow_steps.values().max()? / self.facts.walk.program.len() as i64;
        let mut listed: Vec<_> = numbers
            .iter()
            .take(MAX_STEPS_LISTED)
            .map(u64::to_string)
            .collect();
        listed.extend((numbers.len() > MAX_STEPS_LISTED).then(|| "others".into()));
        let last = listed.pop()?;
        let noun = steps.noun();
        let which = match listed.is_empty() {
            true => format!("{noun} {last}"),
            false => format!("{noun}s {} and {last}", listed.join(", ")),
        };
        Some(format!(
            "It is what makes {which} slow: up to {}, where a usual {noun} takes {} in all.",
            duration(most_ns),
            duration(steps.median_ns)
        ))
    }
}
