//! Draws the pieces of idle time that `why` blames, as it finds them.

use std::collections::hash_map;
use std::io;

use lanescope_analysis::fold::Fold;
use lanescope_analysis::why::{BlameId, Observer, Piece};
use lanescope_analysis::{Error, Result};
use lanescope_model::{Batch, Process};
use rustc_hash::FxHashMap;

use super::build::Shared;
use super::layout::{Drawn, Entry, Layout, Nesting};
use super::{Item, Label, LabelId, LabelIds, LaneKey};

/// Past this, the labels of causes are forgotten, and worked out again when they recur.
const MAX_REMEMBERED: usize = 1 << 18;

pub struct CauseLanes<'a> {
    shared: &'a Shared,
    pub drawn: Drawn,
}

impl<'a> CauseLanes<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            drawn: Drawn::default(),
        }
    }
}

#[derive(Default)]
pub struct InProcess {
    layout: Layout,
    labels: FxHashMap<BlameId, LabelId>,
    latest: Vec<LatestPiece>,
}

/// A device's latest piece. It is kept back, since the next may lengthen it.
struct LatestPiece {
    /// This is `None` in a process that has no device.
    device: Option<Box<str>>,
    item: Item,
}

impl LatestPiece {
    fn draw(&self, layout: &mut Layout, shared: &Shared) {
        let key = self
            .device
            .clone()
            .map_or(LaneKey::Causes, |device| LaneKey::Device {
                device,
                stream: None,
            });
        let lane = layout.lane(key);
        if !layout.nest(
            lane,
            Nesting::of_call(0),
            &Entry::derived(self.item),
            &shared.file,
        ) {
            layout.undrawn += 1;
        }
    }
}

impl Fold for CauseLanes<'_> {
    type InProcess = InProcess;

    fn add(&mut self, _: &mut InProcess, _: &mut Batch) -> Result<()> {
        self.shared.file.check().map_err(Error::Output)
    }

    fn end_process(&mut self, mut state: InProcess, process: &Process) -> Result<()> {
        for latest in &state.latest {
            latest.draw(&mut state.layout, self.shared);
        }
        self.drawn.merge(
            state
                .layout
                .finish(process.id, &self.shared.file)
                .map_err(Error::Spill)?,
        );
        Ok(())
    }

    fn merge(&mut self, other: Self) {
        self.drawn.merge(other.drawn);
    }
}

impl Observer for CauseLanes<'_> {
    fn blame(&mut self, state: &mut InProcess, piece: Piece) -> io::Result<()> {
        if piece.start_ns >= piece.end_ns {
            return Ok(());
        }
        if state.labels.len() > MAX_REMEMBERED {
            state.labels.clear();
        }
        let label = match state.labels.entry(piece.id) {
            hash_map::Entry::Occupied(known) => *known.get(),
            hash_map::Entry::Vacant(new) => *new.insert(self.shared.labels.id(label_of(&piece)?)),
        };
        let item = self
            .shared
            .derived_item(piece.start_ns, piece.end_ns, label);
        match state
            .latest
            .iter_mut()
            .find(|latest| latest.device.as_deref() == piece.device)
        {
            Some(latest) if latest.item.label == label && latest.item.end_ns == item.start_ns => {
                latest.item.end_ns = item.end_ns
            }
            Some(latest) => {
                latest.draw(&mut state.layout, self.shared);
                latest.item = item;
            }
            None => state.latest.push(LatestPiece {
                device: piece.device.map(Into::into),
                item,
            }),
        }
        Ok(())
    }
}

fn label_of(piece: &Piece) -> io::Result<Label> {
    let place = piece.place()?;
    Ok(Label {
        file: place.file.map(Into::into),
        line: place.line,
        library: piece.is_in_library(),
        cause: Some(piece.cause().name().into()),
        ..Label::new("cause", &place.name)
    })
}
