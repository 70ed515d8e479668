//! One process's calls, markers and samples under their labels, played back as call stacks.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use lanescope_analysis::nesting::{Item, Kind, Listener, Playback, Player};
use lanescope_export::Pass;
use lanescope_knowledge::api::Api;
use lanescope_model::table::{Arguments, span_arguments};
use lanescope_model::{
    Batch, OpKind, Pauses, Process, Sample, Site, SiteCache, Sites, Span, SpanKind, TableSet,
};
use lanescope_spill::Interner;
use lanescope_store::Trace;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Choice, Verdict, category};

/// Stands for the category of a call that hides its callees.
const HIDING: &str = "";

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Lane {
    Thread(u32),
    /// Each frame of a sample is a call that lasts as long as the sample stands for.
    /// Only a profile has those of a waiting thread apart.
    Samples {
        tid: u32,
        is_waiting: bool,
    },
    Stream {
        device: Arc<str>,
        stream: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub correlation: Option<u64>,
    /// The call's arguments, as JSON.
    arguments: Option<String>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Label {
    text: Arc<str>,
    /// A position in [`category::ALL`]. It is `None` for [`HIDING`].
    category: Option<usize>,
}

/// Numbers the pairs of a label and a category.
#[derive(Default)]
pub struct Labels(Interner<Label, Label>);

impl Labels {
    pub fn number(&mut self, label: &str, category: &str) -> u32 {
        let category = category::ALL.iter().position(|known| *known == category);
        self.0.number(
            Label {
                text: label.into(),
                category,
            },
            label.len(),
            Label::clone,
        )
    }

    pub fn label(&self, number: u32) -> Arc<str> {
        self.0.get(number).text.clone()
    }

    pub fn category(&self, number: u32) -> &'static str {
        self.0
            .get(number)
            .category
            .map_or(HIDING, |position| category::ALL[position])
    }

    /// Lists the text of each label once, even if it occurs in several categories.
    pub fn all(&self) -> impl Iterator<Item = Arc<str>> {
        let is_first_of_its_text = |label: &Label| {
            let mut earlier = (0..label.category.unwrap_or(0)).map(|category| Label {
                category: Some(category),
                ..label.clone()
            });
            !earlier.any(|namesake| self.0.find(&namesake).is_some())
        };
        let labels = self
            .0
            .iter()
            .filter(move |label| !label.text.is_empty() && is_first_of_its_text(label));
        labels.map(|label| label.text.clone())
    }

    /// Fails if a label could not be kept. Call it after the last use.
    pub fn check(&self) -> Result<()> {
        Ok(self.0.check()?)
    }
}

/// An enter or a leave. `is_first` is false for the further pieces of a marker.
pub struct Edge<'a> {
    pub is_enter: bool,
    pub time_ns: i64,
    pub row: &'a Item<Facts>,
    pub is_first: bool,
}

impl Edge<'_> {
    pub fn correlation(&self) -> Option<u64> {
        self.row.note.as_ref()?.correlation
    }

    pub fn arguments(&self) -> Option<Arguments> {
        serde_json::from_str(self.row.note.as_ref()?.arguments.as_ref()?).ok()
    }
}

impl Lane {
    /// Gives the lane whose thread number this one shares: for samples, their thread's.
    pub fn owner(&self) -> Self {
        if let Self::Samples { tid, .. } = self {
            Self::Thread(*tid)
        } else {
            self.clone()
        }
    }
}

struct Gathering<'a> {
    process: &'a Process,
    choice: &'a Choice,
    labels: &'a mut Labels,
    is_for_profile: bool,
    playback: Playback<Lane, Facts>,
    of_spans: SiteCache<(SpanKind, Option<u32>)>,
    of_ops: SiteCache<u32>,
    of_frames: SiteCache<u32>,
    /// Where each thread's latest sample ended.
    sampled_until_ns: FxHashMap<u32, i64>,
}

pub struct Gathered {
    pub playback: Playback<Lane, Facts>,
    /// The pauses, which include the time that `--keep` or `--max-size` dropped.
    pub pauses: Pauses,
}

