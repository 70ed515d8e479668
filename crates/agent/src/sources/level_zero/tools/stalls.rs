//! Stall samples: how often threads were found at each instruction, and why they were there.

use lanescope_format::record::code::pack;
use lanescope_format::record::metrics::Stalls;
use lanescope_format::record::{Record, Text};
use lanescope_level_zero::zet::Value;

use super::choice::Chosen;
use super::{Target, code};
use crate::core::recorder;

/// The hardware counts addresses in units of the smallest instruction.
const ADDRESS_SHIFT: u32 = 3;

/// `position` is that of the address in a report.
pub fn record<'a>(
    target: &Target,
    chosen: &Chosen,
    position: usize,
    reports: impl Iterator<Item = &'a [Value]>,
) {
    let with_address =
        |report: &'a [Value]| Some((report[position].as_u64()? << ADDRESS_SHIFT, report));
    let (addresses, reports): (Vec<_>, Vec<_>) = reports.filter_map(with_address).unzip();
    for (spot, report) in code::locate(target.root, &addresses)
        .into_iter()
        .zip(reports)
    {
        let mut values = chosen.values(report);
        values.retain(|(_, count)| *count > 0.0);
        let (
            device,
            code::Spot {
                kernel,
                offset,
                line,
                ..
            },
        ) = (target.number, spot);
        if !values.is_empty() {
            let stalls = Stalls {
                device,
                kernel: kernel.map(|it| it.0),
                address: offset,
                line: line.map(|it| it.0),
                values: Text(&pack(&values)),
            };
            recorder::write_shared_record(Record::Stalls(stalls));
        }
    }
}
