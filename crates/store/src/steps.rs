//! Keeps a trace's steps, which no source records. Finding them takes an analysis of the whole trace,
//! so that is done only when they are first asked for, and the result is cached with the tables.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};

use lanescope_model::Step;

use crate::{Error, Result, Trace};

/// Analyses a whole trace, and returns its steps.
pub type FindSteps =
    fn(&Trace) -> std::result::Result<Vec<Step>, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) struct Steps {
    find: FindSteps,
    /// It stays locked while the steps are sought, so that other threads wait for that one.
    found: Mutex<Option<Arc<[Step]>>>,
}

impl Steps {
    pub fn new(find: FindSteps) -> Self {
        Self {
            find,
            found: Mutex::default(),
        }
    }

    pub fn of(&self, whole: &Trace) -> Result<Arc<[Step]>> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        match &*found {
            Some(steps) => Ok(steps.clone()),
            None => Ok(found.insert(self.load(whole)?.into()).clone()),
        }
    }

    fn load(&self, whole: &Trace) -> Result<Vec<Step>> {
        let mut failure = None;
        let file = whole.cached_file("steps", |mut file| {
            let mut steps = (self.find)(whole).map_err(|cause| {
                failure = Some(Error::Steps(cause));
                io::ErrorKind::Other
            })?;
            steps.sort_by_key(|step| (step.process, step.step));
            file.write_all(&postcard::to_stdvec(&steps).map_err(io::Error::other)?)
        });
        let steps = file.and_then(|mut file| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            postcard::from_bytes(&bytes).map_err(io::Error::other)
        });
        steps.map_err(|cause| failure.unwrap_or(Error::Cache(cause)))
    }
}
