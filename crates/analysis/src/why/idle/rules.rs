//! Names the cause of one piece of a device's idle time, during which no thread enters or leaves a
//! span.
//!
//! Normally the host queues ops ahead of the device. A gap opens when that queue runs empty, or
//! when something holds back the op at its head. So the rules look at the op that ends the gap, and
//! at the thread that launched it. They ask five questions, and the first yes decides:
//!
//! 1. Is the op already waiting in its queue? Then the host has done its part, and the op waits for
//!    another rank, another stream or something outside the trace.
//! 2. Is the thread in something that is a cause by itself, such as loading data or sleeping?
//! 3. Was the op queued before the gap began? Then the gap is the device's own overhead between two
//!    ops, which matters only where the ops are tiny.
//! 4. Did a sync such as `.item()` empty the queue? Then the device idles until the host has
//!    refilled it, and that time is charged to the sync.
//! 5. Did the host take long between the two launches? Then the code that it ran is to blame.
//!    Otherwise it launches as fast as it can, and the kernels are too small, unless an earlier
//!    sync cost it the lead that would have hidden this gap.

use super::gaps::Gap;
use super::threads::{Call, Thread, Threads};
use crate::intervals::Interval;
use crate::why::cause::Cause;
use crate::why::process::op::{Op, OpClass};
use crate::why::process::places::{Name, PlaceKey};
use crate::why::process::tree::Blame;

/// The longest that an idle device takes to start a queued op. An op that waits longer is held back
/// by something.
pub const MAX_LATENCY_NS: i64 = 50_000;
/// A host that launches at least this often does little else.
pub const MAX_LAUNCH_PERIOD_NS: i64 = 200_000;
/// The most by which the host's clock and the device's may disagree.
const SKEW_NS: i64 = 5_000;
/// The host's work after a sync is charged to the sync for as long as the sync blocked, within
/// these two bounds. Longer work is worth naming by itself.
const MIN_REFILL_NS: i64 = 100_000;
const MAX_REFILL_NS: i64 = 1_000_000;

/// The time by which the host was ahead of the device until a sync made it wait.
///
/// With that lead, the small kernels that follow would have been queued in time. So the gaps
/// between them are charged to the sync, until they add up to the lead.
#[derive(Clone, Copy)]
pub struct LostLead {
    place_key: PlaceKey,
    left_ns: i64,
}

/// A gap that the sweep is within.
pub struct OpenGap {
    pub gap: Gap,
    /// The time from which the next op has lain in its queue: the return of its launch, or the
    /// gap's start if that is later.
    queued_ns: Option<i64>,
    /// The start of the latest sync whose cost has been noted.
    noted_sync_ns: Option<i64>,
}

/// The cause at one moment of a gap.
struct Verdict {
    blame: Blame,
    /// The time at which it stops holding even if no thread has moved.
    expires_ns: Option<i64>,
}

impl From<Blame> for Verdict {
    fn from(blame: Blame) -> Self {
        Self {
            blame,
            expires_ns: None,
        }
    }
}

/// Names what the host is doing, for a process that has no device.
pub fn blame_host(threads: &Threads) -> Blame {
    busy(threads.blame(threads.to_blame([])))
}

/// Whether a sync is to blame depends on the device, so the host's own account never says so.
fn busy((cause, place_key): Blame) -> Blame {
    match cause {
        Cause::BlockingSync => (Cause::HostBusy, place_key),
        _ => (cause, place_key),
    }
}

impl OpenGap {
    pub fn new(gap: Gap) -> Self {
        Self {
            gap,
            queued_ns: None,
            noted_sync_ns: None,
        }
    }

    /// Returns the cause at `now_ns`, and the time until which it holds. That time is later than
    /// `now_ns`, and at most `limit_ns`. The idle time until then is taken off `lead`.
    pub fn blame(
        &mut self,
        threads: &Threads,
        lead: &mut Option<LostLead>,
        now_ns: i64,
        limit_ns: i64,
    ) -> (Blame, i64) {
        // The verdict may change as the next op is launched.
        let coming_launch = self
            .gap
            .after
            .launch
            .filter(|launch| launch.time_ns > now_ns);
        let limit_ns = coming_launch.map_or(limit_ns, |launch| launch.time_ns.min(limit_ns));
        let verdict = self.decide(threads, lead, now_ns);
        let until_ns = verdict
            .expires_ns
            .map_or(limit_ns, |expires_ns| expires_ns.min(limit_ns));
        lead.take_if(|lead| {
            lead.left_ns -= until_ns - now_ns;
            lead.left_ns <= 0
        });
        (verdict.blame, until_ns)
    }

    /// Whether the next op is in its queue by now, and will lie there for longer than the device's
    /// own latency.
    pub fn is_held_back(&self) -> bool {
        self.queued_ns
            .is_some_and(|queued_ns| self.gap.after.start_ns - queued_ns > MAX_LATENCY_NS)
    }

