//! Turns the program's markers and parameters into rows.
//!
//! A marker is open on its thread's stack, where it nests with others, or else it is held by
//! [`Markers`](crate::run::markers::Markers) until its end comes on any thread.

use lanescope_format::record::{Marker, MarkerId, ParameterTask, Scope, Text, Value};
use lanescope_model::{
    Batch, LossCode, Parameter, ParameterValue, SiteRef, Sites, Span, SpanKind, text,
};

use super::State;
use crate::run::annotations;
use crate::run::calls::{Open, ThreadState};
use crate::run::markers::MAX_OPEN;

impl State {
    /// Begins a pushed range, which the agent writes as a call of a site.
    pub(super) fn begin_range(&mut self, site: SiteRef, time_ns: i64) {
        let now_ns = self.thread.advance_to(time_ns);
        if self.thread.markers.len() < MAX_OPEN {
            self.thread
                .markers
                .begin_range(Open::new(SpanKind::Marker, site, now_ns).within(&self.thread.turns));
        } else {
            self.count_loss(
                LossCode::MarkersMissing,
                "ranges were skipped, because too many were open at once",
                1,
                "pop each range",
            );
        }
    }

    pub(super) fn end_range(&mut self, site: SiteRef, time_ns: i64, batch: &mut Batch) {
        let now_ns = self.thread.advance_to(time_ns);
        batch
            .spans
            .extend(self.thread.end_range(site, now_ns, &self.definitions));
    }

    /// Begins a region. One that another thread ends cannot nest on this one, so it is detached.
    pub(super) fn begin_marker(
        &mut self,
        serial: u32,
        scope: Scope,
        marker: &Marker,
        batch: &mut Batch,
    ) {
        let id = MarkerId {
            stream: self.stream,
            serial,
        };
        let open = self
            .markers
            .open(marker, self.thread.now_ns, &mut batch.sites)
            .within(&self.thread.turns);
        let known_end = self
            .definitions
            .end_on_another_thread(id)
            .or_else(|| self.markers.take_early_end(id));
        let is_detached =
            scope == Scope::Process || known_end.is_some() || self.definitions.is_handed_over(id);
        if !is_detached && self.thread.markers.len() < MAX_OPEN {
            let tasks = match scope {
                Scope::Task(tasks) => Some(tasks),
                Scope::Thread | Scope::Process => None,
            };
            return self.thread.markers.begin(id, open, tasks);
        }
        let end_ns = known_end.unwrap_or(self.process.end_ns);
        let span = Span {
            detached: true,
            ..open.close(self.thread.tid, end_ns, 0, &self.definitions).0
        };
        if known_end.is_some() {
            batch.spans.push(span);
        } else {
            self.hold_marker(id, span, batch);
        }
        self.count_loss(
            LossCode::SpansInexact,
            "markers read as detached, because too many were open on their thread",
            (!is_detached).into(),
            "end each region that begins",
        );
    }

    /// Keeps a region that is on no thread's stack until its end comes.
    pub(super) fn hold_marker(&mut self, id: MarkerId, span: Span, batch: &mut Batch) {
        if let Some(span) = self.markers.hold(id, span) {
            batch.spans.push(span);
            self.count_loss(
                LossCode::SpansInexact,
                "markers read as unfinished, because too many were open at once",
                1,
                "end each range that begins",
            );
        }
    }

    pub(super) fn end_marker(&mut self, id: MarkerId, batch: &mut Batch) {
        let now_ns = self.thread.now_ns;
        let owner = if id.stream == self.stream {
            Some(&mut self.thread)
        } else {
            self.parked.get_mut(&id.stream)
        };
        let on_thread = owner.and_then(|thread| thread.end_marker(id, now_ns, &self.definitions));
        batch
            .spans
            .extend(on_thread.or_else(|| self.markers.end(id, now_ns, &self.definitions)));
    }

    pub(super) fn add_mark(&mut self, marker: &Marker, batch: &mut Batch) {
        let ThreadState { tid, now_ns, .. } = self.thread;
        let mark = self
            .markers
            .open(marker, now_ns, &mut batch.sites)
            .within(&self.thread.turns);
        batch.spans.push(
            mark.close(tid, now_ns, self.thread.depth(), &self.definitions)
                .0,
        );
    }

    /// Adds a row to `parameters`, and an argument to the span that the parameter lies in.
    pub(super) fn add_parameter(
        &mut self,
        name: Text,
        value: Value,
        task: Option<ParameterTask>,
        batch: &mut Batch,
    ) {
        let ThreadState { tid, now_ns, .. } = self.thread;
        if let Some(task) = task {
            self.thread.markers.set_running(task.tasks, now_ns);
        }
        if self.definitions.rewinds.cover(tid, now_ns, now_ns) {
            return;
        }
        let is_resumable = task.is_some_and(|task| task.is_resumable);
        if let Some(start_ns) = self.thread.parameter_holder_ns(is_resumable) {
            self.late_arguments
                .set((tid, start_ns), name.0, annotations::item_of(value));
        }
        let value = match value {
            Value::Number(number) => ParameterValue::Number(number),
            Value::Text(text) => ParameterValue::Text(text::from_bytes(text.0)),
        };
        batch.parameters.push(Parameter {
            tid,
            time_ns: now_ns,
            name: text::from_bytes(name.0),
            value,
        });
    }

    /// Keeps memory bounded for a program that puts a step's number in every name.
    pub(super) fn forget_old_marker_names(&mut self, sites: &mut Sites) {
        let threads = self.parked.values().chain([&self.thread]);
        self.markers.forget_old_names(
            threads.flat_map(|thread| thread.markers.sites_in_use()),
            sites,
        );
    }
}
