//! `metadata.json` and `functions.json`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use lanescope_model::Process;
use serde::Serializer;
use serde_json::{Value, json};

use super::catalog::PREFIX;
use super::config_file::{self, PROJECT};
use super::layout::{Labels, timemory};
use super::settings::Settings;
use crate::placeholders::Values;
use crate::processor::Processor;

/// A file that was written, as `metadata.json` lists it.
pub struct Written {
    /// The kind of file, such as `json` or `text`.
    pub form: &'static str,
    pub key: &'static str,
    pub path: PathBuf,
}

/// Writes `functions.json`: each label, with the hash that the profiles know it by.
pub fn write_functions(labels: &Labels, out: &mut dyn Write) -> io::Result<()> {
    write!(out, r#"{{"{PROJECT}": {{"functions": "#)?;
    let hashes = labels
        .all()
        .map(|label| (label.clone(), [timemory::hash(&label)]));
    serde_json::Serializer::pretty(&mut *out).collect_map(hashes)?;
    writeln!(out, "}}}}")
}

/// Makes the content of `metadata.json`. Results get shared, so it has no variables of the
/// environment but the settings.
pub fn document(
    settings: &Settings,
    process: &Process,
    values: &Values,
    written: &[Written],
) -> Value {
    let mut output = BTreeMap::<_, Vec<_>>::new();
    for Written { form, key, path } in written {
        output
            .entry(form)
            .or_default()
            .push(json!({"key": key, "value": [path.to_string_lossy()]}));
    }
    let environment = std::env::vars_os().filter_map(|(name, value)| {
        Some(json!({"key": name.to_str().filter(|name| name.starts_with(PREFIX))?, "value": value.to_string_lossy()}))
    });
    let processor = Processor::of_this_host();
    let info = json!({
        "LANESCOPE_VERSION": env!("CARGO_PKG_VERSION"),
        "COMMAND_LINE": process.command, "HOSTNAME": process.host, "PID": process.pid, "PWD": values.expand("%cwd%"),
        "LAUNCH_DATE": values.launch_time_as("%D"), "LAUNCH_TIME": values.launch_time_as("%H:%M"),
        "CPU_MODEL": processor.model, "CPU_VENDOR": processor.vendor,
        "HW_CONCURRENCY": processor.cores,
    });
    json!({PROJECT: {"metadata": {
        "info": info, "output": output, "environment": Vec::from_iter(environment),
        "settings": config_file::to_json(settings, config_file::storable()),
    }}})
}
