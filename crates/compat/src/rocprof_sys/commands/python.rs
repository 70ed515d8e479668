//! `rocprof-sys-python`, to which `python -m rocprofsys` hands over. It records the interpreter
//! with the package's runner, and applies the labels and patterns when it writes.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use lanescope_model::Site;
use regex_lite::Regex;

use crate::Tracer;
use crate::rocprof_sys::flags::Takes::*;
use crate::rocprof_sys::flags::{CommandLine, Flag, Tool, flag};
use crate::rocprof_sys::layout::Verdict;
use crate::rocprof_sys::plan::{self, Plan};
use crate::rocprof_sys::settings::refusal;
use crate::rocprof_sys::{find_file, or_refuse, record, scratch_run};

const FLAGS: &[Flag] = &[
    flag(
        "builtin b",
        Switch,
        "",
        "Record only within @profile and `with profile:`",
    ),
    flag(
        "setup s",
        One("FILE"),
        "",
        "A script to run first, unrecorded",
    ),
    flag("config c", One("FILE"), "", "A file of settings"),
    flag(
        "label",
        SomeOf(&["file", "line", "args"]),
        "",
        "What a label has besides the function",
    ),
    flag(
        "full-filepath F",
        Switch,
        "",
        "A label has the file's whole path",
    ),
    flag(
        "annotate-trace a",
        Switch,
        "",
        "A slice has its file and line as arguments",
    ),
    flag(
        "function-include I",
        Many("REGEX"),
        "",
        "Keep these functions, whatever else excludes them",
    ),
    flag(
        "function-exclude E",
        Many("REGEX"),
        "",
        "Leave out these functions, and all that they call",
    ),
    flag(
        "function-restrict R",
        Many("REGEX"),
        "",
        "Keep only these functions",
    ),
    flag(
        "module-include MI",
        Many("REGEX"),
        "",
        "Keep the functions of these files",
    ),
    flag("module-exclude ME", Many("REGEX"), "", "Leave those out"),
    flag("module-restrict MR", Many("REGEX"), "", "Keep only those"),
    flag(
        "verbosity v",
        One("LEVEL"),
        "VERBOSE",
        "Below 0, the files are not announced",
    ),
    // The words of the interpreter's own command line, from `python -m rocprofsys`.
    flag("interpreter", Many("WORD"), "", ""),
];

const REFUSED: &[(&str, &str)] = &[(
    "calls of C functions are not recorded; `lanescope record --functions` has them",
    "trace-c",
)];

/// What is left out unless other patterns are given: lambdas, comprehensions, and some of the
/// library's plumbing.
const USUAL_FUNCTIONS: &str = "^<.*>$";
const USUAL_MODULES: &str = "(encoder|decoder|threading).py$|^<.*>$";

#[derive(Default)]
struct Patterns {
    include: Vec<Regex>,
    exclude: Vec<Regex>,
    restrict: Vec<Regex>,
}

/// Which Python calls are written, and under which labels.
pub struct Rules {
    functions: Patterns,
    modules: Patterns,
    shows_file: bool,
    shows_line: bool,
    shows_folder: bool,
}

pub fn run(tracer: Tracer) -> Result<u8> {
    let tool = Tool {
        name: "rocprof-sys-python",
        about: "Record a Python script's calls.",
        operands: "<script> <args>",
        flags: FLAGS.into(),
        refused: REFUSED,
    };
    let line = or_refuse(tool.parse());
    let (plan, script) =
        or_refuse(plan(&line).and_then(|plan| Ok((plan, find_file(&line.command[0], "script")?))));
    let setup = or_refuse(
        line.value("setup")
            .map(|name| find_file(name.as_ref(), "script"))
            .transpose(),
    );
    let run = scratch_run(tracer)?;

    let mut command: Vec<OsString> = line
        .values("interpreter")
        .into_iter()
        .map(Into::into)
        .collect();
    if command.is_empty() {
        command.push(std::env::var_os("PYTHON_EXECUTABLE").unwrap_or("python3".into()));
    }
    let start = if line.is_on("builtin") { "off" } else { "on" };
    let runner = [
        run.beside("compat/python/rocprofsys/_script.py"),
        start.into(),
        setup.unwrap_or_default(),
        script,
    ];
    command.extend(
        runner
            .into_iter()
            .map(Into::into)
            .chain(line.command[1..].iter().cloned()),
    );
    record(&plan, &command, run)
}

