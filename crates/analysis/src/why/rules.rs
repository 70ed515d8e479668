//! Names the cause of a piece of idle time in which no thread enters or leaves a frame.

use super::cause::Cause;
use super::gaps::Gap;
use super::gather::{Op, OpClass};
use super::ledger::Blame;
use super::places::{Name, Spot};
use super::threads::{Call, Thread, Threads};

/// An op that waits longer in the queue of an idle device is held back by something.
const MAX_LATENCY_NS: i64 = 50_000;
/// A host that launches this often does little else.
const MAX_LAUNCH_PERIOD_NS: i64 = 200_000;
/// How far the host's clock and the device's may disagree.
const SKEW_NS: i64 = 5_000;
/// How much of the host's work after a sync is the sync's fault: as much as it blocked for, within these bounds.
/// Longer work is worth naming by itself.
const MIN_AFTERMATH_NS: i64 = 100_000;
const MAX_AFTERMATH_NS: i64 = 1_000_000;

/// The lead over the device that a sync cost the host. With it, later small kernels would have been queued
/// in time, so the gaps between them are the sync's until this is used up.
#[derive(Clone, Copy)]
pub struct LostLead {
    spot: Spot,
    left_ns: i64,
}

pub struct OpenGap {
    pub gap: Gap,
    /// When the next op's launch returned, or the gap began if that was later.
    queued_ns: Option<i64>,
    /// The start of the latest sync whose cost has been noted.
    noted_sync_ns: Option<i64>,
}

/// What the host was doing, with no regard to any device.
pub fn blame_host(threads: &Threads) -> Blame {
    let thread = threads.to_blame([]);
    activity(threads, thread).unwrap_or_else(|| match thread.and_then(Thread::context) {
        Some(context) if context.is_waiting => (Cause::Waiting, context.spot),
        _ => busy(thread),
    })
}

fn activity(threads: &Threads, thread: Option<&Thread>) -> Option<Blame> {
    match thread.and_then(|thread| thread.context()?.activity) {
        // These make garbage that no setting of the user's is to blame for.
        Some(blame @ (Cause::Compilation | Cause::StartUp, _)) => Some(blame),
        other => threads
            .collection()
            .map(|spot| (Cause::GarbageCollection, spot))
            .or(other),
    }
}

fn busy(thread: Option<&Thread>) -> Blame {
    let context = thread.and_then(Thread::context);
    context.map_or((Cause::Unknown, Name::NOTHING_RECORDED.into()), |context| {
        (Cause::HostBusy, context.spot)
    })
}

impl OpenGap {
    pub fn new(gap: Gap) -> Self {
        Self {
            gap,
            queued_ns: None,
            noted_sync_ns: None,
        }
    }

    /// The cause at `now_ns`, and until when it holds, which is later than that and at most `limit_ns`.
    pub fn blame(
        &mut self,
        threads: &Threads,
        lead: &mut Option<LostLead>,
        now_ns: i64,
        limit_ns: i64,
    ) -> (Blame, i64) {
        let launch_ns = self.gap.after.launch.map(|(_, time_ns)| time_ns);
        let limit_ns = launch_ns
            .filter(|time_ns| *time_ns > now_ns)
            .map_or(limit_ns, |it| it.min(limit_ns));
        let (blame, until_ns) = self.decide(threads, lead, now_ns);
        let until_ns = until_ns.map_or(limit_ns, |until_ns| until_ns.min(limit_ns));
        lead.take_if(|lead| {
            lead.left_ns -= until_ns - now_ns;
            lead.left_ns <= 0
        });
        (blame, until_ns)
    }

    /// Whether the next op is in its queue by now, and will lie there for longer than the device's own latency.
    pub fn is_held_back(&self) -> bool {
        self.queued_ns
            .is_some_and(|queued_ns| self.gap.after.start_ns - queued_ns > MAX_LATENCY_NS)
    }

