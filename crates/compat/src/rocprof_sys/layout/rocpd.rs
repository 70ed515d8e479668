//! What rocprof-sys adds to the database: its own categories, every call and sampled frame as a
//! region under its label, and counters.

use std::path::Path;

use anyhow::Result;
use rusqlite::params;
use rustc_hash::FxHashMap;

use super::calls::{self, Labels, Lane};
use super::{Choice, category, category_of, counters};
use crate::rocprofv3::layout::ProcessData;
use crate::rocprofv3::layout::rocpd::{self, Process};

pub fn write(data: &ProcessData, choice: &Choice, labels: &mut Labels, path: &Path) -> Result<()> {
    rocpd::fill(path, |database| {
        let mut process = Process::begin(database, data)?;
        process.add_calls(choice, labels)?;
        choice.each_device_record(data, |record| {
            process.add(record, category_of(record.domain()))
        })?;
        process.add_counters(choice)
    })
}

impl Process<'_> {
    fn plain_event(&mut self, category: &str, correlation: Option<u64>) -> Result<i64> {
        let category = self.database.string(category)?;
        self.database.insert(
            "event(category_id, stack_id, parent_stack_id, correlation_id)",
            params![category, correlation.unwrap_or(0) as i64, 0, 0],
        )
    }

    fn add_calls(&mut self, choice: &Choice, labels: &mut Labels) -> Result<()> {
        let playback =
            calls::gather(self.data.trace, self.data.process, choice, labels, false)?.playback;
        playback.play(|player| {
            let (Lane::Thread(tid) | Lane::Samples { tid, .. }) = player.track.owner else {
                unreachable!("ops are not gathered")
            };
            calls::play(player, labels, |edge| {
                // Regions need not nest, so a marker is written whole.
                if !edge.is_enter || !edge.is_first {
                    return Ok(());
                }
                let event =
                    self.plain_event(labels.category(edge.row.label), edge.correlation())?;
                self.add_arguments(event, edge.arguments().as_ref())?;
                let thread = self.thread(tid)?;
                let name = self.database.string(&labels.label(edge.row.label))?;
                let values = params![
                    self.node,
                    self.id,
                    thread,
                    edge.row.start_ns,
                    edge.row.end_ns(),
                    name,
                    event
                ];
                self.database
                    .insert(
                        "region(nid, pid, tid, start, end, name_id, event_id)",
                        values,
                    )
                    .map(drop)
            })
        })?;
        labels.check()
    }

    fn add_counters(&mut self, choice: &Choice) -> Result<()> {
        // For each counter's name, the ids of the rows that describe it and its track.
        let mut known = FxHashMap::default();
        counters::each(
            self.data,
            choice,
            |counters::Reading {
                 name,
                 unit,
                 time_ns,
                 value,
             }| {
                if !known.contains_key(&name) {
                    if known.len() == counters::MAX_NAMES {
                        known.clear();
                    }
                    let cpu = self.agent(0);
                    let thread = self.thread(self.data.process.pid)?;
                    let counter = self.database.insert(
                    "info_pmc(nid, pid, agent_id, target_arch, name, symbol, units, value_type)",
                    params![self.node, self.id, cpu, "CPU", name, name, unit, "ABS"],
                )?;
                    let label = self.database.string(&name)?;
                    let values = params![self.node, self.id, thread, label];
                    known.insert(
                        name.clone(),
                        (
                            counter,
                            self.database
                                .insert("track(nid, pid, tid, name_id)", values)?,
                        ),
                    );
                }
                let (counter, track) = known[&name];
                let event = self.plain_event(category::PROCESS_SAMPLING, None)?;
                self.database.insert(
                    "pmc_event(event_id, pmc_id, value)",
                    params![event, counter, value],
                )?;
                self.database
                    .insert(
                        "sample(track_id, timestamp, event_id)",
                        params![track, time_ns, event],
                    )
                    .map(drop)
            },
        )
    }
}
