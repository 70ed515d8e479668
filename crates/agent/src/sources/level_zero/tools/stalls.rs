//! Stall samples: how often threads were found at each instruction, and why they were there.

use lanescope_format::record::code::pack;
use lanescope_format::record::metrics::Stalls;
use lanescope_format::record::{Record, Text};
use lanescope_level_zero::zet::Value;

use super::choice::ChosenGroup;
use super::{Target, code};
use crate::core::recorder;

/// The hardware counts addresses in units of the smallest instruction.
const ADDRESS_SHIFT: u32 = 3;

/// Records the counts of each report at its instruction. `position` is the index of the address in
/// a report.
pub fn record<'a>(
    target: &Target,
    chosen: &ChosenGroup,
    position: usize,
    reports: impl Iterator<Item = &'a [Value]>,
) {
    let with_address =
        |report: &'a [Value]| Some((report[position].as_u64()? << ADDRESS_SHIFT, report));
    let (addresses, reports): (Vec<_>, Vec<_>) = reports.filter_map(with_address).unzip();
    for (location, report) in code::locate(target.root, &addresses)
        .into_iter()
        .zip(reports)
    {
        let mut values = chosen.values(report);
        values.retain(|(_, count)| *count > 0.0);
        let code::CodeLocation {
            kernel,
            offset,
            line,
        } = location;
        if !values.is_empty() {
            let stalls = Stalls {
                device: target.number,
                kernel: kernel.map(|(site, _)| site),
                address: offset,
                line: line.map(|(site, _)| site),
                values: Text(&pack(&values)),
            };
            recorder::write_shared_record(Record::Stalls(stalls));
        }
    }
}