    /// Asks the module's five questions in order.
    fn decide(&mut self, threads: &Threads, lead: &mut Option<LostLead>, now_ns: i64) -> Verdict {
        let Gap { before, after, .. } = self.gap;
        let launcher = after.launch.and_then(|launch| threads.get(launch.tid));
        let suspect =
            threads.to_blame([after, before].iter().filter_map(|op| Some(op.launch?.tid)));
        self.note_if_queued(launcher, now_ns);

        // 1. Is the next op already waiting in its queue?
        if self.is_held_back() {
            return self.blame_device(Cause::Unknown).into();
        }

        // 2. Is the host in something that is a cause by itself?
        let host = busy(threads.blame(suspect));
        if !matches!(host.0, Cause::HostBusy | Cause::Unknown | Cause::Waiting) {
            return host.into();
        }

        // 3. Was the op launched in time? A copy to the host may be, and still block its thread.
        let is_short = after.start_ns - before.end_ns <= MAX_LATENCY_NS;
        let was_queued_in_time = after
            .launch
            .is_some_and(|launch| launch.time_ns <= before.end_ns)
            && self.queued_ns.is_some()
            && is_short;
        if was_queued_in_time && !after.class.is_copy_to_host() {
            return self.blame_device(Cause::LaunchBound).into();
        }

        // 4. Did a sync empty the queue?
        let sync = [launcher, suspect]
            .into_iter()
            .flatten()
            .find_map(|thread| self.sync_on(thread));
        if let Some(verdict) = sync.and_then(|sync| self.blame_sync(sync, suspect, lead, now_ns)) {
            return verdict;
        }

        // 5. Was the host slow to launch again, or are the kernels too small to keep up with?
        if after.launch.is_none() {
            return if suspect.is_none() || is_short {
                (Cause::Unknown, Name::NO_LAUNCH.into()).into()
            } else {
                host.into()
            };
        }
        let launched_ns = before.launch.map_or(before.end_ns, |launch| launch.time_ns);
        let free_since_ns = sync.map_or(launched_ns, |sync| sync.end_ns.max(launched_ns));
        if after.start_ns - free_since_ns > MAX_LAUNCH_PERIOD_NS && !was_queued_in_time {
            return host.into();
        }
        match *lead {
            Some(lead) => Verdict {
                blame: (Cause::BlockingSync, lead.place_key),
                expires_ns: Some(now_ns + lead.left_ns),
            },
            None if after.class.is_copy_to_host() => (Cause::BlockingSync, after.place_key).into(),
            None => (Cause::LaunchBound, after.place_key).into(),
        }
    }

    /// Takes the next op for queued once the call that launches it has returned.
    fn note_if_queued(&mut self, launcher: Option<&Thread>, now_ns: i64) {
        let after = self.gap.after;
        let has_launch_begun = after.launch.is_some_and(|launch| launch.time_ns <= now_ns);
        let is_still_launching = launcher
            .and_then(|thread| thread.last_call)
            .is_some_and(|call| call.is_launch_of(&after) && call.end_ns > now_ns);
        if has_launch_begun && !is_still_launching {
            self.queued_ns.get_or_insert(now_ns);
        }
    }

    /// Blames an op that the host has queued. It waits for another rank or another stream where it
    /// can be seen to, and else the cause is `otherwise`.
    fn blame_device(&self, otherwise: Cause) -> Blame {
        let Gap { before, after, .. } = self.gap;
        let cause = match after.class {
            OpClass::Communication if self.is_held_back() => Cause::WaitingForRank,
            _ if after.stream != before.stream => Cause::WaitingForStream,
            _ => otherwise,
        };
        (cause, after.place_key)
    }

    /// Notes the lead that `sync` cost the host, and blames it while the host refills the queue.
    /// Returns `None` once that is over, or while a long function of the user's runs instead.
    fn blame_sync(
        &mut self,
        sync: Call,
        suspect: Option<&Thread>,
        lead: &mut Option<LostLead>,
        now_ns: i64,
    ) -> Option<Verdict> {
        let Gap { before, after, .. } = self.gap;
        // The device worked for this long after the sync began, so the host was that far ahead.
        let blocked_ns = before.end_ns - sync.start_ns;
        let is_new = self.noted_sync_ns.replace(sync.start_ns) != Some(sync.start_ns);
        if is_new && blocked_ns > lead.map_or(0, |lead| lead.left_ns) {
            *lead = Some(LostLead {
                place_key: sync.place_key,
                left_ns: blocked_ns,
            });
        }
        // The lead shrinks as time passes. Adding that time back gives its size at the sync's end.
        let lost_ns = lead.map_or(0, |lead| lead.left_ns + (now_ns - sync.end_ns).max(0));
        let refilled_ns = sync.end_ns + lost_ns.clamp(MIN_REFILL_NS, MAX_REFILL_NS);
        let function = suspect.and_then(Thread::users_function);
        let is_own_work = function.is_some_and(|Interval { start_ns, end_ns }| {
            start_ns >= sync.end_ns && end_ns.min(after.start_ns) - start_ns > MAX_LAUNCH_PERIOD_NS
        });
        (now_ns < refilled_ns && !is_own_work).then_some(Verdict {
            blame: (Cause::BlockingSync, sync.place_key),
            expires_ns: Some(refilled_ns),
        })
    }

    /// Returns the thread's latest call that waited for the device, if it returned in this gap or
    /// has yet to. A copy counts if it goes to the host, or returned only after its op had ended.
    fn sync_on(&self, thread: &Thread) -> Option<Call> {
        let Gap { before, after, .. } = self.gap;
        let waits_for = |call: &Call, op: &Op| {
            call.is_launch_of(op) && (op.class.is_copy_to_host() || op.end_ns <= call.end_ns)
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
            .is_some_and(|launch| (self.start_ns..self.end_ns).contains(&launch.time_ns))
    }
}
