//! The columns of `device_ops`.
//!
//! An op is predicted to start when the previous one ended, and to take as long as the last op of
//! its shape did. Its way to the device is kept as the steps from launch to append to submit.

use std::io;
use std::sync::Arc;

use lanescope_model::{DIRECTIONS, DeviceOp, KernelShape, Launch, OpKind, Queued, SiteRef};
use serde::{Deserialize, Serialize};

use super::{ColumnReader, DeltaWriter, Dictionary, Packer, StoredRow, Unpacker, residual};
use crate::filter::{Key, KeyBounds};

/// What an op has in common with many others.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Shape {
    /// The code of the device's name.
    device: usize,
    stream: u64,
    kind: OpKind,
    site: SiteRef,
    location: SiteRef,
    /// An index into [`DIRECTIONS`].
    direction: Option<usize>,
    pageable: Option<bool>,
    kernel: Option<KernelShape>,
    launch: Option<LaunchShape>,
    queued: Option<QueuedShape>,
    has_bytes: bool,
    has_correlation: bool,
    has_graph_node: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct LaunchShape {
    tid: u32,
    has_span: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct QueuedShape {
    call: SiteRef,
    simd_width: Option<u32>,
}

impl Shape {
    fn new(op: &DeviceOp, device: usize) -> Self {
        let index_of = |direction| DIRECTIONS.iter().position(|known| *known == direction);
        Self {
            device,
            stream: op.stream,
            kind: op.kind,
            site: op.site,
            location: op.location,
            direction: op
                .direction
                .map(|direction| index_of(direction).expect("a listed direction")),
            pageable: op.pageable,
            kernel: op.shape,
            launch: op
                .launch
                .map(|Launch { tid, has_span, .. }| LaunchShape { tid, has_span }),
            queued: op.queued.map(
                |Queued {
                     call, simd_width, ..
                 }| QueuedShape { call, simd_width },
            ),
            has_bytes: op.bytes.is_some(),
            has_correlation: op.correlation.is_some(),
            has_graph_node: op.graph_node.is_some(),
        }
    }
}

impl StoredRow for DeviceOp {
    fn pack(ops: &[Self], packer: &mut Packer) -> io::Result<()> {
        let mut devices = Dictionary::default();
        let mut shapes = Dictionary::default();
        let mut codes = Vec::with_capacity(ops.len());
        for on_device in ops.chunk_by(|one, next| one.device == next.device) {
            let device = devices.code(&*on_device[0].device);
            codes.extend(
                on_device
                    .iter()
                    .map(|op| shapes.code(Shape::new(op, device)) as u64),
            );
        }

        let [
            mut starts,
            mut durations,
            mut bytes,
            mut appends,
            mut submits,
        ]: [Vec<u64>; _] = Default::default();
        let [mut correlations, mut launches, mut graph_nodes]: [DeltaWriter; _] =
            Default::default();
        let mut last_durations = vec![0; shapes.values.len()];
        let mut last_end_ns = 0;
        for (op, code) in ops.iter().zip(&codes) {
            let duration_ns = op.end_ns.wrapping_sub(op.start_ns);
            let last_duration_ns = &mut last_durations[*code as usize];
            starts.push(residual(op.start_ns, last_end_ns));
            durations.push(residual(duration_ns, *last_duration_ns));
            *last_duration_ns = duration_ns;
            last_end_ns = op.end_ns;
            bytes.extend(op.bytes);
            if let Some(correlation) = op.correlation {
                correlations.push(correlation.cast_signed());
            }
            if let Some(node) = op.graph_node {
                graph_nodes.push(node.cast_signed());
            }
            if let Some(launch) = op.launch {
                launches.push(launch.time_ns);
            }
            if let Some(queued) = op.queued {
                appends.push(residual(
                    queued.append_ns,
                    expected_append_ns(op.launch, op.start_ns),
                ));
                submits.push(residual(queued.submit_ns, queued.append_ns));
            }
        }
        packer
            .names
            .extend(shapes.values.iter().map(|shape| shape.site));
        packer.value(&(devices.values, shapes.values))?;
        let [correlations, launches, graph_nodes] =
            [correlations, launches, graph_nodes].map(|column| column.residuals);
        [
            codes,
            starts,
            durations,
            bytes,
            correlations,
            graph_nodes,
            launches,
            appends,
            submits,
        ]
        .iter()
        .try_for_each(|column| packer.integers(column))
    }

    fn unpack(unpacker: &mut Unpacker, _count: usize) -> io::Result<Vec<Self>> {
        let (devices, shapes): (Vec<Arc<str>>, Vec<Shape>) = unpacker.value()?;
        let codes = unpacker.integers()?;
        let mut starts = ColumnReader::new(unpacker)?;
        let mut durations = ColumnReader::new(unpacker)?;
        let mut bytes = ColumnReader::new(unpacker)?;
        let mut correlations = ColumnReader::new(unpacker)?;
        let mut graph_nodes = ColumnReader::new(unpacker)?;
        let mut launches = ColumnReader::new(unpacker)?;
        let mut appends = ColumnReader::new(unpacker)?;
        let mut submits = ColumnReader::new(unpacker)?;
        let mut last_durations = vec![0; shapes.len()];
        let mut end_ns = 0;
        let op_of = |code: &u64| {
            let shape = &shapes[*code as usize];
            let device = devices[shape.device].clone();
            let start_ns = starts.near(end_ns);
            let duration_ns = &mut last_durations[*code as usize];
            *duration_ns = durations.near(*duration_ns);
            end_ns = start_ns.wrapping_add(*duration_ns);
            let launch = shape.launch.map(|LaunchShape { tid, has_span }| Launch {
                tid,
                time_ns: launches.delta(),
                has_span,
            });
            let queued = shape.queued.map(|QueuedShape { call, simd_width }| {
                let append_ns = appends.near(expected_append_ns(launch, start_ns));
                Queued {
                    call,
                    append_ns,
                    submit_ns: submits.near(append_ns),
                    simd_width,
                }
            });
            DeviceOp {
                device,
                stream: shape.stream,
                kind: shape.kind,
                site: shape.site,
                location: shape.location,
                start_ns,
                end_ns,
                bytes: shape.has_bytes.then(|| bytes.plain()),
                direction: shape.direction.map(|index| DIRECTIONS[index]),
                pageable: shape.pageable,
                shape: shape.kernel,
                correlation: shape
                    .has_correlation
                    .then(|| correlations.delta().cast_unsigned()),
                launch,
                graph_node: shape
                    .has_graph_node
                    .then(|| graph_nodes.delta().cast_unsigned()),
                queued,
            }
        };
        Ok(codes.iter().map(op_of).collect())
    }

    #[inline]
    fn keys(&self) -> KeyBounds {
        KeyBounds::interval(self.start_ns, self.end_ns)
            .correlated(self.correlation)
            .with(Key::Tid, self.launch.map(|launch| launch.tid.into()))
            .with(Key::Launch, self.launch.map(|launch| launch.time_ns))
    }

    fn map_sites(ops: &mut [Self], map: &mut impl FnMut(SiteRef) -> SiteRef) {
        for op in ops {
            op.site = map(op.site);
            op.location = map(op.location);
            op.queued
                .iter_mut()
                .for_each(|queued| queued.call = map(queued.call));
        }
    }
}

fn expected_append_ns(launch: Option<Launch>, start_ns: i64) -> i64 {
    launch.map_or(start_ns, |launch| launch.time_ns)
}
