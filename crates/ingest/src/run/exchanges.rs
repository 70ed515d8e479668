//! Turns the records of MPI and of I/O into rows.

use std::sync::Arc;

use lanescope_format::record::Text;
use lanescope_format::record::arguments::Item;
use lanescope_format::record::mpi::{CommunicatorId, Members, Transfer};
use rustc_hash::FxHashMap;

use super::annotations::{LateArguments, SpanKey};
use super::recent::Recent;
use lanescope_model::{Communicator, FileOp, FileRequest, Message, Wait, text};

/// No machine has nearly this many ranks, so a longer list of members is damage.
const MAX_MEMBERS: usize = 1 << 24;

#[derive(Default)]
pub struct Exchanges {
    /// The members of the communicator that each thread is listing.
    members: FxHashMap<u32, Vec<u32>>,
    /// The name that was last spelled out. Most messages are on the same communicator as the one
    /// before.
    last_name: Option<(CommunicatorId, Arc<str>)>,
    file_calls: Recent<SpanKey, FileOp>,
    pub members_left_out: u64,
    /// Counts the I/O calls that ended and whose beginning is not known.
    pub unmatched_results: u64,
}

impl Exchanges {
    fn name(&mut self, id: CommunicatorId) -> Arc<str> {
        self.last_name.take_if(|(last, _)| *last != id);
        self.last_name
            .get_or_insert_with(|| (id, id.to_string().into()))
            .1
            .clone()
    }

    pub fn add_members(&mut self, tid: u32, members: Members) {
        let all = self.members.entry(tid).or_default();
        let mut ranks = members.ranks();
        all.extend(ranks.by_ref().take(MAX_MEMBERS - all.len()));
        self.members_left_out += u64::from(ranks.next().is_some());
    }

    pub fn communicator(&mut self, tid: u32, id: CommunicatorId, rank: u32) -> Communicator {
        Communicator {
            name: self.name(id),
            rank,
            members: self.members.remove(&tid).unwrap_or_default(),
        }
    }

    /// Makes the row of a transfer that `call` completed. `posted` is the earlier call that started
    /// it, if it was non-blocking.
    pub fn message(
        &mut self,
        transfer: Transfer,
        call: SpanKey,
        posted: Option<SpanKey>,
        end_ns: i64,
    ) -> Message {
        let Transfer {
            operation,
            communicator,
            peer,
            tag,
            sent_bytes,
            received_bytes,
            cancelled,
            ..
        } = transfer;
        let (tid, start_ns) = posted.unwrap_or(call);
        Message {
            tid,
            operation,
            communicator: self.name(communicator),
            peer,
            tag,
            sent_bytes,
            received_bytes,
            start_ns: start_ns.min(end_ns),
            end_ns,
            wait: posted.map(|_| Wait {
                tid: call.0,
                start_ns: call.1,
            }),
            cancelled,
        }
    }

    pub fn begin_file_call(
        &mut self,
        call @ (tid, start_ns): SpanKey,
        request: FileRequest,
        descriptor: Option<u32>,
        path: Text,
        arguments: &mut LateArguments,
    ) {
        arguments.set(call, b"path", Item::Text(path));
        let path = text::from_bytes(path.0).into();
        let op = FileOp {
            tid,
            request,
            path,
            descriptor,
            start_ns,
            end_ns: start_ns,
            result: Ok(0),
        };
        self.file_calls.insert(call, op);
    }

    pub fn is_reading_file(&self, call: SpanKey) -> bool {
        self.file_calls
            .peek(call)
            .is_some_and(|op| matches!(op.request, FileRequest::Read { .. }))
    }

    pub fn end_file_call(
        &mut self,
        call: SpanKey,
        end_ns: i64,
        result: Result<u64, u32>,
        opened_path: Text,
        arguments: &mut LateArguments,
    ) -> Option<FileOp> {
        let begun = self.file_calls.take(call);
        self.unmatched_results += u64::from(begun.is_none());
        let mut op = FileOp {
            end_ns,
            result,
            ..begun?
        };
        op.descriptor = op
            .descriptor
            .or(result.ok().map(|descriptor| descriptor as u32));
        if !opened_path.0.is_empty() {
            op.path = text::from_bytes(opened_path.0).into();
            arguments.set(call, b"path", Item::Text(opened_path));
        }
        let facts = [
            ("bytes", op.bytes().map(Item::Unsigned)),
            (
                "errno",
                result.err().map(|errno| Item::Unsigned(errno.into())),
            ),
        ];
        for (name, value) in facts
            .into_iter()
            .chain([("position", op.offset().map(Item::Signed))])
        {
            value.inspect(|value| arguments.set(call, name.as_bytes(), *value));
        }
        Some(op)
    }
}