/// Reads a process's calls and samples into a playback whose first lane is the main thread's. For a
/// profile, each stream gets a lane too.
pub fn gather(
    trace: &Trace,
    process: &Process,
    choice: &Choice,
    labels: &mut Labels,
    is_for_profile: bool,
) -> Result<Gathered> {
    let mut gathering = Gathering {
        process,
        choice,
        labels,
        is_for_profile,
        playback: Playback::default(),
        of_spans: SiteCache::default(),
        of_ops: SiteCache::default(),
        of_frames: SiteCache::default(),
        sampled_until_ns: FxHashMap::default(),
    };
    gathering.playback.add_owner(&Lane::Thread(process.pid));
    let mut pauses = Vec::new();
    Pass::over_process(trace, process.id, &choice.selection.window)
        .needing(TableSet::of(&["spans", "device_ops", "samples", "pauses"]))
        .with_dropped_time_as_pause()
        .each_batch(|batch| {
            pauses.extend_from_slice(&batch.pauses);
            batch
                .spans
                .iter()
                .try_for_each(|span| gathering.add_span(span, batch))?;
            if choice.has(category::SAMPLING) {
                batch
                    .samples
                    .iter()
                    .try_for_each(|sample| gathering.add_sample(sample, &batch.sites))?;
            }
            Ok(if is_for_profile {
                gathering.add_ops(batch)
            } else {
                Ok(())
            }?)
        })?;
    if choice.has_root && choice.has(category::HOST) {
        gathering.add_root()?;
    }
    Ok(Gathered {
        playback: gathering.playback,
        pauses: Pauses::new(pauses),
    })
}

/// The domain that `c/user.c` and the Python package give the regions of the user API.
const USER_DOMAIN: &str = "rocprofsys";

fn category_of(kind: SpanKind, site: &Site) -> &'static str {
    match kind {
        SpanKind::Python => category::PYTHON,
        SpanKind::Native | SpanKind::Operator => category::HOST,
        SpanKind::Marker if site.domain.as_deref() == Some(USER_DOMAIN) => category::USER,
        SpanKind::Marker => category::MARKER,
        SpanKind::Api if Api::of(&site.name) == Some(Api::Mpi) => category::MPI,
        SpanKind::Api => category::API,
    }
}

