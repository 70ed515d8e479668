//! A command list, as the agent remembers it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use lanescope_format::record::Command;
use lanescope_level_zero::ze_event_handle_t;
use rustc_hash::FxHashSet;

use super::cell::StampCell;
use super::device::Device;
use super::edges::ListEvents;
use super::resources::ContextResources;
use crate::sources::level_zero::tools::Counted;

pub const UNKNOWN_LIST: &str =
    "device ops were not timed: their command list was not seen being made";

/// The context, device and group of queues on which a list runs.
#[derive(Clone)]
pub struct Engine {
    pub resources: Rc<RefCell<ContextResources>>,
    pub device: Rc<Device>,
    pub ordinal: u32,
    pub can_compute: bool,
    pub is_in_order: bool,
}

#[derive(Clone)]
pub struct List {
    pub engine: Engine,
    pub is_immediate: bool,
    /// Whether the list's commands have ids, which any command of the agent's would shift.
    pub is_mutable: bool,
    /// What each run of a regular list does to cells, in order. It is empty for an immediate list.
    pub steps: Vec<Step>,
    /// The program's events whose stamps the steps leave in place.
    pub signalled: FxHashSet<ze_event_handle_t>,
    /// The program's events that a [`Step::Bypass`] signals.
    pub bypassed: FxHashSet<ze_event_handle_t>,
    pub events: ListEvents,
    pub snapshots: u32,
    /// The kernels that have queries around them.
    pub counted: Vec<Arc<Counted>>,
}

impl List {
    pub fn new(engine: Engine, is_immediate: bool) -> Self {
        Self {
            engine,
            is_immediate,
            is_mutable: false,
            steps: Vec::new(),
            signalled: FxHashSet::default(),
            bypassed: FxHashSet::default(),
            events: ListEvents::default(),
            snapshots: 0,
            counted: Vec::new(),
        }
    }
}

/// One command of a regular list, as it bears on timing.
#[derive(Clone)]
pub enum Step {
    /// The list runs an op, whose stamps go to `cell`.
    Op {
        cell: Rc<StampCell>,
        command: Command,
        append_ns: i64,
    },
    /// The list runs an op that cannot be timed, for this reason.
    Untimed(&'static str),
    /// The list copies the event's stamps to the slot.
    Snapshot {
        event: Rc<StampCell>,
        slot: Rc<StampCell>,
    },
    /// The list resets the event, and cannot copy its stamps first.
    Overwrite(Rc<StampCell>),
    /// The list signals the event from something that is not timed by it.
    Bypass(Rc<StampCell>),
}
