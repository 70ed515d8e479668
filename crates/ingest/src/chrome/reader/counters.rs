//! Reads the events that become counters: the format's own, and Kineto's notes on memory.

use std::collections::BTreeMap;

use lanescope_model::{LossCode, Site};
use serde::Deserialize;

use super::{DAMAGED, Reader, Skip};
use crate::chrome::dialect::RawEvent;
use crate::chrome::event::Arguments;
use crate::chrome::owners::Track;
use crate::collector::What;
use crate::json::Scalar;
use crate::own_export;
use crate::slices::Reason;

impl Reader<'_> {
    pub(super) fn add_counters(
        &mut self,
        track: Track,
        raw: &RawEvent,
        time_ns: i64,
    ) -> Result<(), Skip> {
        const NO_NUMBER: Reason = Reason::new(
            LossCode::MarkersMissing,
            "counters have values that are no numbers",
        );
        #[derive(Deserialize)]
        struct Series<'a> {
            #[serde(borrow)]
            args: BTreeMap<String, Scalar<'a>>,
        }
        let Series { args } = serde_json::from_str(raw.source).map_err(|_| DAMAGED)?;
        let is_ours = self.labels.origins.contains_key(&track.pid);
        let (device, name) = if is_ours {
            own_export::device_and_name(raw.name)
        } else {
            (None, raw.name)
        };
        let device = device.map(|device| self.collector.name(Site::named(device)));
        let outcomes = args.iter().map(|(series, value)| {
            let value = value.parse().ok_or(Skip::Because(NO_NUMBER))?;
            // One series is the counter itself, and its key can only be a unit.
            let is_alone = args.len() == 1;
            let unit =
                (is_alone && series != "value").then(|| self.collector.name(Site::named(series)));
            let name = if is_alone {
                name.into()
            } else {
                format!("{name} {series}")
            };
            let name = self.collector.name(Site::named(&name));
            self.add_moment(
                track,
                name,
                time_ns,
                What::Counter {
                    device,
                    value,
                    unit,
                },
            )
        });
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }

    /// Turns one of Kineto's memory events into a counter of the bytes allocated.
    pub(super) fn add_memory(
        &mut self,
        track: Track,
        arguments: &Arguments,
        time_ns: i64,
    ) -> Result<(), Skip> {
        let value = arguments
            .total_allocated
            .and_then(Scalar::parse)
            .ok_or(DAMAGED)?;
        let device = arguments.memory_device.and_then(Scalar::parse::<u32>);
        let name = device.map_or("allocated on the host".into(), |device| {
            format!("allocated on device {device}")
        });
        let name = self.collector.name(Site::named(&name));
        let device = device.map(|device| self.collector.name(Site::named(&device.to_string())));
        let unit = Some(self.collector.name(Site::named("bytes")));
        self.add_moment(
            track,
            name,
            time_ns,
            What::Counter {
                device,
                value,
                unit,
            },
        )
    }
}
