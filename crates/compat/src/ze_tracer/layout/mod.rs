//! The layouts of Intel's ze_tracer: its call log, timing tables, device timeline and JSON.

mod call_log;
mod fates;
mod json;
mod tables;

use std::io::Write;

use anyhow::Result;
use lanescope_export::{Pass, WHOLE};
use lanescope_model::{Batch, DeviceOp, OpKind, TableSet, text};
use lanescope_store::Trace;

pub use self::json::{DeviceTracks, JsonContent};
pub use self::tables::Table;

/// What ze_tracer's modifiers choose.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// Whether the names of ops have their shapes and sizes.
    pub shapes: bool,
    /// Whether the call log has the fields of structures.
    pub structures: bool,
    pub demangle: bool,
    pub per_tile: bool,
    pub pid: bool,
    pub tid: bool,
    /// Times are given as they are, not from the start of the run.
    pub absolute_times: bool,
}

impl Layout {
    fn origin_ns(&self, start_ns: i64) -> i64 {
        if self.absolute_times { 0 } else { start_ns }
    }

    fn pid_tag(&self, pid: u32) -> String {
        if self.pid {
            format!("<PID:{pid}> ")
        } else {
            String::new()
        }
    }

    /// Gives the tile to show for an op. Only kernels have one, and a device with no tiles counts
    /// as tile 0.
    fn tile<'a>(&self, op: &'a DeviceOp) -> Option<&'a str> {
        (self.per_tile && op.kind == OpKind::Kernel)
            .then(|| op.device.split_once('.').map_or("0", |(_, tile)| tile))
    }

    fn op_name(&self, batch: &Batch, op: &DeviceOp) -> String {
        let site = &batch.sites[op
            .queued
            .filter(|_| op.kind != OpKind::Kernel)
            .map_or(op.site, |queued| queued.call)];
        let mut name = site
            .symbol
            .as_ref()
            .filter(|_| !self.demangle)
            .unwrap_or(&site.name)
            .to_string();
        let sides = |[x, y, z]: [u32; 3]| format!("{{{x}, {y}, {z}}}");
        match (op.shape, op.bytes) {
            _ if !self.shapes => {}
            (Some(shape), _) => {
                let simd = op
                    .simd_width()
                    .filter(|width| *width > 1)
                    .map_or("_ANY".into(), |width| width.to_string());
                name += &format!(
                    "[SIMD{simd}, {}, {}]",
                    sides(shape.grid),
                    sides(shape.block)
                );
            }
            (_, Some(bytes @ 1..)) => name += &format!("[{bytes} bytes]"),
            _ => {}
        }
        name + &self
            .tile(op)
            .map(|tile| format!("({tile}T)"))
            .unwrap_or_default()
    }

    fn queue_name(&self, op: &DeviceOp) -> String {
        format!(
            "{:#x}{}",
            op.stream,
            self.tile(op)
                .map(|tile| format!(".{tile}"))
                .unwrap_or_default()
        )
    }

    /// Writes a line for each op, with its four times.
    pub fn write_timeline(&self, trace: &Trace, out: &mut dyn Write) -> Result<()> {
        writeln!(
            out,
            "Device Timeline: start time [ns] = {}",
            trace.start_ns()
        )?;
        let origin_ns = self.origin_ns(trace.start_ns());
        Pass::over_trace(trace, &WHOLE)
            .needing(TableSet::of(&["device_ops"]))
            .each_batch(|batch| {
                for op in &batch.device_ops {
                    let [append, submit, start, end] = op.stages_ns().map(|ns| ns - origin_ns);
                    writeln!(
                        out,
                        "{}Device Timeline (queue: {}): {} [ns] = \
                     {append} (append) {submit} (submit) {start} (start) {end} (end)",
                        self.pid_tag(trace.processes()[batch.process.0 as usize].pid),
                        self.queue_name(op),
                        text::printable(&self.op_name(batch, op)),
                    )?;
                }
                Ok(())
            })
    }
}
