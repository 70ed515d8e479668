//! What a walk tells to those who ride along.

use super::{Stretch, ThreadId, Walk};
use crate::why::process::gather::Dependency;
use crate::why::process::timeline::Launched;
use crate::why::process::tree::NodeId;
use crate::why::program::Phase;
use crate::why::ranks::Attendance;
use lanescope_model::ProcessId;

/// Hears of a walk. Before each call, it has heard of all the time of the thread in question.
pub trait Listener {
    fn spend(&mut self, walk: &Walk, stretch: &Stretch);
    /// A thread is about to move to `node`.
    fn shift(&mut self, _walk: &Walk, _thread: ThreadId, _node: NodeId) {}
    /// The program is about to enter another phase.
    fn change_phase(&mut self, _walk: &Walk, _phase: Phase) {}
    fn launch(
        &mut self,
        _walk: &Walk,
        _process: ProcessId,
        _thread: Option<ThreadId>,
        _op: &Launched,
    ) {
    }
    fn depend(&mut self, _walk: &Walk, _process: ProcessId, _dependency: &Dependency) {}
    /// `thread` is the one that runs the steps of the process.
    fn attend(&mut self, _walk: &Walk, _thread: ThreadId, _attendance: &Attendance) {}
}

/// Lets two listeners share a walk.
impl<A: Listener, B: Listener> Listener for (A, B) {
    fn spend(&mut self, walk: &Walk, stretch: &Stretch) {
        self.0.spend(walk, stretch);
        self.1.spend(walk, stretch);
    }

    fn shift(&mut self, walk: &Walk, thread: ThreadId, node: NodeId) {
        self.0.shift(walk, thread, node);
        self.1.shift(walk, thread, node);
    }

    fn change_phase(&mut self, walk: &Walk, phase: Phase) {
        self.0.change_phase(walk, phase);
        self.1.change_phase(walk, phase);
    }

    fn launch(&mut self, walk: &Walk, process: ProcessId, thread: Option<ThreadId>, op: &Launched) {
        self.0.launch(walk, process, thread, op);
        self.1.launch(walk, process, thread, op);
    }

    fn depend(&mut self, walk: &Walk, process: ProcessId, dependency: &Dependency) {
        self.0.depend(walk, process, dependency);
        self.1.depend(walk, process, dependency);
    }

    fn attend(&mut self, walk: &Walk, thread: ThreadId, attendance: &Attendance) {
        self.0.attend(walk, thread, attendance);
        self.1.attend(walk, thread, attendance);
    }
}
