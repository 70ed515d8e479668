//! Collects the exceptions that ended processes, for the reports that say how a program failed.

use std::collections::BTreeMap;

use lanescope_model::{Batch, ProcessId, SiteRef};
use serde::{Deserialize, Serialize};

use crate::trust::Failure;
use crate::why::Place;

/// The Python exception that ended a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exception {
    /// The name of its class.
    pub name: String,
    /// It is empty unless a device ran out of memory.
    pub message: String,
    /// The traceback's innermost function of the user's, or else its innermost of all.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Exception {
    pub fn place(&self) -> Option<Place> {
        Some(Place {
            name: self.function.clone()?,
            file: self.file.clone(),
            line: self.line,
        })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Exceptions(BTreeMap<ProcessId, Exception>);

impl Exceptions {
    pub fn add(&mut self, batch: &Batch) {
        for row in &batch.exceptions {
            let site = &batch.sites[row.location];
            let exception = Exception {
                name: row.name.clone(),
                message: row.message.clone(),
                function: (row.location != SiteRef::UNKNOWN).then(|| site.name.to_string()),
                file: site.file.as_deref().map(Into::into),
                line: site.line,
            };
            self.0.insert(batch.process, exception);
        }
    }

    pub fn merge(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub fn of(&self, process: ProcessId) -> Option<Exception> {
        self.0.get(&process).cloned()
    }

    /// Gives each failure the exception that ended its process, if one did.
    pub fn explain(&self, mut failures: Vec<Failure>) -> Vec<Failure> {
        for failure in &mut failures {
            failure.exception = self.of(failure.process);
        }
        failures
    }
}
