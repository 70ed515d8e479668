//! Names and writes each process's files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use jiff::Timestamp;
use lanescope_export::notes::{self, Purpose};
use lanescope_model::Loss;
use lanescope_store::Trace;
use lanescope_terminal as terminal;

use super::arguments::{self, Arguments, Format, LogLevel};
use super::layout::summary::Tables;
use super::layout::{Document, Domain, Extras, ProcessData, Selection, write_csv, write_otf2};
use crate::placeholders::Values;
use crate::warn_of_left_out;

/// Where one pass's files go, with the placeholders still in.
pub struct Outputs<'a> {
    arguments: &'a Arguments,
    pub folder: String,
    pub prefix: String,
    started: SystemTime,
    taken: BTreeSet<PathBuf>,
}

fn with_stem(prefix: &Path, stem: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(format!("_{stem}"));
    path.into()
}

impl Format {
    fn document(self) -> Option<Document> {
        match self {
            Self::Json => Some(Document::Json),
            Self::Pftrace => Some(Document::Pftrace),
            Self::Rocpd => Some(Document::Rocpd),
            Self::Csv | Self::Otf2 => None,
        }
    }

    /// How the name ends of the one file that every process has in this format.
    fn stem(self) -> &'static str {
        match self {
            Self::Csv => "agent_info.csv",
            Self::Json => "results.json",
            Self::Pftrace => "results.pftrace",
            Self::Rocpd => "results.db",
            Self::Otf2 => "results.otf2",
        }
    }
}

impl<'a> Outputs<'a> {
    pub fn new(arguments: &'a Arguments, pass: Option<&str>) -> Self {
        let given = |option: &Option<String>, variable| {
            option.clone().or_else(|| std::env::var(variable).ok())
        };
        let folder =
            given(&arguments.output_directory, "ROCPROF_OUTPUT_PATH").unwrap_or(".".into());
        Self {
            arguments,
            folder: pass
                .map(|pass| format!("{folder}/{pass}"))
                .unwrap_or(folder),
            prefix: given(&arguments.output_file, "ROCPROF_OUTPUT_FILE_NAME")
                .unwrap_or("%hostname%/%pid%".into()),
            started: SystemTime::now(),
            taken: BTreeSet::new(),
        }
    }

    /// Writes the files of each process, and returns the domains that had records. A failure for
    /// one process does not stop the others.
    pub fn write(
        &mut self,
        trace: &Trace,
        losses: &[Loss],
        selection: &Selection,
    ) -> Result<BTreeSet<Domain>> {
        let launch_time = Timestamp::try_from(self.started)?;
        let mut domains = BTreeSet::new();
        let mut failure = None;
        ProcessData::each(trace, selection, Purpose::StandIn, |data| {
            domains.extend(data.domains());
            let values = Values::of(data.process, trace.processes(), launch_time);
            data.config["output_path"] = values.expand(&self.folder).into();
            data.config["output_file"] = values.expand(&self.prefix).into();
            let written = self.claim(&values).and_then(|prefix| {
                self.write_process(data, losses, &prefix)
                    .with_context(|| format!("{}_*", prefix.display()))
            });
            failure = failure.take().or(written.err());
            Ok(())
        })?;
        failure.map_or(Ok(domains), Err)
    }

    fn expand(&self, values: &Values) -> PathBuf {
        Path::new(&values.expand(&self.folder))
            .join(values.expand(&self.prefix).trim_start_matches('/'))
    }

