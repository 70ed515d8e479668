//! The distinct values of parameters. Each value that is set is a node of the tree.

use std::borrow::Cow;

use anyhow::Result;
use lanescope_trace::Parameter;
use serde::{Deserialize, Serialize};

use crate::interner::Interner;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Setting {
    pub number: u32,
    /// The same for all values of a parameter.
    pub parameter: u32,
}

#[derive(Default)]
pub struct Settings {
    labels: Interner<String, String>,
    parameters: Interner<String, ()>,
}

impl Settings {
    pub fn of(&mut self, Parameter { name, value, .. }: &Parameter) -> Setting {
        let label = format!("{name}={value}");
        let label_bytes = 2 * label.len();
        Setting {
            number: self.labels.number(label, label_bytes, String::clone),
            parameter: self.parameters.number(name.clone(), name.len(), |_| ()),
        }
    }

    /// As in `size=8`.
    pub fn label(&self, number: u32) -> Cow<'_, String> {
        self.labels.get(number)
    }

    pub fn check(&self) -> Result<()> {
        self.labels.check().and(self.parameters.check())
    }
}