impl Gathering<'_> {
    fn collects_at(&self, time_ns: i64) -> bool {
        self.choice
            .selection
            .collects_at((time_ns - self.process.start_ns).max(0))
    }

    fn label_of(&mut self, span: &Span, batch: &Batch) -> Option<u32> {
        let mut find = |site: &Site| {
            let category =
                Some(category_of(span.kind, site)).filter(|category| self.choice.has(category))?;
            match (self.choice.judge)(span.kind, site) {
                Verdict::Kept => Some(self.labels.number(&site.name, category)),
                Verdict::Renamed(label) => Some(self.labels.number(&label, category)),
                Verdict::Hidden => None,
                Verdict::HiddenWithCallees => Some(self.labels.number("", HIDING)),
            }
        };
        match self
            .of_spans
            .get(&batch.sites, span.site, |site| (span.kind, find(site)))
        {
            (kind, label) if kind == span.kind => label,
            _ => find(&batch.sites[span.site]),
        }
    }

    fn arguments_of(&self, span: &Span, batch: &Batch) -> Option<String> {
        let mut arguments = span_arguments(batch, span);
        if self.choice.places_python && span.kind == SpanKind::Python {
            let Site { file, line, .. } = &batch.sites[span.site];
            let place = [
                ("file".into(), file.as_deref().into()),
                ("line".into(), (*line).into()),
            ];
            arguments.get_or_insert_default().extend(place);
        }
        serde_json::to_string(&arguments?).ok()
    }

    fn add_span(&mut self, span: &Span, batch: &Batch) -> io::Result<()> {
        let Some(label) = self
            .label_of(span, batch)
            .filter(|_| self.collects_at(span.start_ns))
        else {
            return Ok(());
        };
        let mut row = Item::of_span(span, label);
        let arguments = self
            .choice
            .annotates
            .then(|| self.arguments_of(span, batch))
            .flatten();
        if arguments.is_some() || span.correlation().is_some() {
            row.note = Some(Box::new(Facts {
                correlation: span.correlation(),
                arguments,
            }));
        }
        self.playback.push(&Lane::Thread(span.tid), row)
    }

    fn add_sample(&mut self, sample: &Sample, sites: &Sites) -> io::Result<()> {
        // A sample that comes a little early must not lie inside the one before it.
        let until_ns = self.sampled_until_ns.entry(sample.tid).or_insert(i64::MIN);
        let start_ns = (sample.time_ns - sample.weight_ns).max(*until_ns);
        *until_ns = start_ns.saturating_add(sample.weight_ns);
        for (depth, function) in (0..=u16::MAX).zip(&*sample.functions) {
            let label = self.of_frames.get(sites, *function, |site| {
                self.labels.number(&site.name, category::SAMPLING)
            });
            let mut row = Item::span(Kind::Call, label, start_ns, *until_ns);
            row.depth = depth;
            self.playback.push(
                &Lane::Samples {
                    tid: sample.tid,
                    is_waiting: !sample.on_cpu && self.is_for_profile,
                },
                row,
            )?;
        }
        Ok(())
    }

    fn add_ops(&mut self, batch: &Batch) -> io::Result<()> {
        for op in &batch.device_ops {
            let category = if op.kind == OpKind::Kernel {
                category::KERNEL
            } else {
                category::COPY
            };
            if self.choice.has(category)
                && self.collects_at(op.launch.map_or(op.start_ns, |launch| launch.time_ns))
            {
                let label = self.of_ops.get(&batch.sites, op.site, |site| {
                    self.labels.number(&site.name, category)
                });
                let lane = Lane::Stream {
                    device: op.device.clone(),
                    stream: op.stream,
                };
                self.playback
                    .push(&lane, Item::span(Kind::Op, label, op.start_ns, op.end_ns))?;
            }
        }
        Ok(())
    }

    fn add_root(&mut self) -> io::Result<()> {
        let Process {
            pid,
            start_ns,
            end_ns,
            ..
        } = self.process;
        let [first_ns, last_ns] = self.playback.times_ns().unwrap_or([*start_ns, *end_ns]);
        let label = self
            .labels
            .number(&self.process.program_name(), category::HOST);
        // The root ends a nanosecond later, so that it encloses even what ends with the process.
        let root = Item::span(
            Kind::Call,
            label,
            first_ns.min(*start_ns),
            (last_ns + 1).max(*end_ns),
        );
        self.playback.push(&Lane::Thread(*pid), root)
    }
}

/// Plays one track, without the calls that a verdict hides.
pub fn play(
    player: Player<Lane, Facts>,
    labels: &Labels,
    hear: impl FnMut(Edge) -> Result<()>,
) -> io::Result<()> {
    player.play(&mut Hiding {
        labels,
        hear,
        hiding: 0,
    })
}

struct Hiding<'a, F> {
    labels: &'a Labels,
    hear: F,
    /// How many open calls hide their callees.
    hiding: usize,
}

impl<F: FnMut(Edge) -> Result<()>> Hiding<'_, F> {
    #[inline]
    fn pass_on(&mut self, edge: Edge) -> io::Result<()> {
        lanescope_export::check_cancelled()?;
        match self.labels.category(edge.row.label) {
            HIDING if edge.is_enter => self.hiding += 1,
            HIDING => self.hiding = self.hiding.saturating_sub(1),
            category::PYTHON if self.hiding > 0 => {}
            _ => (self.hear)(edge).map_err(io::Error::other)?,
        }
        Ok(())
    }
}

impl<F: FnMut(Edge) -> Result<()>> Listener<Facts> for Hiding<'_, F> {
    fn enter(&mut self, time_ns: i64, row: &Item<Facts>, is_first: bool) -> io::Result<()> {
        self.pass_on(Edge {
            is_enter: true,
            time_ns,
            row,
            is_first,
        })
    }

    fn leave(&mut self, time_ns: i64, row: &Item<Facts>, is_first: bool) -> io::Result<()> {
        self.pass_on(Edge {
            is_enter: false,
            time_ns,
            row,
            is_first,
        })
    }

    fn point(&mut self, _: i64, _: Facts) -> io::Result<()> {
        Ok(())
    }
}
