//! `rocprof-sys-avail`: lists the settings and components that lanescope honours, and writes files
//! of settings.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use lanescope_export::destination;
use lanescope_model::text::printable;
use lanescope_terminal as terminal;
use lanescope_terminal::table::{Field, Table};
use regex_lite::{Regex, RegexBuilder};
use serde_json::json;

use crate::Tracer;
use crate::rocprof_sys::catalog::{self, HONOURED, PREFIX, Setting};
use crate::rocprof_sys::config_file::{self, PROJECT};
use crate::rocprof_sys::flags::Takes::*;
use crate::rocprof_sys::flags::{CommandLine, Flag, Tool, flag};
use crate::rocprof_sys::layout::timemory::METRICS;
use crate::rocprof_sys::settings::{Settings, refusal};
use crate::rocprof_sys::{or_refuse, outputs};

const FLAGS: &[Flag] = &[
    flag(
        "settings S print-settings",
        Switch,
        "",
        "List the settings; that is the default",
    ),
    flag(
        "components C print-components",
        Switch,
        "",
        "List the metrics of the profiles",
    ),
    flag(
        "hw-counters H print-hw-counters",
        Switch,
        "",
        "List the hardware counters, of which there are none",
    ),
    flag(
        "all a",
        Switch,
        "",
        "List all of those, with their descriptions",
    ),
    flag("filter r", Many("REGEX"), "", "Keep the rows that match"),
    flag("ignore-case i", Switch, "", "In either case"),
    flag("alphabetical", Switch, "", "Sort the rows"),
    flag("brief b", Switch, "", "Leave out the values and types"),
    flag("description d", Switch, "", "Add the descriptions"),
    flag("markdown M", Switch, "", "Write tables in Markdown"),
    flag("csv", Switch, "", "Write CSV"),
    flag("csv-separator", One("CHARACTER"), "", "In place of a comma"),
    flag("output O", One("FILE"), "", "Write the lists to a file"),
    flag(
        "generate-config G",
        Optional("FILE"),
        "",
        "Write a file of settings [default: rocprof-sys-config]",
    ),
    flag(
        "config-format F",
        SomeOf(&["txt", "json", "xml"]),
        "",
        "Its forms, unless its name says",
    ),
    flag("force", Switch, "", "Replace that file"),
    // All that is listed is available, and nothing is held back as advanced.
    flag("available A", Switch, "", ""),
    flag("advanced", Switch, "", ""),
    flag("monochrome", Switch, "", ""),
    flag("debug", Switch, "", ""),
    flag("verbose", Optional("LEVEL"), "", ""),
];

const REFUSED: &[(&str, &str)] = &[
    (
        "the settings have no categories here",
        "list-categories, category-filter R, categories c",
    ),
    (
        "docs/rocprof-sys.md has the placeholders",
        "list-keys, expand-keys, tag t",
    ),
    (
        "the tables have one form",
        "highlight p hl, string s, value v, filename f, column-width w, max-total-width W",
    ),
];

/// A table to print. Its first row has the headings.
type List = Vec<Vec<String>>;

pub fn run(_: Tracer) -> Result<u8> {
    let about = "List what can be set and measured.";
    let tool = Tool {
        name: "rocprof-sys-avail",
        about,
        operands: "",
        flags: FLAGS.into(),
        refused: REFUSED,
    };
    let line = or_refuse(tool.parse());
    let settings = or_refuse(Settings::default().complete());
    let filters = or_refuse(filters(&line));
    let is_kept =
        |text: &str| filters.is_empty() || filters.iter().any(|filter| filter.is_match(text));
    if line.has("generate-config") {
        let chosen: Vec<_> = config_file::storable()
            .filter(|setting| is_kept(&format!("{PREFIX}{}", setting.name)))
            .collect();
        let paths = or_refuse(config_paths(&line));
        return paths
            .iter()
            .try_for_each(|path| generate(&line, &settings, &chosen, path))
            .map(|()| 0);
    }
    let separator = or_refuse(separator(&line));
    let texts = lists(&line, &settings).into_iter().map(|mut list| {
        let mut rows = list.split_off(1);
        rows.retain(|row| row.iter().any(|field| is_kept(field)));
        if line.is_on("alphabetical") {
            rows.sort();
        }
        list.extend(rows);
        render(&line, separator, list)
    });
    let text = texts.collect::<Vec<_>>().join("\n");
    let path = Path::new(line.value("output").unwrap_or("-"));
    destination::file(path, |out| Ok(out.write_all(text.as_bytes())?)).map(|()| 0)
}

fn filters(line: &CommandLine) -> Result<Vec<Regex>> {
    let build = |filter: Regex| {
        Ok(RegexBuilder::new(filter.as_str())
            .case_insensitive(line.is_on("ignore-case"))
            .build()?)
    };
    line.patterns("filter")?.into_iter().map(build).collect()
}

