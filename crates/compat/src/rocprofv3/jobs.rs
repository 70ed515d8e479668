//! Job files. Each job is a set of options under their long names, with underscores for hyphens.

use std::ffi::OsString;
use std::path::Path;

use lanescope_terminal as terminal;
use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

use crate::text_file;

const MAX_MEBIBYTES: u64 = 1;
const MAX_DEPTH: usize = 128;

/// Reads a job file, and gives each job as the words of a command line.
pub fn read(path: &Path) -> Result<Vec<Vec<OsString>>, String> {
    let text = text_file::read(path, MAX_MEBIBYTES).map_err(|cause| cause.to_string())?;
    let lines = text
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default().trim());
    let lines: Vec<_> = (1..)
        .zip(lines)
        .filter(|(_, line)| !line.is_empty())
        .collect();
    for (number, line) in &lines {
        text_file::check(line).map_err(|problem| format!("line {number}: {problem}"))?;
    }
    // A job in YAML may have a line of counters too.
    let has_jobs = lines.iter().any(|(_, line)| line.contains("jobs"));
    if has_jobs || lines.iter().all(|(_, line)| counters_in(line).is_none()) {
        return read_jobs(&text);
    }
    // AMD's text files hold nothing but counters, a pass to a line.
    let mut words = Vec::new();
    for (number, line) in lines {
        match counters_in(line) {
            Some(names) => words.extend(["--pmc"].into_iter().chain(names).map(OsString::from)),
            None => terminal::warn(
                &format!(
                    "{}:{number} does not start with pmc:, and has no effect",
                    path.display()
                ),
                "put a pass's counters on one line, and give other options in YAML or on the command line",
            ),
        }
    }
    Ok(vec![words])
}

fn counters_in(line: &str) -> Option<impl Iterator<Item = &str>> {
    let (_, names) = line
        .split_once(':')
        .filter(|(key, _)| key.trim().eq_ignore_ascii_case("pmc"))?;
    let is_separator =
        |character: char| character.is_whitespace() || [',', ';'].contains(&character);
    Some(names.split(is_separator).filter(|name| !name.is_empty()))
}

/// Parses jobs in YAML or in JSON, which is YAML too once its white space is normalised.
fn read_jobs(text: &str) -> Result<Vec<Vec<OsString>>, String> {
    let as_json = serde_json::from_str::<serde_json::Value>(text).map(|json| json.to_string());
    let text = as_json.as_deref().unwrap_or(text);
    check_size(text)?;
    let documents = YamlLoader::load_from_str(text).map_err(|cause| cause.to_string())?;
    let mut all = Vec::new();
    for root in documents.iter().filter(|root| !root.is_null()) {
        let jobs = root["jobs"].as_vec().ok_or("it has no list of jobs")?;
        let mut keys = root
            .as_hash()
            .into_iter()
            .flatten()
            .filter_map(|(key, _)| key.as_str());
        if let Some(key) = keys.find(|key| *key != "jobs") {
            terminal::warn(
                &format!("{key} is outside the list of jobs, and has no effect"),
                "put it in each job",
            );
        }
        jobs.iter()
            .try_for_each(|job| words_of(job).map(|words| all.push(words)))?;
    }
    if all.is_empty() {
        Err("it has no list of jobs".into())
    } else {
        Ok(all)
    }
}

/// Refuses YAML that could exhaust memory or the stack: a few aliases can stand for a tree of any
/// size, and the loader recurses.
fn check_size(text: &str) -> Result<(), String> {
    const MAX_ALIASES: usize = 8;
    let mut parser = Parser::new_from_str(text);
    let mut depth = 0;
    let mut aliases = 0;
    while depth <= MAX_DEPTH && aliases <= MAX_ALIASES {
        match parser.next_token().map_err(|cause| cause.to_string())?.0 {
            Event::StreamEnd => return Ok(()),
            Event::SequenceStart(..) | Event::MappingStart(..) => depth += 1,
            Event::SequenceEnd | Event::MappingEnd => depth -= 1,
            Event::Alias(_) => aliases += 1,
            _ => {}
        }
    }
    Err(format!(
        "it is nested deeper than {MAX_DEPTH}, or has over {MAX_ALIASES} aliases"
    ))
}

fn words_of(job: &Yaml) -> Result<Vec<OsString>, String> {
    let mut words = Vec::new();
    for (key, value) in job.as_hash().ok_or("a job is not a set of options")? {
        let key = key.as_str().ok_or("an option's name is not text")?;
        let option = format!("--{}", key.replace('_', "-"));
        let text = |value: &Yaml| match value {
            Yaml::String(text) | Yaml::Real(text) => Ok(text.clone()),
            Yaml::Integer(number) => Ok(number.to_string()),
            Yaml::Boolean(flag) => Ok(flag.to_string()),
            _ => Err(format!(
                "{key} has a value that is no text, number or switch"
            )),
        };
        match value {
            Yaml::Null => {}
            Yaml::Array(values) if values.is_empty() => {}
            Yaml::Array(values) => {
                words.push(option);
                words.extend(values.iter().map(text).collect::<Result<Vec<_>, _>>()?);
            }
            _ => words.push(format!("{option}={}", text(value)?)),
        }
    }
    Ok(words.into_iter().map(Into::into).collect())
}
