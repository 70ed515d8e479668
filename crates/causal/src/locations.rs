//! Answers the agents' requests: which line or function in scope each sampled address belongs to.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use lanescope_format::causal::{BLOCK_BYTES, Board, LocationId, MAX_LOCATIONS};
use lanescope_knowledge::ownership::is_library;
use lanescope_symbols::{Binary, Frame, Symbolizer};
use regex_lite::Regex;

use crate::{Granularity, Scope, Settings};

/// A source line or a function that an experiment can speed up.
#[derive(Clone, Debug, Default)]
pub struct Location {
    pub binary: String,
    pub symbol: String,
    pub function: String,
    /// The file of the line, or of the function's definition.
    pub file: Option<String>,
    pub line: Option<u32>,
    pub is_line: bool,
    /// The first address that was seen, before any load bias.
    pub address: u64,
}

impl Location {
    pub fn place(&self) -> Option<String> {
        Some(format!("{}:{}", self.file.as_ref()?, self.line?))
    }

    pub fn name(&self) -> String {
        self.place()
            .filter(|_| self.is_line)
            .unwrap_or_else(|| self.function.clone())
    }
}

struct Patterns {
    only: Vec<Regex>,
    never: Vec<Regex>,
}

impl Patterns {
    fn new(Scope { only, never }: &Scope) -> Result<Self> {
        let compile = |patterns: &[String]| {
            patterns
                .iter()
                .map(|pattern| Regex::new(pattern))
                .collect::<Result<_, _>>()
        };
        Ok(Self {
            only: compile(only)?,
            never: compile(never)?,
        })
    }

    /// Whether code with these names is in scope. `by_default` decides if there is no `only`
    /// pattern.
    fn take(&self, names: &[impl AsRef<str>], by_default: bool) -> bool {
        let matches = |regex: &Regex| names.iter().any(|name| regex.is_match(name.as_ref()));
        (if self.only.is_empty() {
            by_default
        } else {
            self.only.iter().any(matches)
        }) && !self.never.iter().any(matches)
    }
}

struct Module {
    path: String,
    /// This is `None` if the module is out of scope or cannot be read.
    symbolizer: Option<Symbolizer<'static>>,
}

pub struct Locations {
    board: &'static Board,
    granularity: Granularity,
    binaries: Patterns,
    sources: Patterns,
    functions: Patterns,
    modules: Vec<Module>,
    /// How many of the agents' requests have been answered.
    answered: usize,
    ids: HashMap<String, LocationId>,
    /// The locations by id. The first stands for all code that is out of scope.
    pub all: Vec<Location>,
}

impl Locations {
    pub fn new(board: &'static Board, settings: &Settings) -> Result<Self> {
        Ok(Self {
            board,
            granularity: settings.granularity,
            binaries: Patterns::new(&settings.binaries)?,
            sources: Patterns::new(&settings.sources)?,
            functions: Patterns::new(&settings.functions)?,
            modules: Vec::new(),
            answered: 0,
            ids: HashMap::new(),
            all: vec![Location::default()],
        })
    }

    /// Opens the modules that the agents have announced, and resolves each block of addresses that
    /// they have asked for.
    pub fn answer(&mut self) {
        while let Some(path) = self.board.modules.name(self.modules.len()) {
            let module = self.open(OsString::from_vec(path).into());
            self.board
                .modules
                .get(self.modules.len())
                .inspect(|shared| {
                    shared
                        .is_out_of_scope
                        .store(module.symbolizer.is_none(), Relaxed)
                });
            self.modules.push(module);
        }
        while let Some(block) = self
            .board
            .request(self.answered)
            .filter(|block| block.place().0 < self.modules.len())
        {
            let (module, start) = block.place();
            let mut last = (Vec::new(), LocationId(0));
            block.resolve((0..BLOCK_BYTES).map(|offset| {
                let address = u64::from(start) + u64::from(offset);
                let frames = self.modules[module]
                    .symbolizer
                    .as_ref()
                    .map(|symbolizer| symbolizer.frames(address))
                    .unwrap_or_default();
                if frames != last.0 {
                    last = (
                        frames.clone(),
                        self.find(module, address, &frames).unwrap_or_default(),
                    );
                }
                last.1
            }));
            self.answered += 1;
        }
    }

    fn open(&self, path: PathBuf) -> Module {
        let name = path.to_string_lossy().into_owned();
        let is_wanted = self.binaries.take(&[&name], !is_library(&name))
            && !name.contains("liblanescope-agent");
        // The binary is leaked, since its symbolizer borrows it until the command ends.
        let binary = is_wanted
            .then(|| Binary::open(&path).ok())
            .flatten()
            .map(|binary| &*Box::leak(Box::new(binary)));
        Module {
            path: name,
            symbolizer: binary.and_then(|binary| Symbolizer::new(binary).ok()),
        }
    }

    /// Finds the location of the innermost frame that is in scope, and gives it an id if it is new.
    fn find(&mut self, module: usize, address: u64, frames: &[Frame]) -> Option<LocationId> {
        let binary = &self.modules[module].path;
        let is_in_scope = |frame: &&Frame| {
            let file = frame.place.as_ref().map(|place| &place.file);
            self.sources.take(
                file.as_slice(),
                is_library(binary) || !file.is_some_and(|file| is_library(file)),
            ) && frame.function.as_ref().is_some_and(|symbol| {
                self.functions
                    .take(&lanescope_symbols::spellings(symbol), true)
            })
        };
        let frame = frames.iter().find(is_in_scope)?;
        let line = frame
            .place
            .as_ref()
            .filter(|place| self.granularity == Granularity::Line && place.line.is_some());
        let place = line.or(frame.definition.as_ref());
        let symbol = frame.function.clone()?;
        let location = Location {
            binary: binary.clone(),
            function: lanescope_symbols::demangle(&symbol).into(),
            symbol,
            file: place.map(|place| place.file.clone()),
            line: place.and_then(|place| place.line),
            is_line: line.is_some(),
            address,
        };
        let key = if location.is_line {
            location.name()
        } else {
            format!("{} {:?}", location.function, location.file)
        };
        if !self.ids.contains_key(&key) && self.all.len() < MAX_LOCATIONS {
            self.ids
                .insert(key.clone(), LocationId(self.all.len() as u16));
            self.all.push(location);
        }
        self.ids.get(&key).copied()
    }
}
