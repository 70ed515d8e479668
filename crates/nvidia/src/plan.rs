//! Turns the names that a user gave into a configuration of the counters, and their readings into
//! values.
//!
//! A chip can count only so much at once. Metrics that do not fit take further *passes*, each of
//! which runs the kernel again. Sampling cannot run anything again, so it has just one.

use std::ffi::{CString, c_char};

use lanescope_format::record::metrics::Role;
use lanescope_knowledge::spelling::near_matches;

use crate::catalogue::{Catalogue, Chip, Method, split};
use crate::parameters::{AddMetrics, Config, ConfigSize, Evaluate, Passes};
use crate::presets::{PRESETS, Quantity};
use crate::profiler::{Error, Image};
use crate::{Metric, Problem, nvml};

/// The metrics that could be had, and why each other could not.
#[derive(Default)]
pub struct Choice {
    pub metrics: Vec<Metric>,
    pub refusals: Vec<Problem>,
}

/// Chooses the metrics for `names`, which are presets or metrics. Where not all fit one pass of
/// sampling, the earlier names get it.
pub fn choose(chip: &Chip, method: Method, names: &[&str]) -> Result<Choice, Problem> {
    let mut chooser = Chooser {
        chip,
        method,
        catalogue: chip.catalogue(method)?,
        choice: Choice::default(),
        passes: 1,
    };
    let mut extras = Vec::new();
    for name in names {
        if let Some(preset) = PRESETS.iter().find(|preset| preset.name == *name) {
            preset
                .quantities
                .iter()
                .for_each(|quantity| chooser.add_quantity(preset.name, quantity));
            extras.extend(preset.extras);
        } else if let Some(metric) = chooser.catalogue.find(name) {
            chooser.add_or_refuse(&[metric]);
        } else {
            chooser.refuse_unknown(name);
        }
    }
    for quantity in extras {
        chooser.add_for_free(&chooser.forms_of(quantity));
    }
    Ok(chooser.choice)
}

struct Chooser<'a> {
    chip: &'a Chip<'a>,
    method: Method,
    catalogue: Catalogue<'a>,
    choice: Choice,
    /// The number of passes that the metrics so far need.
    passes: usize,
}

impl Chooser<'_> {
    fn forms_of(&self, quantity: &Quantity) -> Vec<Metric> {
        quantity
            .names(self.method)
            .iter()
            .filter_map(|name| self.catalogue.find(name))
            .collect()
    }

    fn add_quantity(&mut self, preset: &str, quantity: &Quantity) {
        match self.forms_of(quantity).as_slice() {
            [] => {
                let cause = format!(
                    "it lacks {}, a part of {preset}",
                    quantity.names(Method::PerKernel)[0]
                );
                let fix = match (self.method, quantity.role) {
                    (Method::Sampled, Role::MemoryBytes) => {
                        "use CUPTI 12.9 or later, or pass --metrics-per-kernel"
                    }
                    _ => "name the other metrics one by one",
                };
                self.choice.refusals.push(Problem::new(cause, fix));
            }
            forms => self.add_or_refuse(forms),
        }
    }

    fn passes_with(&self, metric: &Metric) -> Result<usize, Problem> {
        Plan::new(
            self.chip,
            self.method,
            self.choice.metrics.iter().chain([metric]),
        )?
        .passes()
    }

    /// Takes the first of a quantity's forms that needs no further pass. Returns whether one has
    /// been taken, now or before.
    fn add_for_free(&mut self, forms: &[Metric]) -> bool {
        if self
            .choice
            .metrics
            .iter()
            .any(|taken| forms.iter().any(|form| form.name == taken.name))
        {
            return true;
        }
        let fitting = forms.iter().find(|form| {
            self.passes_with(form)
                .is_ok_and(|passes| passes <= self.passes)
        });
        self.choice.metrics.extend(fitting.cloned());
        fitting.is_some()
    }

    fn add_or_refuse(&mut self, forms: &[Metric]) {
        if self.add_for_free(forms) {
            return;
        }
        let name = &forms[0].name;
        let refusal = match self.passes_with(&forms[0]) {
            Ok(passes) if self.method == Method::PerKernel => {
                self.passes = passes;
                return self.choice.metrics.push(forms[0].clone());
            }
            Ok(passes) => {
                let company = if self.choice.metrics.is_empty() {
                    ""
                } else {
                    " with the metrics before it"
                };
                Problem::new(
                    format!("{name} needs {passes} passes{company}, and sampling has one"),
                    "ask for fewer metrics in each run, or use --metrics-per-kernel, which replays kernels",
                )
            }
            Err(problem) => Problem::new(
                format!("{name} cannot be scheduled: {}", problem.cause),
                "choose another of those that lanescope devices --metrics lists",
            ),
        };
        self.choice.refusals.push(refusal);
    }

    fn refuse_unknown(&mut self, name: &str) {
        let is_known_to = |method| {
            self.chip
                .catalogue(method)
                .is_ok_and(|other| other.find(name).is_some())
        };
        let refusal = match self.method {
            Method::Sampled if is_known_to(Method::PerKernel) => Problem::new(
                format!("{name} cannot be sampled in time"),
                "give it to --metrics-per-kernel",
            ),
            Method::PerKernel if name == nvml::GROUP || is_known_to(Method::Sampled) => {
                Problem::new(
                    format!("{name} cannot be counted for each kernel"),
                    "give it to --metrics",
                )
            }
            _ => {
                let near = self.near_matches(name).join(", ");
                let question = if near.is_empty() {
                    near
                } else {
                    format!("did you mean {near}? ")
                };
                let fix = format!("{question}lanescope devices --metrics lists them all");
                Problem::new(format!("it has no preset or metric named {name}"), fix)
            }
        };
        self.choice.refusals.push(refusal);
    }

    fn near_matches(&self, name: &str) -> Vec<String> {
        let mut known = self.catalogue.siblings(name);
        if known.is_empty() {
            // A long suffix that two names share must not make them look alike.
            let (base, suffix) = split(name);
            known = self.catalogue.names();
            let bases = known.iter().map(|known| split(known).0);
            let groups = PRESETS
                .iter()
                .map(|preset| preset.name)
                .chain([nvml::GROUP]);
            let near = near_matches(base, groups.filter(|_| suffix.is_empty()).chain(bases));
            return near
                .into_iter()
                .map(|base| format!("{base}{suffix}"))
                .collect();
        }
        near_matches(name, known.iter().map(String::as_str))
            .into_iter()
            .map(String::from)
            .collect()
    }
}

