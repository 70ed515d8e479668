//! A command list, as the agent remembers it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use lanescope_format::record::Command;
use lanescope_level_zero::ze_event_handle_t;
use rustc_hash::FxHashSet;

use super::cell::Cell;
use super::device::Device;
use super::supplies::Supplies;
use crate::sources::level_zero::tools::Counted;

pub const UNKNOWN_LIST: &str =
    "device ops were not timed: their command list was not seen being made";

/// Where a list runs.
#[derive(Clone)]
pub struct Engine {
    pub supplies: Rc<RefCell<Supplies>>,
    pub device: Rc<Device>,
    pub ordinal: u32,
    pub can_compute: bool,
    pub is_in_order: bool,
}

#[derive(Clone)]
pub struct List {
    pub engine: Engine,
    pub is_immediate: bool,
    /// Its commands have ids, which any command of ours would shift.
    pub is_mutable: bool,
    /// Empty for an immediate list.
    pub steps: Vec<Step>,
    /// The program's events whose stamps the steps leave in place.
    pub signalled: FxHashSet<ze_event_handle_t>,
    /// Those that a [`Step::Bypass`] signals.
    pub bypassed: FxHashSet<ze_event_handle_t>,
    pub snapshots: u32,
    /// The kernels that have queries around them.
    pub counted: Vec<Arc<Counted>>,
}

impl List {
    pub fn new(engine: Engine, is_immediate: bool) -> Self {
        let (is_mutable, steps, signalled, bypassed, snapshots, counted) = Default::default();
        Self {
            engine,
            is_immediate,
            is_mutable,
            steps,
            signalled,
            bypassed,
            snapshots,
            counted,
        }
    }
}

#[derive(Clone)]
pub enum Step {
    Op {
        cell: Rc<Cell>,
        command: Command,
        append_ns: i64,
    },
    Untimed(&'static str),
    /// The list copies the event's stamps to the slot.
    Snapshot {
        event: Rc<Cell>,
        slot: Rc<Cell>,
    },
    /// The list resets the event, and cannot copy its stamps first.
    Overwrite(Rc<Cell>),
    /// The list signals the event from something that is not timed by it.
    Bypass(Rc<Cell>),
}
