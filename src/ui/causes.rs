//! The causes of idle time as text, in full or as the start of a summary.

use std::cmp::Reverse;

use lanescope_analysis::why::{
    Cause, CauseTime, DeviceIdle, Explanation, HostTime, Place, Straggler,
};
use lanescope_model::text::printable;
use lanescope_model::units::{count, counted, duration, share};
use lanescope_terminal::table::{Field, Table, cut};
use lanescope_terminal::width;

use super::{findings, last, source_line, trust};

/// Rows under one part in this many of their whole are not worth a line.
const NEGLIGIBLE_PARTS: i64 = 100;
const WELL_FED_GAIN_PERCENT: f64 = 10.0;
const PLACES_PER_CAUSE: usize = 3;

/// Renders the output of `why`, with at most `top` findings, devices, processes and causes.
pub fn render(explanation: &Explanation, top: usize) -> String {
    let ending =
        last::absences(&explanation.absences, top) + &trust::failures(&explanation.failures);
    let mut parts = vec![ending, findings::render(explanation, top, top)];
    parts.retain(|text| !text.is_empty());
    parts.extend(
        worst_devices(explanation)
            .take(top)
            .map(|idle| device(idle, explanation, top)),
    );
    let hosts = busiest_hosts(explanation);
    parts.extend(hosts.iter().take(top).map(|time| host(time, top)));
    if let hidden @ 1.. = (explanation.devices.len() + hosts.len()).saturating_sub(top) {
        parts.push(format!(
            "(and {} more; --top or --json shows them)\n",
            count(hidden as u64)
        ));
    }
    parts.extend((!explanation.ranks.is_empty()).then(|| ranks(explanation, top)));
    parts.extend(
        explanation
            .notes
            .iter()
            .map(|note| format!("Note: {}.\n", printable(note))),
    );
    if parts.is_empty() {
        "No process was recorded.\n".into()
    } else {
        parts.join("\n")
    }
}

/// Renders the first findings in a few lines, to lead a summary with.
pub fn brief(explanation: &Explanation) -> String {
    let findings = findings::render(explanation, 3, 1);
    let device = worst_devices(explanation)
        .next()
        .map(|device| headline(device, explanation));
    [findings]
        .into_iter()
        .chain(device)
        .chain(straggler_line(explanation))
        .chain([last::absences(&explanation.absences, 1)])
        .collect()
}

fn worst_devices(explanation: &Explanation) -> impl Iterator<Item = &DeviceIdle> {
    let mut devices: Vec<_> = explanation.devices.iter().collect();
    devices.sort_by_key(|device| Reverse(device.steady_idle_ns));
    devices.into_iter()
}

/// Lists the program's processes, where it has no device, the straggler first. If nothing is known
/// of any process, the longest stands in.
fn busiest_hosts(explanation: &Explanation) -> Vec<&HostTime> {
    let is_programs = |host: &&HostTime| explanation.program.contains(&host.process);
    let mut hosts: Vec<_> = explanation.hosts.iter().filter(is_programs).collect();
    let straggler = explanation
        .straggler
        .as_ref()
        .map(|straggler| straggler.rank);
    hosts.sort_by_key(|host| (host.rank != straggler, host.rank));
    if hosts.is_empty() {
        explanation.hosts.iter().take(1).collect()
    } else {
        hosts
    }
}

/// Says for how long a device was idle, and what puts that in doubt.
fn headline(device: &DeviceIdle, explanation: &Explanation) -> String {
    // A device that is kept busy with needless copies is not well fed in any useful sense.
    let mut gains = explanation
        .findings
        .iter()
        .filter_map(|finding| finding.gain_percent);
    let can_gain = gains.any(|gain| gain > WELL_FED_GAIN_PERCENT);
    let DeviceIdle {
        steady_span_ns,
        steady_idle_ns,
        ..
    } = *device;
    let rank = device
        .rank
        .map(|rank| format!(" of rank {rank}"))
        .unwrap_or_default();
    let name = device
        .name
        .as_ref()
        .map(|name| format!(" ({name})"))
        .unwrap_or_default();
    let steps = match device.steps {
        Some(steps) => format!(" in {}", counted(steps, "step", "steps")),
        None if device
            .causes
            .iter()
            .all(|charged| charged.cause.is_steady()) =>
        {
            String::new()
        }
        None => " of steady work".into(),
    };
    let verdict = if device.well_fed && !can_gain {
        "was well fed: idle"
    } else {
        "was idle"
    };
    let text = printable(&format!(
        "Device {}{rank}{name} {verdict} for {} of {}{steps}.",
        device.device,
        share(steady_idle_ns, steady_span_ns),
        duration(steady_span_ns)
    )) + "\n";
    text + &trust::doubts(&device.doubts)
}

fn device(device: &DeviceIdle, explanation: &Explanation, top: usize) -> String {
    let (steady, unsteady): (Vec<_>, Vec<_>) = device
        .causes
        .iter()
        .partition(|charged| charged.cause.is_steady());
    let mut text = headline(device, explanation);
    if device.steady_idle_ns > 2 * (device.steady_span_ns / NEGLIGIBLE_PARTS) {
        text += &causes("idle", &steady, device.steady_idle_ns, top);
    }
    for CauseTime {
        cause,
        idle_ns,
        place,
        ..
    } in unsteady
    {
        let line = match cause {
            Cause::StartUp => {
                format!(
                    "In start-up it was idle for {}, the most in {}.",
                    duration(*idle_ns),
                    phrase(place)
                )
            }
            _ => format!("Recording was paused for {} more.", duration(*idle_ns)),
        };
        text += &(cut(printable(&line), width()) + "\n");
    }
    if device.communication_ns > 0 {
        text += &format!(
            "It ran collectives for {}, and compute did not hide {} of that ({}).\n",
            duration(device.communication_ns),
            duration(device.unhidden_communication_ns),
            share(device.unhidden_communication_ns, device.communication_ns)
        );
    }
    text
}

