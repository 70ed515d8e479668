//! Settles the ties that placing the hosts one by one has left broken.

use super::line::Line;
use super::{Host, Side, latest_start};

const MAX_SHIFTS: usize = 64;
/// How many sides [`tilt`] may look at, over all its rounds.
const TILT_BUDGET: usize = 1 << 23;
/// Ties are kept by this much more, to allow for the rounding of times to nanoseconds.
const MARGIN: f64 = 10.0;
/// A step past the bound that is broken finds a narrow corridor in far fewer rounds. It must be
/// under 2.
const OVERSHOOT: f64 = 1.8;

/// Returns `None` if no lines were found that keep every tie, as when a clock has stepped.
pub fn settle(ties: &[&[Side]], hosts: &[Host]) -> Option<Vec<Host>> {
    let mut hosts = shift(ties, hosts.to_vec()).or_else(|| tilt(ties, hosts.to_vec()))?;
    let first = hosts.first()?.clone();
    for Host { anchor, line } in &mut hosts {
        let since_first = *anchor - first.anchor;
        let rate = 1.0 + first.line.slope;
        *line = Line {
            offset: (since_first + line.offset - first.line.offset) / rate - since_first,
            slope: (line.slope - first.line.slope) / rate,
        };
    }
    Some(hosts)
}

/// Moves each host that is early for some tie forward, until none is.
fn shift(ties: &[&[Side]], mut hosts: Vec<Host>) -> Option<Vec<Host>> {
    (0..MAX_SHIFTS).find(|_| {
        let mut is_settled = true;
        for tie in ties {
            let start = latest_start(tie, &hosts) + MARGIN;
            for side in *tie {
                let early = start - hosts[side.host].window(side).1;
                if early > 0.0 {
                    hosts[side.host].line.offset += early + MARGIN;
                    is_settled = false;
                }
            }
        }
        is_settled
    })?;
    Some(hosts)
}

/// The relaxation method for linear inequalities: each broken tie pushes its two hosts' lines apart
/// at its own time.
fn tilt(ties: &[&[Side]], mut hosts: Vec<Host>) -> Option<Vec<Host>> {
    let mut spans = vec![(f64::INFINITY, f64::NEG_INFINITY); hosts.len()];
    for side in ties.iter().copied().flatten() {
        for time in [side.start, side.end]
            .into_iter()
            .filter(|time| time.is_finite())
        {
            let (first, last) = &mut spans[side.host];
            (*first, *last) = (first.min(time), last.max(time));
        }
    }
    // The least change to a line, over its host's span, that raises it so much at that time.
    let raise = |hosts: &mut [Host], host: usize, time: f64, amount: f64| {
        let (first, last) = spans[host];
        let middle = first.midpoint(last);
        let reach = ((last - first) / 2.0).max(1.0);
        let lever = (time - middle) / reach;
        let lift = amount / (1.0 + lever * lever);
        let line = &mut hosts[host].line;
        let slope = lift * lever / reach;
        *line = Line {
            offset: line.offset + lift - slope * middle,
            slope: line.slope + slope,
        };
    };
    let sides: usize = ties.iter().map(|tie| tie.len()).sum();
    (0..(TILT_BUDGET / sides.max(1)).max(MAX_SHIFTS)).find(|_| {
        let mut is_settled = true;
        for tie in ties {
            let windows = || tie.iter().map(|side| (side, hosts[side.host].window(side)));
            let last_in = windows().max_by(|a, b| a.1.0.total_cmp(&b.1.0));
            let first_out = windows().min_by(|a, b| a.1.1.total_cmp(&b.1.1));
            if let Some(((late, entered), (early, left))) = last_in.zip(first_out)
                && entered.0 + MARGIN > left.1
            {
                let step = OVERSHOOT * (entered.0 + 2.0 * MARGIN - left.1) / 2.0;
                raise(&mut hosts, late.host, late.start, -step);
                raise(&mut hosts, early.host, early.end, step);
                is_settled = false;
            }
        }
        is_settled
    })?;
    Some(hosts)
}