    /// Chooses the prefix of a process's files, and creates one of them to hold it. An earlier
    /// run's files are replaced. If another process of this job has the prefix, the pid is added.
    fn claim(&mut self, values: &Values) -> Result<PathBuf> {
        let wanted = self.expand(values);
        let folder = wanted.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        // Other launchers, such as other ranks', choose their names in turn. Not every file system
        // can lock.
        let turn = File::open(folder)?;
        let _ = turn.lock();

        let probe = |prefix: &Path| with_stem(prefix, self.arguments.output_format[0].stem());
        let is_free = |prefix: &PathBuf| {
            let written = fs::metadata(probe(prefix)).and_then(|file| file.modified());
            !self.taken.contains(prefix) && !written.is_ok_and(|written| written >= self.started)
        };
        let with_pid = (1..).map(|count| match count {
            1 => with_stem(&wanted, &values.pid.to_string()),
            _ => with_stem(&wanted, &format!("{}.{count}", values.pid)),
        });
        let prefix = std::iter::once(wanted.clone())
            .chain(with_pid)
            .find(is_free)
            .unwrap_or_default();
        let claimed = File::options()
            .create(true)
            .append(true)
            .open(probe(&prefix));
        claimed
            .and_then(|file| file.set_modified(SystemTime::now()))
            .with_context(|| probe(&prefix).display().to_string())?;
        self.taken.insert(prefix.clone());
        Ok(prefix)
    }

    fn announce(&self, path: &Path) {
        if self.arguments.log_level != LogLevel::Fatal {
            terminal::inform(&format!(
                "[rocprofv3] Opened result file: {}",
                path.display()
            ));
        }
    }

    /// Writes one process in each format. A failure in one format does not stop the others.
    fn write_process(&self, data: &ProcessData, losses: &[Loss], prefix: &Path) -> Result<()> {
        let formats: BTreeSet<_> = self.arguments.output_format.iter().collect();
        let outcomes = formats.into_iter().map(|format| -> Result<()> {
            let paths = match (format.document(), with_stem(prefix, format.stem())) {
                (Some(document), path) => document.write(data, &path).map(|()| vec![path]),
                (None, path) if *format == Format::Otf2 => {
                    write_otf2(data, &path).map(|left_out| {
                        warn_of_left_out("OTF2", &left_out, "json and rocpd keep them");
                        vec![path]
                    })
                }
                (None, _) => {
                    // lanescope reads JSON or rocpd in preference to CSV, and those hold the notes
                    // too.
                    let has_fuller = [Format::Json, Format::Rocpd]
                        .iter()
                        .any(|fuller| self.arguments.output_format.contains(fuller));
                    let extras = Extras {
                        stats: self.arguments.stats == Some(true),
                        notes: !has_fuller,
                    };
                    write_csv(data, extras, |stem| with_stem(prefix, stem))
                }
            };
            paths.map(|paths| paths.iter().for_each(|path| self.announce(path)))
        });
        let outcomes: Vec<_> = outcomes.collect();
        if self.arguments.output_config == Some(true) {
            let config = serde_json::json!({"rocprofiler-sdk-tool": [{"metadata": {"config": data.config}}]});
            self.write_text(&with_stem(prefix, "config.json"), &format!("{config:#}\n"))?;
        }
        self.write_summary(data, losses, prefix)?;
        outcomes.into_iter().collect()
    }

    fn write_text(&self, path: &Path, text: &str) -> Result<()> {
        fs::write(path, text)?;
        self.announce(path);
        Ok(())
    }

    fn write_summary(&self, data: &ProcessData, losses: &[Loss], prefix: &Path) -> Result<()> {
        let tables = Tables {
            per_domain: self.arguments.summary_per_domain == Some(true),
            groups: self.arguments.summary_groups.clone(),
            overall: self.arguments.summary == Some(true),
            unit: arguments::unit(&self.arguments.summary_units),
        };
        let text = tables.render(data);
        let indented = || {
            text.lines()
                .map(|line| {
                    if line.is_empty() {
                        "\n".into()
                    } else {
                        format!("    {line}\n")
                    }
                })
                .collect::<String>()
        };
        match &*self.arguments.summary_output_file {
            _ if text.is_empty() => Ok(()),
            "stderr" => Ok(io::stderr().write_all(indented().as_bytes())?),
            "stdout" => Ok(io::stdout().write_all(indented().as_bytes())?),
            name => self.write_text(
                &with_stem(prefix, &format!("{}.txt", name.trim_end_matches(".txt"))),
                &(text + &notes::loss_lines(losses)),
            ),
        }
    }
}