fn host(host: &HostTime, top: usize) -> String {
    let who = host
        .rank
        .map_or_else(|| host.command.clone(), |rank| format!("rank {rank}"));
    let line = format!(
        "No device work. Where the {} of {who} went:",
        duration(host.span_ns)
    );
    let all: Vec<_> = host.causes.iter().collect();
    let doubts = trust::doubts(&host.doubts);
    format!(
        "{}\n{doubts}{}",
        cut(printable(&line), width()),
        causes("time", &all, host.span_ns, top)
    )
}

/// Renders a table of causes with their shares of `whole_ns`.
fn causes(heading: &str, causes: &[&CauseTime], whole_ns: i64, top: usize) -> String {
    let matters = |time_ns: i64| time_ns >= whole_ns / NEGLIGIBLE_PARTS;
    let shown = causes
        .iter()
        .take(top)
        .filter(|cause| matters(cause.idle_ns));
    let mut table = Table::new(&["share", heading, "cause", "where", ""]);
    let mut push = |cause: &str, time_ns, place: Option<&Place>| {
        table.push([
            Field::Number(share(time_ns, whole_ns)),
            Field::Number(duration(time_ns)),
            Field::Text(cause.into()),
            place.map_or(Field::Blank, |place| Field::Text(place.name.clone())),
            place.and_then(line_of).map_or(Field::Blank, Field::Text),
        ]);
    };
    for cause in shown {
        let places: Vec<_> = cause
            .places
            .iter()
            .take(PLACES_PER_CAUSE)
            .filter(|charged| matters(charged.idle_ns))
            .collect();
        if places.len() > 1 {
            push(cause.cause.name(), cause.idle_ns, None);
            places
                .iter()
                .for_each(|charged| push("", charged.idle_ns, Some(&charged.place)));
        } else {
            push(cause.cause.name(), cause.idle_ns, Some(&cause.place));
        }
    }
    table.take_text(Some(width()))
}

pub fn line_of(place: &Place) -> Option<String> {
    place
        .file
        .as_deref()
        .map(|file| source_line(file, place.line))
}

/// Names a place as in `load at train.py:12`.
pub fn phrase(place: &Place) -> String {
    line_of(place).map_or(place.name.clone(), |line| {
        format!("{} at {line}", place.name)
    })
}

/// Renders how long each rank waited in collectives, and what the straggler was doing meanwhile.
fn ranks(explanation: &Explanation, top: usize) -> String {
    let has_messages = explanation.ranks.iter().any(|rank| rank.messages > 0);
    let last: &[_] = if has_messages {
        &["messages", "waiting for them"]
    } else {
        &["not hidden"]
    };
    let mut table = Table::new(
        &[
            &["rank", "collectives", "arrived last", "waiting", "transfer"],
            last,
        ]
        .concat(),
    );
    let mut shown: Vec<_> = explanation.ranks.iter().collect();
    shown.sort_by_key(|rank| Reverse(rank.caused_wait_ns));
    shown.truncate(top.max(8));
    shown.sort_by_key(|rank| rank.rank);
    for rank in &shown {
        let counts = [rank.rank.into(), rank.collectives, rank.arrived_last].map(count);
        let times = [rank.wait_ns, rank.transfer_ns].map(duration);
        let last = match has_messages {
            true => vec![count(rank.messages), duration(rank.message_wait_ns)],
            false => vec![duration(rank.unhidden_communication_ns)],
        };
        table.push(
            counts
                .into_iter()
                .chain(times)
                .chain(last)
                .map(Field::Number),
        );
    }
    let mut text = table.take_text(Some(width()));
    if let hidden @ 1.. = explanation.ranks.len() - shown.len() {
        text += &format!(
            "(and {} more, which caused less waiting)\n",
            count(hidden as u64)
        );
    }
    if let Some((line, Straggler { late_ns, doing, .. })) =
        straggler_line(explanation).zip(explanation.straggler.as_ref())
    {
        let mut table = Table::new(&["share", "time", "meanwhile", "where", ""]);
        for activity in doing
            .iter()
            .take(top)
            .filter(|activity| activity.time_ns >= late_ns / NEGLIGIBLE_PARTS)
        {
            table.push([
                Field::Number(share(activity.time_ns, *late_ns)),
                Field::Number(duration(activity.time_ns)),
                Field::Text(activity.activity.into()),
                Field::Text(activity.place.name.clone()),
                line_of(&activity.place).map_or(Field::Blank, Field::Text),
            ]);
        }
        text += &format!("\n{line}");
        text.extend((table.row_count() > 1).then(|| table.take_text(Some(width()))));
    } else {
        text += &trust::doubts(&explanation.rank_doubts);
    }
    text
}

fn straggler_line(explanation: &Explanation) -> Option<String> {
    let straggler = explanation.straggler.as_ref()?;
    let rank = explanation
        .ranks
        .iter()
        .find(|rank| rank.rank == straggler.rank)?;
    let collectives = counted(rank.collectives, "collective", "collectives");
    let how = match rank.arrived_last {
        0 if rank.messages == 0 => "was late".into(),
        0 => "was late with its messages".into(),
        times => format!("arrived last in {} of {collectives}", count(times)),
    };
    let doubts = trust::doubts(&explanation.rank_doubts);
    Some(format!(
        "Rank {} {how}, and kept others waiting for {}.\n{doubts}",
        rank.rank,
        duration(straggler.late_ns)
    ))
}
