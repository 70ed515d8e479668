//! Names and writes each process's files.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use lanescope_export::destination;
use lanescope_export::notes::{self, Notes};
use lanescope_model::{Loss, Process, Span, TableSet};
use lanescope_store::Trace;
use lanescope_terminal as terminal;

use super::config_file::PROJECT;
use super::layout::timemory::Profile;
use super::layout::{Labels, Output};
use super::metadata::{self, Written};
use super::plan::{Plan, is_collection};
use super::settings::Settings;
use crate::placeholders::{self, Values};
use crate::{scan, warn_of_left_out};

pub struct Outputs<'a> {
    plan: &'a Plan,
    launch_time: Timestamp,
    /// The pairs of a prefix and a suffix that processes of this run have used.
    taken: BTreeSet<(PathBuf, String)>,
}

/// The files of one process.
struct Files<'a> {
    settings: &'a Settings,
    /// The folder, and how the names begin.
    prefix: PathBuf,
    suffix: String,
    written: Vec<Written>,
    failure: Option<anyhow::Error>,
}

/// Gives `PATH[/TIME][/SUBFOLDER]/PREFIX`, to which [`with_name`] adds a file's name.
pub fn prefix(settings: &Settings, values: &Values, subfolder: &str) -> PathBuf {
    let time = values
        .launch_time_as(settings.text("TIME_FORMAT"))
        .unwrap_or_default();
    let expand = |name| values.expand(&settings.text(name).replace("%launch_time%", &time));
    let dated = if settings.is_on("TIME_OUTPUT") {
        &time
    } else {
        ""
    };
    let folder = Path::new(&expand("OUTPUT_PATH"))
        .join(dated)
        .join(subfolder);
    folder.join(expand("OUTPUT_PREFIX").trim_start_matches('/'))
}

pub fn with_name(prefix: &Path, name: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(name);
    path.into()
}

pub fn announce(settings: &Settings, path: &Path) {
    if settings.number("VERBOSE") >= 0.0 {
        terminal::inform(&format!("[rocprof-sys] Outputting '{}'", path.display()));
    }
}

pub fn write_text(settings: &Settings, path: &Path, text: &str) -> Result<()> {
    let made = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .map_err(Into::into);
    made.and_then(|()| destination::file(path, |out| Ok(out.write_all(text.as_bytes())?)))
        .with_context(|| format!("cannot write {}", path.display()))?;
    announce(settings, path);
    Ok(())
}

/// Whether the process has calls, device ops or samples. Counters and garbage collections do not
/// count, since a mere wrapper has those too.
fn has_events(trace: &Trace, process: &Process) -> Result<bool> {
    let tables = TableSet::of(&["spans", "device_ops", "samples"]);
    scan::any(trace, process, tables, |batch| {
        let is_call = |span: &Span| !is_collection(&batch.sites[span.site]);
        batch.spans.iter().any(is_call) || !batch.device_ops.is_empty() || !batch.samples.is_empty()
    })
}

impl<'a> Outputs<'a> {
    /// Fails before the program has run, where it can tell that the files cannot be written.
    pub fn new(plan: &'a Plan) -> Result<Self> {
        // The default path begins with a placeholder, and lies in the working folder.
        let folder = Path::new(".").join(plan.settings.text("OUTPUT_PATH"));
        placeholders::check_folder(
            &folder.to_string_lossy(),
            "set ROCPROFSYS_OUTPUT_PATH to another folder",
        )?;
        Ok(Self {
            plan,
            launch_time: Timestamp::now(),
            taken: BTreeSet::new(),
        })
    }

    /// Writes the files of each process. A failure for one does not stop the others, and the first
    /// is returned.
    pub fn write(&mut self, trace: &Trace, losses: &[Loss]) -> Result<()> {
        let chosen = self.chosen(trace)?;
        let ids: BTreeSet<_> = chosen.iter().map(|process| process.id).collect();
        let without_files = trace
            .processes()
            .iter()
            .filter(|process| !ids.contains(&process.id));
        let mut guests = Notes::of_guests(trace, without_files)?;
        let write =
            |process| self.write_process(trace, process, losses, std::mem::take(&mut guests));
        chosen
            .into_iter()
            .map(write)
            .collect::<Vec<_>>()
            .into_iter()
            .collect()
    }