fn separator(line: &CommandLine) -> Result<char> {
    let given = line.value("csv-separator").unwrap_or(",").parse().ok();
    given.context("the value of --csv-separator is not valid\n  fix: give one character")
}

fn lists(line: &CommandLine, settings: &Settings) -> Vec<List> {
    let wants = |option| line.is_on(option) || line.is_on("all");
    let row = |name: &str, details: &[&str], about: &str| {
        let details = details.iter().copied().filter(|_| !line.is_on("brief"));
        [name]
            .into_iter()
            .chain(details)
            .chain(wants("description").then_some(about))
            .map(String::from)
            .collect()
    };
    let mut lists = Vec::new();
    if wants("components") {
        let rows = METRICS
            .iter()
            .map(|metric| row(metric.name, &["true"], metric.description));
        lists.push(
            [row("COMPONENT", &["AVAILABLE"], "DESCRIPTION")]
                .into_iter()
                .chain(rows)
                .collect(),
        );
    }
    if wants("settings") || !wants("components") && !wants("hw-counters") {
        let rows = HONOURED.iter().map(
            |&Setting {
                 name, kind, about, ..
             }| {
                row(
                    &format!("{PREFIX}{name}"),
                    &[settings.text(name), config_file::type_name(kind)],
                    about,
                )
            },
        );
        let headings = row(
            "ENVIRONMENT VARIABLE",
            &["VALUE", "DATA TYPE"],
            "DESCRIPTION",
        );
        lists.push([headings].into_iter().chain(rows).collect());
    }
    if wants("hw-counters") {
        terminal::warn(catalog::NO_COUNTERS, "");
        lists.push(vec![row("HARDWARE COUNTER", &["AVAILABLE"], "DESCRIPTION")]);
    }
    lists
}

fn render(line: &CommandLine, separator: char, mut list: List) -> String {
    if line.is_on("csv") {
        // The `csv` crate's separator is one byte, and this option takes any character.
        let field = |text: &String| {
            if text.contains([separator, '"', '\n', '\r']) {
                format!("\"{}\"", text.replace('"', "\"\""))
            } else {
                text.clone()
            }
        };
        let between = separator.to_string();
        let join = |row: &Vec<String>| Vec::from_iter(row.iter().map(field)).join(&between) + "\n";
        return list.iter().map(join).collect();
    }
    if line.is_on("markdown") {
        list.insert(1, vec!["---".into(); list[0].len()]);
        let fields = |row: &Vec<String>| {
            Vec::from_iter(row.iter().map(|text| printable(text).replace('|', "\\|")))
        };
        return list
            .iter()
            .map(|row| format!("| {} |\n", fields(row).join(" | ")))
            .collect();
    }
    let mut table = Table::new(&Vec::from_iter(list[0].iter().map(String::as_str)));
    list.into_iter()
        .skip(1)
        .for_each(|row| table.push(row.into_iter().map(Field::Text)));
    table.take_text(None)
}

fn config_paths(line: &CommandLine) -> Result<Vec<PathBuf>> {
    let given = Path::new(
        line.value("generate-config")
            .unwrap_or("rocprof-sys-config"),
    );
    let own = given
        .extension()
        .and_then(|ending| ending.to_str())
        .filter(|ending| ["cfg", "txt", "json", "xml"].contains(ending));
    let stem = if own.is_some() {
        given.with_extension("")
    } else {
        given.into()
    };
    let mut endings: Vec<_> = line
        .values("config-format")
        .into_iter()
        .map(|format| if format == "txt" { "cfg" } else { format })
        .collect();
    if endings.is_empty() {
        endings.push(own.unwrap_or("cfg"));
    }
    if endings.contains(&"xml") {
        return Err(refusal(
            "--config-format xml",
            "files of settings are text or JSON",
        ));
    }
    Ok(endings
        .into_iter()
        .map(|ending| stem.with_added_extension(ending))
        .collect())
}

fn generate(
    line: &CommandLine,
    settings: &Settings,
    chosen: &[&Setting],
    path: &Path,
) -> Result<()> {
    if path.exists() && !line.is_on("force") {
        bail!(
            "{} exists\n  fix: add --force to replace it",
            path.display()
        );
    }
    let text = match path.extension().is_some_and(|ending| ending == "json") {
        true => format!(
            "{:#}\n",
            json!({PROJECT: {"settings": config_file::to_json(settings, chosen.iter().copied())}})
        ),
        false => config_file::to_text(
            settings,
            chosen.iter().copied(),
            line.is_on("description") || line.is_on("all"),
        ),
    };
    outputs::write_text(settings, path, &text)
}
