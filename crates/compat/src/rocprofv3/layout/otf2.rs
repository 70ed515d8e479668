//! OTF2 in AMD's layout: one process, and only enters and leaves. Each record is one pair, so what
//! overlaps is not split, but goes to a further location of the same name.

use std::path::Path;

use anyhow::Result;
use lanescope_analysis::nesting::{Item, Kind, Playback};
use lanescope_export::notes::Notes;
use lanescope_export::otf2::{Archive, Note, Routes, Start, TOO_MANY_AT_ONCE, TrackWriter};
use lanescope_export::regions::Regions;
use lanescope_export::{LeftOut, Rows};
use lanescope_model::{OpKind, Site, SpanKind};
use lanescope_otf2::UNDEFINED;
use lanescope_otf2::codes::{location, location_group, paradigm, role};
use lanescope_otf2::meaning::{Fact, Work};
use rustc_hash::FxHashMap;

use super::AgentIndex;
use super::process::ProcessData;
use super::records::{self, Record, Stamp, What};

/// What a thread had a device do.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Task {
    Compute { queue: u64 },
    Copy,
    Memory,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Lane {
    tid: u32,
    /// The task and the node of its agent, or `None` for the thread's own calls.
    task: Option<(Task, usize)>,
}

/// Writes one process's archive, and returns the records that found no location.
pub fn write(data: &ProcessData, anchor: &Path) -> Result<LeftOut> {
    let start = Start {
        time_ns: data.times_ns()[0],
        date_ns: None,
    };
    let mut left_out = LeftOut::default();
    Archive::write(anchor, &data.process.host, start, |archive| {
        let mut playback = Playback::default();
        let mut regions = Regions::default();
        let mut roles = Vec::new();
        playback.add_owner(&Lane {
            tid: data.process.pid,
            task: None,
        });
        data.each_record(&data.selection.domains, |record| {
            let Some((task, work, role)) = classify(record) else {
                return Ok(());
            };
            let Stamp {
                tid,
                start_ns,
                end_ns,
                ..
            } = record.stamp;
            let region = regions.number(&Site::named(record.name), work);
            roles.extend((region as usize == roles.len()).then_some(role));
            let mut row = Item::span(
                if task.is_some() { Kind::Op } else { Kind::Call },
                region,
                start_ns,
                end_ns,
            );
            let attributes = vec![archive.words(Fact::Category, record.domain().words().list)];
            row.note = Some(Box::new(Note {
                attributes,
                ..Note::default()
            }));
            Ok(playback.push(&Lane { tid, task }, row)?)
        })?;
        for ((id, region), role) in (0..).zip(regions.iter()).zip(roles) {
            let is_marker = region.work == Work::Span(SpanKind::Marker);
            archive.region(
                id,
                &region,
                (
                    if is_marker {
                        paradigm::USER
                    } else {
                        paradigm::HIP
                    },
                    role,
                ),
            )?;
        }
        regions.check()?;
        write_locations(data, playback, archive, &mut left_out)
    })?;
    Ok(left_out)
}

/// A record's task, its work and its role.
type Class = (Option<(Task, usize)>, Work, u8);

/// Returns `None` for an instant mark, which AMD leaves out.
fn classify(record: &Record) -> Option<Class> {
    Some(match record.what {
        What::Marker if record.operation == records::MARK => return None,
        What::Marker => (None, Work::Span(SpanKind::Marker), role::FUNCTION),
        What::Call => (None, Work::Span(SpanKind::Api), role::FUNCTION),
        What::Kernel(dispatch) => (
            Some((
                Task::Compute {
                    queue: dispatch.stream,
                },
                dispatch.agent,
            )),
            Work::Op(OpKind::Kernel),
            role::FUNCTION,
        ),
        What::Copy { destination, .. } => (
            Some((Task::Copy, destination)),
            Work::Op(OpKind::Copy),
            role::DATA_TRANSFER,
        ),
        What::Allocation { agent, .. } => (
            Some((Task::Memory, agent.unwrap_or(0))),
            Work::Span(SpanKind::Api),
            role::ALLOCATE,
        ),
    })
}

fn write_locations(
    data: &ProcessData,
    playback: Playback<Lane, Note>,
    archive: &mut Archive,
    left_out: &mut LeftOut,
) -> Result<()> {
    let program = data.process.command.program();
    let node = archive.node(program, &data.process.host, UNDEFINED);
    let process = archive.location_group(program, location_group::PROCESS, node, UNDEFINED);
    let mut agent_groups = FxHashMap::default();
    playback.play(|player| {
        let Lane { tid, task } = player.track.owner;
        if !player.track.is_nested() {
            let table = if task.is_some() {
                "device_ops"
            } else {
                "spans"
            };
            return player
                .skip()
                .map(|count| left_out.add(Rows::some(table, TOO_MANY_AT_ONCE), count));
        }
        let (name, kind, group) = match task {
            None => (format!("Thread {tid}"), location::THREAD, process),
            Some((task, number)) => {
                let agent = &data.agents[number];
                let (word, index) = agent.label(data.selection.agent_index);
                let agent = format!("{} {word}-{index}", agent.kind());
                let define =
                    || archive.location_group(&agent, location_group::ACCELERATOR, node, process);
                let group = *agent_groups.entry(number).or_insert_with(define);
                let name = match task {
                    Task::Compute { queue } => {
                        format!("Thread {tid}, Compute on {agent}, Queue {queue}")
                    }
                    Task::Copy => format!("Thread {tid}, Copy to {agent}"),
                    Task::Memory => format!("Thread {tid}, Memory Operation at {agent}"),
                };
                (name, location::STREAM, group)
            }
        };
        let routes = &mut Routes::default();
        archive
            .location(&name, kind, group, |location| {
                player.play(&mut TrackWriter { location, routes })
            })
            .map(drop)
    })?;
    let mut store = |json: &str| {
        archive.store_record(process, json);
        Ok(())
    };
    data.each_note(AgentIndex::Node, &mut store)?;
    let mut dropped = Notes::default();
    dropped.add_left_out(data.trace, left_out);
    dropped
        .iter()
        .try_for_each(|record| store(&record.to_json()))
}