/// A set of metrics, with the configuration of the counters that CUPTI made for it.
pub(crate) struct Plan<'a> {
    catalogue: Catalogue<'a>,
    /// The strings that `names` points to.
    _texts: Vec<CString>,
    pub names: Vec<*const c_char>,
    pub config: Image,
}

impl<'a> Plan<'a> {
    pub fn new<'m>(
        chip: &Chip<'a>,
        method: Method,
        metrics: impl IntoIterator<Item = &'m Metric>,
    ) -> Result<Self, Problem> {
        // Metrics cannot be taken out of a host again, so each plan has its own.
        let catalogue = chip.catalogue(method)?;
        let profiler = catalogue.profiler;
        let host = catalogue.host;
        let texts: Vec<_> = metrics
            .into_iter()
            .map(|metric| CString::new(&*metric.name).unwrap_or_default())
            .collect();
        let names: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
        // SAFETY: the host is open, and each pointer has the length that is given with it.
        let config = unsafe {
            profiler.call(AddMetrics {
                host,
                names: names.as_ptr(),
                count: names.len(),
                ..<_>::default()
            })?;
            let mut config = Image::new(
                profiler
                    .call(ConfigSize {
                        host,
                        ..<_>::default()
                    })?
                    .bytes,
            );
            profiler.call(Config {
                host,
                bytes: config.bytes,
                config: config.start_mut(),
                ..<_>::default()
            })?;
            config
        };
        Ok(Self {
            catalogue,
            _texts: texts,
            names,
            config,
        })
    }

    fn passes(&self) -> Result<usize, Problem> {
        let query = Passes {
            bytes: self.config.bytes,
            config: self.config.start(),
            ..<_>::default()
        };
        // SAFETY: CUPTI made the configuration.
        Ok(unsafe { self.catalogue.profiler.call(query) }?.passes)
    }

    /// Returns a value for each metric, from the sample or range with this index.
    ///
    /// # Safety
    /// CUPTI must have decoded this plan's counters into `image`.
    pub unsafe fn evaluate(&self, image: &Image, index: usize) -> Result<Vec<f64>, Error> {
        let mut values = vec![f64::NAN; self.names.len()];
        // SAFETY: `image` holds this plan's counters, and there is room for a value for each name.
        unsafe {
            self.catalogue.profiler.call(Evaluate {
                host: self.catalogue.host,
                image: image.start(),
                bytes: image.bytes,
                index,
                names: self.names.as_ptr(),
                count: self.names.len(),
                values: values.as_mut_ptr(),
                ..<_>::default()
            })?;
        }
        Ok(values)
    }
}
