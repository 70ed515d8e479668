//! This host's processor, as AMD's files describe it.

/// Each field is empty or 0 if `/proc/cpuinfo` does not have it.
#[derive(Default)]
pub struct Processor {
    pub model: Option<String>,
    pub vendor: Option<String>,
    /// The number of logical cores.
    pub cores: usize,
}

impl Processor {
    pub fn of_this_host() -> Self {
        let text = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let values = |key| {
            let lines = text.lines().filter(move |line| line.starts_with(key));
            lines.filter_map(|line| Some(line.split_once(": ")?.1))
        };
        Self {
            model: values("model name").next().map(Into::into),
            vendor: values("vendor_id").next().map(Into::into),
            cores: values("processor").count(),
        }
    }
}
