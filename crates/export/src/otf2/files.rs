//! POSIX I/O as events. A handle is a descriptor of one process and a path, however often that is
//! opened.

use std::io;
use std::sync::Arc;

use lanescope_analysis::nesting::{Item, Playback};
use lanescope_model::{FileOp, FileRequest};
use lanescope_otf2::codes::{io_access, io_class, io_handle_flag, io_operation, io_paradigm_flag};
use lanescope_otf2::meaning::{Fact, OpenFlags};
use lanescope_otf2::{Definition, Event, Few, UNDEFINED, UNDEFINED_64};
use rustc_hash::FxHashMap;

use super::archive::{Archive, Id};
use super::location::Note;
use crate::locations::Owner;

const POSIX: u8 = 0;
/// Past this, handles and files are forgotten, and one that comes again gets a second id.
const MAX_REMEMBERED_BYTES: usize = 16 << 20;
const BYTES_PER_HANDLE: usize = 128;

struct Handle {
    id: u32,
    file: u32,
    /// The time of its first call, and whether that opened it. Threads' calls come in no order.
    first: (i64, bool),
}

#[derive(Default)]
pub struct Files {
    has_paradigm: bool,
    /// Each file's id, by its host's node and its path.
    files: FxHashMap<(u32, Arc<str>), u32>,
    /// The handles of the process at hand, by descriptor and path.
    handles: FxHashMap<(u32, Arc<str>), Handle>,
    bytes: usize,
    operations: u64,
}

impl Files {
    pub fn add(
        &mut self,
        op: &FileOp,
        node: u32,
        archive: &mut Archive,
        playback: &mut Playback<Owner, Note>,
    ) -> io::Result<()> {
        // An open that failed has no handle. As with Score-P, the call's region is all there is of
        // it.
        let Some(descriptor) = op.descriptor else {
            return Ok(());
        };
        let owner = Owner::Thread(op.tid);
        let handle = self.handle(op, descriptor, node, archive);
        let result = op.result.unwrap_or(UNDEFINED_64);
        let mut attributes = vec![archive.number(Fact::Descriptor, descriptor)];
        attributes.extend(
            op.result
                .err()
                .map(|errno| archive.number(Fact::Errno, errno)),
        );
        let mut begin = |mode, bytes: Option<u64>, offset: Option<i64>| {
            self.operations += 1;
            let bytes = bytes.unwrap_or(UNDEFINED_64);
            let matching = self.operations;
            let offset = offset.map(|offset| archive.number(Fact::Offset, offset.cast_unsigned()));
            let note = Note::of(
                Event::IoBegin {
                    handle,
                    mode,
                    flags: 0,
                    bytes,
                    matching,
                },
                offset,
            );
            playback
                .push(&owner, Item::point(op.start_ns, note))
                .map(|()| Event::IoComplete {
                    handle,
                    bytes: result,
                    matching,
                })
        };
        let event = match op.request {
            FileRequest::Read { bytes, offset } => begin(io_operation::READ, bytes, offset)?,
            FileRequest::Write { bytes, offset } => begin(io_operation::WRITE, bytes, offset)?,
            FileRequest::Sync => begin(io_operation::FLUSH, None, None)?,
            FileRequest::Open { flags } => {
                let OpenFlags {
                    mode,
                    creation,
                    status,
                } = OpenFlags::from_linux(flags);
                Event::IoCreate {
                    handle,
                    mode,
                    creation_flags: creation,
                    status_flags: status,
                }
            }
            FileRequest::Seek { offset, whence } => Event::IoSeek {
                handle,
                offset,
                whence,
                result,
            },
            FileRequest::Close => Event::IoDestroy { handle },
        };
        if !matches!(event, Event::IoComplete { .. }) {
            attributes.push(archive.number(Fact::Before, op.end_ns.abs_diff(op.start_ns)));
        }
        playback.push(
            &owner,
            Item::end_point(op.start_ns, op.end_ns, Note::of(event, attributes)),
        )
    }

    fn handle(&mut self, op: &FileOp, descriptor: u32, node: u32, archive: &mut Archive) -> u32 {
        if self.bytes > MAX_REMEMBERED_BYTES {
            self.define_handles(archive);
            self.files.clear();
            self.bytes = 0;
        }
        let first = (op.start_ns, matches!(op.request, FileRequest::Open { .. }));
        let handle = self
            .handles
            .entry((descriptor, op.path.clone()))
            .or_insert_with(|| {
                self.bytes += op.path.len() + BYTES_PER_HANDLE;
                let file = *self
                    .files
                    .entry((node, op.path.clone()))
                    .or_insert_with(|| {
                        let name = archive.string(&op.path);
                        archive.add(Id::File, |id| Definition::IoFile { id, name, node })
                    });
                Handle {
                    id: archive.next_id(Id::Handle),
                    file,
                    first,
                }
            });
        handle.first = handle.first.min(first);
        handle.id
    }

    /// Defines the handles that have been used. Call it after each process.
    pub fn define_handles(&mut self, archive: &mut Archive) {
        let mut handles: Vec<_> = self.handles.drain().map(|(_, handle)| handle).collect();
        handles.sort_by_key(|handle| handle.id);
        if !handles.is_empty() && !std::mem::replace(&mut self.has_paradigm, true) {
            let [identification, name] = ["POSIX", "POSIX I/O"].map(|text| archive.string(text));
            let class = io_class::SERIAL;
            let flags = io_paradigm_flag::OPERATING_SYSTEM;
            let properties = Few(Vec::new());
            archive.define(Definition::IoParadigm {
                id: POSIX,
                identification,
                name,
                class,
                flags,
                properties,
            });
        }
        for Handle {
            id,
            file,
            first: (_, was_opened),
        } in handles
        {
            // Readers name a handle that has no name after its paradigm and its file.
            let name = archive.string("");
            let comm = UNDEFINED;
            let parent = UNDEFINED;
            let flags = if was_opened {
                0
            } else {
                io_handle_flag::PRE_CREATED
            };
            archive.define(Definition::IoHandle {
                id,
                name,
                file,
                paradigm: POSIX,
                flags,
                comm,
                parent,
            });
            if !was_opened {
                archive.define(Definition::IoPreCreatedHandle {
                    handle: id,
                    mode: io_access::READ_WRITE,
                    status_flags: 0,
                });
            }
        }
    }
}
