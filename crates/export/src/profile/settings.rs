//! The distinct values of parameters. Each value that is set is a node of the tree.

use anyhow::Result;
use lanescope_model::Parameter;
use lanescope_spill::Interner;
use serde::{Deserialize, Serialize};

/// A parameter with one of its values.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Setting {
    pub number: u32,
    /// The parameter's own number, which all its values share.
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

    /// Returns a setting's text, as in `size=8`.
    pub fn label(&self, number: u32) -> String {
        self.labels.get(number).into_owned()
    }

    pub fn check(&self) -> Result<()> {
        Ok(self.labels.check().and(self.parameters.check())?)
    }
}