    /// Lists the processes that get files: those that have events, or else the program itself. The
    /// program comes first, and so has the first choice of names.
    fn chosen<'t>(&self, trace: &'t Trace) -> Result<Vec<&'t Process>> {
        let is_wanted = |process: &&Process| {
            self.plan
                .programs
                .as_ref()
                .is_none_or(|pattern| pattern.is_match(process.command.program()))
        };
        let wanted: Vec<_> = trace.processes().iter().filter(is_wanted).collect();
        let Some(first) = wanted.first() else {
            terminal::warn(
                "no program matched --launcher, so there are no files",
                "give a pattern for the program's path",
            );
            return Ok(Vec::new());
        };
        // A wrapper's exec keeps the pid.
        let program = *wanted
            .iter()
            .rfind(|process| process.pid == first.pid)
            .unwrap_or(first);
        let mut chosen = Vec::new();
        for process in [program]
            .into_iter()
            .chain(wanted.into_iter().filter(|other| other.id != program.id))
        {
            chosen.extend(has_events(trace, process)?.then_some(process));
        }
        Ok(if chosen.is_empty() {
            vec![program]
        } else {
            chosen
        })
    }

    /// Chooses the names of a process's files. An earlier run's files are replaced. If another
    /// process of this run has the names, the pid is added.
    fn claim(&mut self, values: &Values) -> Files<'a> {
        let settings = &self.plan.settings;
        let prefix = prefix(settings, values, "");
        let rank = values.rank.filter(|_| values.size > 1);
        let wanted = match settings.is_on("USE_PID") || rank.is_some() {
            true => format!("-{}", values.rank.unwrap_or(values.pid)),
            false => String::new(),
        };
        let further = (1..).map(|count| match count {
            1 => format!("{wanted}-{}", values.pid),
            _ => format!("{wanted}-{}.{count}", values.pid),
        });
        let mut suffixes = std::iter::once(wanted.clone()).chain(further);
        let suffix = suffixes
            .find(|suffix| self.taken.insert((prefix.clone(), suffix.clone())))
            .unwrap_or_default();
        Files {
            settings,
            prefix,
            suffix,
            written: Vec::new(),
            failure: None,
        }
    }

    fn write_process(
        &mut self,
        trace: &Trace,
        process: &Process,
        losses: &[Loss],
        guests: Notes,
    ) -> Result<()> {
        let Plan {
            settings,
            choice,
            tag,
            ..
        } = self.plan;
        let mut values = Values::of(process, trace.processes(), self.launch_time);
        values.tag = tag.clone().unwrap_or(values.tag);
        let mut files = self.claim(&values);
        let mut labels = Labels::default();
        if settings.is_on("PROFILE") {
            let profile = Profile::new(
                trace,
                &[process],
                losses,
                choice,
                self.plan.profile_options(),
            )?;
            self.write_profile(&profile, &mut files)?;
            warn_of_left_out(
                "the profile",
                profile.left_out(),
                "the Perfetto trace has each of them",
            );
            labels = profile.into_labels();
        }
        let output = Output::new(trace, process, choice, guests)?;
        if settings.is_on("TRACE") {
            let name = values.expand(settings.text("PERFETTO_FILE"));
            files.add("protobuf", "perfetto", &name, |path| {
                output.write_perfetto(&mut labels, path)
            });
        }
        if settings.is_on("USE_ROCPD") {
            files.add("database", "rocpd", "rocpd.db", |path| {
                output.write_rocpd(&mut labels, path)
            });
        }
        files.add_text("json", "functions", "functions.json", |out| {
            metadata::write_functions(&labels, out)
        });
        let mut about = metadata::document(settings, process, &values, &files.written);
        let ours = &mut about[PROJECT]["metadata"]["lanescope"];
        *ours = notes::troubles(trace, losses).unwrap_or_default();
        ours["left_out"] = output.left_out().to_json();
        files.add_text("json", "metadata", "metadata.json", |out| {
            writeln!(out, "{about:#}")
        });
        files.failure.map_or(Ok(()), Err)
    }

    fn write_profile(&self, profile: &Profile, files: &mut Files) -> io::Result<()> {
        let is_on = |name| self.plan.settings.is_on(name);
        for metric in self
            .plan
            .metrics
            .iter()
            .filter(|metric| profile.has(metric))
        {
            let name = metric.name;
            if is_on("FILE_OUTPUT") && is_on("TEXT_OUTPUT") {
                files.add_text("text", name, &format!("{name}.txt"), |out| {
                    profile.write_table(metric, out)
                });
            }
            if is_on("FILE_OUTPUT") && (is_on("JSON_OUTPUT") || is_on("TREE_OUTPUT")) {
                files.add_text("json", name, &format!("{name}.json"), |out| {
                    profile.write_json(&[metric], out)
                });
            }
            if is_on("COUT_OUTPUT") {
                match profile.write_table(metric, &mut io::BufWriter::new(io::stdout().lock())) {
                    Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

impl Files<'_> {
    /// Writes one file, and notes a failure instead of returning it, so that the other files are
    /// still written. A name that is an absolute path gets no prefix.
    fn add(
        &mut self,
        form: &'static str,
        key: &'static str,
        name: &str,
        write: impl FnOnce(&Path) -> Result<()>,
    ) {
        let dot = name
            .rfind('.')
            .filter(|at| !name[*at..].contains('/'))
            .unwrap_or(name.len());
        let prefix = if name.starts_with('/') {
            Path::new("")
        } else {
            &self.prefix
        };
        let path = with_name(prefix, &[&name[..dot], &self.suffix, &name[dot..]].concat());
        let made = path
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .map_err(Into::into);
        match made
            .and_then(|()| write(&path))
            .with_context(|| path.display().to_string())
        {
            Ok(()) => {
                announce(self.settings, &path);
                self.written.push(Written { form, key, path });
            }
            Err(error) => _ = self.failure.get_or_insert(error),
        }
    }

    fn add_text(
        &mut self,
        form: &'static str,
        key: &'static str,
        name: &str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) {
        self.add(form, key, name, |path| {
            destination::file(path, |out| Ok(write(out)?))
        });
    }
}