    fn decide(
        &mut self,
        threads: &Threads,
        lead: &mut Option<LostLead>,
        now_ns: i64,
    ) -> (Blame, Option<i64>) {
        let Gap { before, after, .. } = self.gap;
        let launcher = after.launch.and_then(|(tid, _)| threads.get(tid));
        let thread = threads.to_blame([after, before].iter().filter_map(|op| Some(op.launch?.0)));

        let is_launching = |call: Call| call.is_launch_of(&after) && call.end_ns > now_ns;
        if after.launch.is_some_and(|(_, time_ns)| time_ns <= now_ns)
            && !launcher
                .and_then(|thread| thread.last_call)
                .is_some_and(is_launching)
        {
            self.queued_ns.get_or_insert(now_ns);
        }
        let is_held_back = self.is_held_back();
        let on_device = |otherwise| match after.class {
            OpClass::Communication if is_held_back => (Cause::WaitingForRank, after.spot),
            _ if after.stream != before.stream => (Cause::WaitingForStream, after.spot),
            _ => (otherwise, after.spot),
        };
        if is_held_back {
            return (on_device(Cause::Unknown), None);
        }
        if let Some(blame) = activity(threads, thread) {
            return (blame, None);
        }
        let was_queued = after
            .launch
            .is_some_and(|(_, time_ns)| time_ns <= before.end_ns)
            && self
                .queued_ns
                .is_some_and(|_| after.start_ns - before.end_ns <= MAX_LATENCY_NS);
        if was_queued && after.class != OpClass::CopyToHost {
            return (on_device(Cause::LaunchBound), None);
        }

        let sync = [launcher, thread]
            .into_iter()
            .flatten()
            .find_map(|thread| self.sync_on(thread));
        if let Some(sync) = sync {
            let blocked_ns = before.end_ns - sync.start_ns;
            if self.noted_sync_ns.replace(sync.start_ns) != Some(sync.start_ns)
                && blocked_ns > lead.map_or(0, |lead| lead.left_ns)
            {
                *lead = Some(LostLead {
                    spot: sync.spot,
                    left_ns: blocked_ns,
                });
            }
            let lost_ns = lead.map_or(0, |lead| lead.left_ns + (now_ns - sync.end_ns).max(0));
            let until_ns = sync.end_ns + lost_ns.clamp(MIN_AFTERMATH_NS, MAX_AFTERMATH_NS);
            let function_ns = thread.and_then(|thread| thread.context()?.users_function_ns);
            let is_own_work = function_ns.is_some_and(|(start_ns, end_ns)| {
                start_ns >= sync.end_ns
                    && end_ns.min(after.start_ns) - start_ns > MAX_LAUNCH_PERIOD_NS
            });
            if now_ns < until_ns && !is_own_work {
                return ((Cause::BlockingSync, sync.spot), Some(until_ns));
            }
        }

        let free_since_ns = before.launch.map_or(before.end_ns, |(_, time_ns)| time_ns);
        let free_since_ns = sync.map_or(free_since_ns, |sync| sync.end_ns.max(free_since_ns));
        let is_host_slow = after.start_ns - free_since_ns > MAX_LAUNCH_PERIOD_NS && !was_queued;
        match *lead {
            _ if after.launch.is_none()
                && (thread.is_none() || after.start_ns - before.end_ns <= MAX_LATENCY_NS) =>
            {
                ((Cause::Unknown, Name::NO_LAUNCH.into()), None)
            }
            _ if is_host_slow || after.launch.is_none() => (busy(thread), None),
            Some(lead) => (
                (Cause::BlockingSync, lead.spot),
                Some(now_ns + lead.left_ns),
            ),
            None if after.class == OpClass::CopyToHost => ((Cause::BlockingSync, after.spot), None),
            None => ((Cause::LaunchBound, after.spot), None),
        }
    }

    /// The thread's latest call that waited for the device, if it returned in this gap or has yet to.
    fn sync_on(&self, thread: &Thread) -> Option<Call> {
        let Gap { before, after, .. } = self.gap;
        let waits_for = |call: &Call, op: &Op| {
            call.is_launch_of(op) && (op.class == OpClass::CopyToHost || op.end_ns <= call.end_ns)
        };
        let copy = thread
            .last_copy
            .filter(|call| waits_for(call, &before) || waits_for(call, &after));
        let calls = [thread.last_sync, copy].into_iter().flatten();
        calls
            .filter(|call| call.end_ns >= before.end_ns - SKEW_NS)
            .max_by_key(|call| call.end_ns)
    }
}

impl Call {
    fn is_launch_of(&self, op: &Op) -> bool {
        op.launch
            .is_some_and(|(_, time_ns)| (self.start_ns..self.end_ns).contains(&time_ns))
    }
}