fn plan(line: &CommandLine) -> Result<Plan> {
    line.require_command()?;
    if line.values("label").contains(&"args") {
        return Err(refusal(
            "--label args",
            "the values of arguments are not recorded",
        ));
    }
    let rules = Rules::of(line)?;
    let mut plan = Plan::new(line.settings.clone().complete()?)?;
    plan.tag = Path::new(&line.command[0])
        .file_stem()
        .map(|stem| stem.to_string_lossy().into());
    plan.choice.judge = Box::new(move |kind, site| plan::judge(kind, site, &rules));
    plan.choice.has_root = false;
    plan.choice.places_python = line.is_on("annotate-trace");
    Ok(plan)
}

fn usual(pattern: &str) -> Vec<Regex> {
    vec![Regex::new(pattern).expect("the pattern is valid")]
}

impl Patterns {
    fn of(line: &CommandLine, what: &str, default: Self) -> Result<Self> {
        let [include, exclude, restrict] =
            ["include", "exclude", "restrict"].map(|how| line.patterns(&format!("{what}-{how}")));
        let exclude = Some(exclude?)
            .filter(|given| !given.is_empty())
            .unwrap_or(default.exclude);
        Ok(Self {
            include: include?,
            exclude,
            restrict: restrict?,
        })
    }

    /// Whether the patterns keep `text`, or `None` if none applies to it.
    fn keeps(&self, text: &str) -> Option<bool> {
        let matches = |patterns: &[Regex]| patterns.iter().any(|pattern| pattern.is_match(text));
        match () {
            _ if !self.restrict.is_empty() => Some(matches(&self.restrict)),
            _ if matches(&self.include) => Some(true),
            _ => matches(&self.exclude).then_some(false),
        }
    }
}

impl Default for Rules {
    fn default() -> Self {
        let [functions, modules] = [USUAL_FUNCTIONS, USUAL_MODULES].map(|pattern| Patterns {
            exclude: usual(pattern),
            ..Patterns::default()
        });
        Self {
            functions,
            modules,
            shows_file: false,
            shows_line: false,
            shows_folder: false,
        }
    }
}

impl Rules {
    fn of(line: &CommandLine) -> Result<Self> {
        let usual = Self::default();
        let label = line.values("label");
        let shows_folder = line.is_on("full-filepath");
        Ok(Self {
            functions: Patterns::of(line, "function", usual.functions)?,
            modules: Patterns::of(line, "module", usual.modules)?,
            shows_file: shows_folder || label.contains(&"file"),
            shows_line: label.contains(&"line"),
            shows_folder,
        })
    }

    /// Decides how a Python call appears. The function patterns outrank the module patterns. A
    /// named function that is excluded takes its callees with it.
    pub fn judge(&self, site: &Site) -> Verdict {
        let path = site.file.as_deref().unwrap_or_default();
        let name = site.name.rsplit('.').next().unwrap_or_default();
        match self.functions.keeps(name) {
            Some(false) if self.functions.restrict.is_empty() && !name.starts_with('<') => {
                Verdict::HiddenWithCallees
            }
            verdict if verdict.or_else(|| self.modules.keeps(path)) == Some(false) => {
                Verdict::Hidden
            }
            _ => Verdict::Renamed(self.label(name, path, site.line)),
        }
    }

    fn label(&self, name: &str, path: &str, line: Option<u32>) -> String {
        let line = line
            .filter(|_| self.shows_line)
            .map(|line| format!(":{line}"))
            .unwrap_or_default();
        let file = if self.shows_folder {
            path
        } else {
            path.rsplit('/').next().unwrap_or(path)
        };
        if self.shows_file {
            format!("[{name}][{file}{line}]")
        } else {
            format!("{name}{line}")
        }
    }
}
