//! A line for each entry into a call, and one for each exit.

use std::fmt::Write;

use lanescope_ingest::run::CallEvent;
use lanescope_model::arguments::{self, Argument, Role, Value};
use lanescope_model::text;

use super::Layout;

/// Names what a pointer parameter points to: `phEvent` points to an `hEvent`.
fn target_name(parameter: &str) -> &str {
    let is_name = |rest: &&str| {
        rest.starts_with(|first: char| first.is_ascii_uppercase() || "hp".contains(first))
    };
    parameter
        .strip_prefix('p')
        .filter(is_name)
        .unwrap_or(parameter)
}

impl Layout {
    /// Formats one entry or exit, with its newline. `start_ns` is the start of the run.
    pub fn call_line(&self, event: &CallEvent, start_ns: i64) -> String {
        let tid = if self.tid {
            format!("<TID:{}> ", event.tid)
        } else {
            String::new()
        };
        let head = format!(
            "[{}] {}{tid}{}",
            event.time_ns - self.origin_ns(start_ns),
            self.pid_tag(event.pid),
            event.name
        );
        let mut line = match event.duration_ns {
            None => format!(">>>> {head}:"),
            Some(ns) => format!("<<<< {head} [{ns} ns]"),
        };
        for Argument { role, name, value } in arguments::decode(&event.arguments) {
            let _ = match role {
                Role::Own => write!(line, " {name} = {}", self.show(&value)),
                Role::Result => write!(line, " -> {}", self.show(&value)),
                Role::Target | Role::Before => match self.assignments(target_name(&name), &value) {
                    text if text.is_empty() => Ok(()),
                    text if event.duration_ns.is_none() => write!(line, " ({text})"),
                    text => write!(line, " {text}"),
                },
            };
        }
        text::printable(&line) + "\n"
    }

    fn assignments(&self, name: &str, value: &Value) -> String {
        match value {
            Value::Fields(_) if !self.structures => String::new(),
            Value::List(values) => {
                let each = values
                    .iter()
                    .enumerate()
                    .map(|(index, value)| self.assignments(&format!("{name}[{index}]"), value));
                each.filter(|text| !text.is_empty())
                    .collect::<Vec<_>>()
                    .join(" ")
            }
            _ => format!("{name} = {}", self.show(value)),
        }
    }

    fn show(&self, value: &Value) -> String {
        let braced = |parts: Vec<String>| format!("{{{}}}", parts.join(", "));
        match value {
            Value::Number(number) => number.to_string(),
            Value::Address(0) => "0".into(),
            Value::Address(address) => format!("{address:#x}"),
            Value::Text(text) if self.demangle => {
                format!("\"{}\"", lanescope_symbols::demangle(text))
            }
            Value::Text(text) => format!("\"{text}\""),
            Value::Word(word) => word.clone(),
            Value::Status { code, name } => {
                format!(
                    "{} ({code})",
                    if name.is_empty() { "UNKNOWN" } else { name }
                )
            }
            Value::Fields(fields) => braced(
                fields
                    .iter()
                    .map(|field| format!("{} = {}", field.name, self.show(&field.value)))
                    .collect(),
            ),
            Value::List(values) => braced(values.iter().map(|value| self.show(value)).collect()),
        }
    }
}
