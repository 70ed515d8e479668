//! A streamer, and where its reports go.

use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_format::time::Nanos;
use lanescope_level_zero::ZET_METRIC_TYPE_IP;
use lanescope_level_zero::zet::{self, Activation, Calculated, Obstacle, Streamer};

use super::Target;
use super::choice::{self, ChosenGroup};
use super::samples::Timeline;
use super::stalls;
use crate::core::recorder;
use crate::sources::shared::pause_history;

const OVERFLOW: &str =
    "times a device's buffer of metric samples overflowed, and samples were dropped";
/// How many seconds of reports the driver is asked to have room for. The collector comes many times
/// in that.
const BUFFER_SECONDS: u32 = 2;
/// The most reports that Intel's buffers hold.
const MAX_REPORTS: u32 = 1 << 16;
/// The most reads in one pass. After an overflow of stalls, xe answers a read with that news alone,
/// and the next with the buffer.
const MAX_READS: usize = 4;

pub struct Stream {
    target: Target,
    chosen: ChosenGroup,
    streamer: Streamer,
    most_per_read: u32,
    sink: Sink,
}

enum Sink {
    Timeline(Timeline),
    /// Stalls have no time but that of the reads between which they came.
    Stalls {
        /// The index of the instruction's address in a report.
        position: usize,
        last_read: Nanos,
    },
}

impl Stream {
    pub fn open(
        target: &Target,
        activation: &Activation,
        chosen: &ChosenGroup,
        hz: u32,
    ) -> Option<Self> {
        let open = || {
            let (sink, batch, most_per_read) = match chosen.position_of(ZET_METRIC_TYPE_IP) {
                // Their buffer's size follows from the device's, and xe refuses a batch that is
                // larger.
                Some(position) => (
                    Sink::Stalls {
                        position,
                        last_read: Nanos::now(),
                    },
                    1,
                    u32::MAX,
                ),
                None => {
                    let batch = (hz * BUFFER_SECONDS).clamp(1024, MAX_REPORTS);
                    // The driver's buffer may be larger than was asked for.
                    (
                        Sink::Timeline(Timeline::new(target, chosen)?),
                        batch,
                        4 * batch,
                    )
                }
            };
            let streamer = activation.streamer(
                &chosen.group,
                Duration::from_secs(1) / hz.max(1),
                batch,
                None,
            );
            let streamer = streamer.map_err(|error| Obstacle::behind(&error))?;
            Ok(Self {
                target: target.clone(),
                chosen: chosen.clone(),
                streamer,
                most_per_read,
                sink,
            })
        };
        open()
            .map_err(|obstacle| target.report(&format!("{} was", chosen.name), obstacle))
            .ok()
    }

    fn read(&mut self) -> zet::Result<Calculated> {
        let mut has_dropped = false;
        for _ in 0..MAX_READS {
            let reports = self.streamer.read(self.most_per_read)?;
            if !reports.has_dropped() || !reports.bytes().is_empty() {
                let calculated = choice::calculate(&reports)?;
                return Ok(Calculated {
                    has_dropped: has_dropped || calculated.has_dropped,
                    ..calculated
                });
            }
            has_dropped = true;
        }
        Ok(Calculated {
            has_dropped,
            sets: Vec::new(),
        })
    }

    /// Records all that the driver has. Returns whether the streamer still works.
    pub fn drain(&mut self) -> bool {
        let calculated = match self.read() {
            Ok(calculated) => calculated,
            Err(error) => {
                let obstacle = Obstacle {
                    cause: error.to_string(),
                    fix: String::new(),
                };
                self.target
                    .report(&format!("the rest of {} was", self.chosen.name), obstacle);
                return false;
            }
        };
        recorder::count_loss(
            LossCode::MetricsMissing,
            OVERFLOW,
            calculated.has_dropped.into(),
        );
        let reports = calculated
            .sets
            .iter()
            .flat_map(|set| set.chunks_exact(self.chosen.metrics.len().max(1)));
        match &mut self.sink {
            Sink::Timeline(timeline) => {
                timeline.record(&self.target, &self.chosen, self.streamer.period(), reports)
            }
            Sink::Stalls {
                position,
                last_read,
            } => {
                let now = Nanos::now();
                if pause_history::was_recording(std::mem::replace(last_read, now), now) {
                    stalls::record(&self.target, &self.chosen, *position, reports);
                }
            }
        }
        true
    }
}
