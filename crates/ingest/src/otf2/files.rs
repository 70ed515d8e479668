//! Turns the events of I/O into file operations.

use std::io;

use lanescope_model::{FileRequest, Site};
use lanescope_otf2::codes::{io_operation, mapping};
use lanescope_otf2::meaning::{Fact, OpenFlags};
use lanescope_otf2::{Definition, Event, UNDEFINED_64};

use super::catalog::DefinitionKind;
use super::location::Location;
use super::pairs::Pairs;
use crate::collector::{Name, What};

pub struct Begun {
    tid: u32,
    time_ns: i64,
    request: FileRequest,
}

pub struct Outcome {
    path: Name,
    time_ns: i64,
    descriptor: Option<u32>,
    result: Result<u64, u32>,
}

/// The reads and writes that lack their begin or their completion, by the handle and the matching
/// id.
pub type Transfers = Pairs<(u32, u64), Begun, Outcome>;

impl Location<'_, '_> {
    pub fn read_io(&mut self, event: Event) -> io::Result<()> {
        let pair = match event {
            Event::IoCreate {
                handle,
                mode,
                creation_flags: creation,
                status_flags: status,
            } => {
                let flags = OpenFlags {
                    mode,
                    creation,
                    status,
                }
                .to_linux();
                Some(self.whole(handle, FileRequest::Open { flags }, 0))
            }
            Event::IoDestroy { handle } => Some(self.whole(handle, FileRequest::Close, 0)),
            Event::IoSeek {
                handle,
                offset,
                whence,
                result,
            } => Some(self.whole(handle, FileRequest::Seek { offset, whence }, result)),
            Event::IoBegin {
                handle,
                mode,
                bytes,
                matching,
                ..
            } => {
                let bytes = Some(bytes).filter(|bytes| *bytes != UNDEFINED_64);
                let offset = self.facts.number(Fact::Offset).map(u64::cast_signed);
                let request = match mode {
                    io_operation::READ => FileRequest::Read { bytes, offset },
                    io_operation::WRITE => FileRequest::Write { bytes, offset },
                    _ => FileRequest::Sync,
                };
                let key = (self.local.id(mapping::IO_HANDLE, handle), matching);
                self.process.transfers.start(
                    key,
                    Begun {
                        tid: self.tid,
                        time_ns: self.now_ns,
                        request,
                    },
                )
            }
            Event::IoComplete {
                handle,
                bytes,
                matching,
            } => {
                let outcome = self.outcome(handle, bytes);
                self.process.transfers.end(
                    (self.local.id(mapping::IO_HANDLE, handle), matching),
                    outcome,
                )
            }
            _ => None,
        };
        let Some((
            Begun {
                tid,
                time_ns,
                request,
            },
            outcome,
        )) = pair
        else {
            return Ok(());
        };
        let what = What::FileOp {
            request,
            descriptor: outcome.descriptor,
            result: outcome.result,
        };
        self.add_on(tid, outcome.path, time_ns, outcome.time_ns, what)
    }

    /// Makes both halves of an operation that OTF2 has as one event.
    fn whole(&mut self, handle: u32, request: FileRequest, result: u64) -> (Begun, Outcome) {
        (
            Begun {
                tid: self.tid,
                time_ns: self.began_ns(),
                request,
            },
            self.outcome(handle, result),
        )
    }

    /// Describes how an operation ended. Only our export gives the descriptor and why a call
    /// failed; for other writers, the handle's id stands in for the descriptor.
    fn outcome(&mut self, handle: u32, result: u64) -> Outcome {
        let handle = self.local.id(mapping::IO_HANDLE, handle);
        let catalog = self.catalog;
        let path = match catalog.get(DefinitionKind::Handle, handle) {
            Some(Definition::IoHandle { name, file, .. }) => {
                match catalog.get(DefinitionKind::File, *file) {
                    Some(
                        Definition::IoFile { name, .. } | Definition::IoDirectory { name, .. },
                    ) => catalog.name(*name),
                    _ => catalog.name(*name),
                }
            }
            _ => "(unknown)".into(),
        };
        Outcome {
            path: self.reader.collector.name(Site::named(&path)),
            time_ns: self.now_ns,
            descriptor: self.facts.number(Fact::Descriptor).or(Some(handle)),
            result: self
                .facts
                .number(Fact::Errno)
                .or((result == UNDEFINED_64).then_some(0))
                .map_or(Ok(result), Err),
        }
    }
}
