//! JAX and TensorFlow write each host's recording in up to three forms, side by side. Only the
//! fullest is read.

use lanescope_model::LossCode;

use super::xplane;
use crate::COPY_AGAIN;
use crate::collector::Collector;
use crate::files::{Input, plain_name};
use crate::formats::Format;

const XPLANE: &str = ".xplane.pb";
/// The JSON is cut off at a fixed number of events, and lacks the kernels' shapes.
const JSON: &str = ".trace.json";
/// JAX's copy of the JSON, without the keys that Perfetto rejects.
const PERFETTO_COPY: &str = "perfetto_trace.json";

/// Whether only this profiler gives a file such a name. PyTorch's end in `.trace.json` too.
pub fn is_recording(file_name: &str) -> bool {
    let name = plain_name(file_name);
    name.ends_with(XPLANE) || name == PERFETTO_COPY
}

/// Whether it is one of the files that the profiler or its viewer derives from a recording.
pub fn is_digest(file_name: &str) -> bool {
    let endings = [
        ".hlo_proto.pb",
        ".input_pipeline.pb",
        ".kernel_stats.pb",
        ".memory_profile.json",
        ".op_stats.pb",
        ".overview_page.pb",
        ".sstable",
        ".tensorflow_stats.pb",
        "cache_version.txt",
    ];
    endings.iter().any(|ending| file_name.ends_with(ending))
}

pub fn keep_one_of_each(inputs: &mut Vec<Input>, collector: &mut Collector) {
    let position = |inputs: &[Input], name: &str| {
        inputs
            .iter()
            .position(|input| plain_name(&input.name) == name)
    };
    let hosts = inputs.iter().filter(|input| input.format == Format::XPlane);
    let hosts: Vec<_> = hosts
        .filter_map(|input| Some(plain_name(&input.name).strip_suffix(XPLANE)?.to_owned()))
        .collect();
    for host in &hosts {
        let whole = position(inputs, &format!("{host}{XPLANE}"));
        let Some((whole, json)) = whole.zip(position(inputs, &format!("{host}{JSON}"))) else {
            continue;
        };
        let is_cut = inputs[whole].content().is_ok_and(xplane::is_cut);
        let reason = format!(
            "{} is cut short, so the JSON beside it was read",
            inputs[whole].name
        );
        collector.lose(LossCode::Damaged, reason, is_cut.into(), COPY_AGAIN);
        inputs.remove(if is_cut { whole } else { json });
    }
    let is_original = |input: &Input| {
        let name = plain_name(&input.name);
        name.ends_with(JSON) && !name.ends_with(".pt.trace.json")
    };
    if !hosts.is_empty() || inputs.iter().any(is_original) {
        inputs.retain(|input| plain_name(&input.name) != PERFETTO_COPY);
    }
}
