//! Files of settings, as text or as JSON.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use super::catalog::{HONOURED, Kind, PREFIX, Setting};
use super::settings::Settings;
use crate::{environment, text_file};

const MAX_MEBIBYTES: u64 = 16;

/// The key at the root of AMD's JSON files.
pub const PROJECT: &str = "rocprofiler-systems";

/// Reads a file of settings. Returns each name, without its prefix, with its value.
pub fn read(path: &Path) -> Result<Vec<(String, String)>> {
    let parsed = text_file::read(path, MAX_MEBIBYTES)
        .map_err(Into::into)
        .and_then(|text| match text.trim_start().chars().next() {
            Some('{') => from_json(&text),
            Some('<') => bail!("XML is not supported by lanescope's rocprof-sys"),
            _ => from_text(&text),
        });
    parsed.map_err(|cause| {
        anyhow!(
            "cannot read the settings in {}: {cause:#}\n  fix: rocprof-sys-avail -G writes such a file",
            path.display()
        )
    })
}

fn bare(name: &str) -> String {
    let name = name.to_uppercase();
    name.strip_prefix(PREFIX)
        .map_or_else(|| name.clone(), Into::into)
}

/// Parses lines of `NAME = value`. A name that begins with `$` is a variable for later lines, and
/// `$env:NAME` is one of the environment.
fn from_text(text: &str) -> Result<Vec<(String, String)>> {
    let mut variables = BTreeMap::<String, String>::new();
    let mut settings = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.is_empty() {
            continue;
        }
        text_file::check(line).map_err(|problem| anyhow!("line {number}: {problem}"))?;
        let (name, value) = line
            .split_once('=')
            .with_context(|| format!("line {number} has no ="))?;
        let name = name.trim();
        let value = value.trim().trim_matches('"');
        let value = match value.strip_prefix("$env:") {
            Some(variable) => std::env::var(variable).unwrap_or_default(),
            None => variables
                .get(&value.to_uppercase())
                .map_or(value, |defined| defined)
                .into(),
        };
        match name.strip_prefix("$env:") {
            Some(name) if name.starts_with(PREFIX) => settings.push((bare(name), value)),
            Some("") => bail!("line {number} names no variable"),
            Some(name) if std::env::var_os(name).is_none() => environment::set(name, value),
            Some(_) => {}
            None if name.starts_with('$') => _ = variables.insert(name.to_uppercase(), value),
            None => settings.push((bare(name), value)),
        }
    }
    Ok(settings)
}

/// Parses settings in JSON. Any key is accepted at the root, since AMD has changed it between
/// releases, and so is a run's `metadata.json`.
fn from_json(text: &str) -> Result<Vec<(String, String)>> {
    let document: BTreeMap<String, Value> = serde_json::from_str(text)?;
    let settings = document
        .values()
        .find_map(|root| root.get("metadata").unwrap_or(root)["settings"].as_object());
    let settings = settings.context("it has no settings")?;
    // AMD's files have more than settings here, such as the command line.
    let is_setting = |name: &str, entry: &Value| {
        name.to_uppercase().starts_with(PREFIX) || entry.get("value").is_some()
    };
    let values = settings
        .iter()
        .filter(|(name, entry)| is_setting(name, entry))
        .map(|(name, setting)| {
            // AMD writes each setting as an object, and people write the bare value.
            let value = if setting.is_object() {
                setting.get("value")
            } else {
                Some(setting)
            };
            let value = match value.with_context(|| format!("{name} has no value"))? {
                Value::String(text) => text.clone(),
                Value::Null => String::new(),
                other => other.to_string(),
            };
            text_file::check(&value).map_err(|problem| anyhow!("{name}: {problem}"))?;
            Ok((bare(name), value))
        });
    values.collect()
}

/// Lists the settings that belong in a file.
pub fn storable() -> impl Iterator<Item = &'static Setting> {
    HONOURED
        .iter()
        .filter(|setting| setting.name != "CONFIG_FILE")
}

pub fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Switch => "bool",
        Kind::Number => "double",
        Kind::Text | Kind::OneOf(_) => "string",
    }
}

pub fn to_json<'a>(settings: &Settings, chosen: impl Iterator<Item = &'a Setting>) -> Value {
    let entries = chosen.map(
        |&Setting {
             name, kind, about, ..
         }| {
            let value: Value = match kind {
                Kind::Switch => settings.is_on(name).into(),
                Kind::Number => settings.number(name).into(),
                Kind::Text | Kind::OneOf(_) => settings.text(name).into(),
            };
            let variable = format!("{PREFIX}{name}");
            let entry = json!({
                "name": name.to_lowercase(), "environ": variable, "description": about,
                "data_type": type_name(kind), "value": value,
            });
            (variable, entry)
        },
    );
    Value::Object(entries.collect())
}

pub fn to_text<'a>(
    settings: &Settings,
    chosen: impl Iterator<Item = &'a Setting>,
    describes: bool,
) -> String {
    let line = |Setting { name, about, .. }: &Setting| {
        let assignment = format!("{PREFIX}{name:<28} = {}", settings.text(name));
        let comment = if describes {
            format!("\n# {about}\n")
        } else {
            String::new()
        };
        format!("{comment}{}\n", assignment.trim_end())
    };
    chosen.map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_has_comments_variables_and_any_case() {
        let text = "# top\n$On = yes\nrocprofsys_trace = $ON # why\n\nROCPROFSYS_CAUSAL_SOURCE_SCOPE = \"a.c$\"\n";
        let expected = [("TRACE", "yes"), ("CAUSAL_SOURCE_SCOPE", "a.c$")];
        assert_eq!(
            from_text(text).unwrap(),
            expected.map(|(name, value)| (name.into(), value.into()))
        );
        assert_eq!(
            from_text("\nTRACE").unwrap_err().to_string(),
            "line 2 has no ="
        );
    }
}
