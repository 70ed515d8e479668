//! The command line of `python -m scorep`, whose words are not those that clap expects.

use std::ffi::OsString;

use anyhow::{Result, bail};

pub const USAGE: &str = "\
Usage: python -m scorep [options] [--] script [arguments]
       python -m scorep [options] -m module | -c command [arguments]

Records a Python program with lanescope, and writes Score-P's profile and trace.

  --help                        Show this text
  --noinstrumenter, --nopython  Start with the tracing of functions off; the program may turn it on
  --instrumenter-type=TYPE      cProfile, profile, cTrace and trace are the same here; dummy records no Python
  --instrumenter-file=FILE      Run this Python file before the script
  --mpp=mpi                     Record MPI calls and messages
  --io=posix                    Record POSIX I/O
  --nocuda, --nohip, --noopencl Leave the GPU alone
  --keep-files                  Keep lanescope's own run, and say where it is
  -v, --verbose                 Print the configuration

SCOREP_ENABLE_TRACING=true adds an OTF2 trace, SCOREP_EXPERIMENT_DIRECTORY names the folder, and
SCOREP_FILTERING_FILE names a filter.
";

const GPUS: [&str; 3] = ["cuda", "hip", "opencl"];
/// These options change how Score-P builds its library, and here there is nothing to build.
const WITHOUT_EFFECT: [&str; 3] = ["compiler", "user", "preprocess"];
const NOT_RECORDED: [&str; 4] = ["openacc", "kokkos", "memory", "pomp"];

#[derive(Default)]
pub struct Arguments {
    pub help: bool,
    pub starts_off: bool,
    pub is_dummy: bool,
    pub instrumenter_file: OsString,
    pub keeps_files: bool,
    pub verbose: bool,
    pub mpi: bool,
    pub io: bool,
    /// Whether to trace the GPU, or `None` if no option says.
    pub gpu: Option<bool>,
    pub warnings: Vec<String>,
    /// `-m` or `-c`, or else empty for a file.
    pub form: OsString,
    /// The script, module or command, and its arguments.
    pub program: Vec<OsString>,
}

impl Arguments {
    pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut this = Self::default();
        while let Some(word) = words.next() {
            match word.as_encoded_bytes() {
                b"--" => {}
                b"-m" | b"-c" => this.form = word,
                [b'-', ..] => {
                    this.take_option(&word)?;
                    continue;
                }
                _ => this.program.push(word),
            }
            this.program.extend(&mut words);
        }
        Ok(this)
    }

    fn take_option(&mut self, word: &OsString) -> Result<()> {
        use std::os::unix::ffi::OsStrExt;
        if let Some(file) = word.as_bytes().strip_prefix(b"--instrumenter-file=") {
            self.instrumenter_file = std::ffi::OsStr::from_bytes(file).into();
            return Ok(());
        }
        let word = word.to_string_lossy();
        let (name, value) = word
            .split_once('=')
            .map_or((&*word, None), |(name, value)| (name, Some(value)));
        let adapter = name.strip_prefix("--").unwrap_or_default();
        let (adapter, is_wanted) = adapter
            .strip_prefix("no")
            .map_or((adapter, true), |adapter| (adapter, false));
        let mut not_recorded = || {
            self.warnings.push(format!(
                "{word} has no effect: those events are not recorded"
            ))
        };
        match (name, value) {
            ("--help", None) => self.help = true,
            ("--noinstrumenter" | "--nopython", None) => self.starts_off = true,
            ("--keep-files", None) => self.keeps_files = true,
            ("--verbose" | "-v", None) => self.verbose = true,
            (
                "--instrumenter-type",
                Some(kind @ ("cProfile" | "profile" | "cTrace" | "trace" | "dummy")),
            ) => self.is_dummy = kind == "dummy",
            ("--instrumenter-type", Some(kind)) => bail!(
                "RuntimeError: {kind:?} is no instrumenter type\n  fix: use cProfile, profile, cTrace, trace or dummy"
            ),
            ("--mpi", None) => {
                self.mpi = true;
                self.warnings
                    .push("--mpi is deprecated; use --mpp=mpi".into());
            }
            ("--mpp", Some(kind @ ("none" | "mpi"))) => self.mpi = kind == "mpi",
            ("--io", Some(kind @ ("none" | "posix" | "runtime:posix" | "linktime:posix"))) => {
                self.io = kind != "none"
            }
            ("--thread", Some("none" | "pthread")) | ("--mutex", Some(_)) => {}
            ("--mpp", Some("shmem")) | ("--thread", Some("omp" | "omp:ompt" | "omp:opari2")) => {
                not_recorded()
            }
            (_, None) if GPUS.contains(&adapter) => self.gpu = self.gpu.max(Some(is_wanted)),
            (_, None) if NOT_RECORDED.contains(&adapter) && is_wanted => not_recorded(),
            (_, None) if NOT_RECORDED.contains(&adapter) || WITHOUT_EFFECT.contains(&adapter) => {}
            _ => bail!(
                "unknown option {word}\n  fix: see python -m scorep --help; a value follows = with no space"
            ),
        }
        Ok(())
    }
}
