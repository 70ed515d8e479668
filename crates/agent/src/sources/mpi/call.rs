//! One call of an MPI function: its span, and what it started or completed.
//!
//! The span's entry has what is known without asking the library, so a hung call shows whom it
//! waits for. All else is asked only once the library has accepted the arguments.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_format::record::arguments::{Item, Role};
use lanescope_format::record::collective::{self, Collective, Outcome};
use lanescope_format::record::mpi::{Operation, Transfer};
use lanescope_format::record::{Launch, Record, SiteId, Text, Yield};
use lanescope_format::time::Ticks;
use lanescope_sys::stack_text::StackText;

use super::abi::{Handle, Library, StatusRoom};
use super::communicators::Communicator;
use super::functions::Parameter::{self, *};
use super::functions::{Function, Kind};
use super::requests::{self, Work};
use super::sizes;
use crate::core::recorder::{self, Thread};
use crate::core::{clock, guard};
use crate::sources::python;

const MAX_PARAMETERS: usize = 13;

#[rustfmt::skip]
type Original = unsafe extern "C-unwind" fn(
    usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize,
) -> c_int;

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

/// One call in progress, with its arguments.
pub struct Call<'a> {
    pub library: &'static Library,
    kind: Kind,
    /// Whether this is a form that ends in `_c`, whose counts are 64 bits wide.
    pub is_large: bool,
    parameters: &'a [Parameter],
    values: [usize; MAX_PARAMETERS],
    /// The requests or the communicator as they were before the call, which may null them.
    handles: Vec<Handle>,
    /// Room that stands in for statuses that the program ignores.
    statuses: Vec<StatusRoom>,
    start: Ticks,
    arguments: Arguments,
    /// This is `Some` for a collective that was recorded, and holds its bytes once they are known.
    collective: Option<Option<u64>>,
}

/// The arguments of the call's span, in their binary form.
struct Arguments {
    bytes: [u8; 160],
    len: usize,
}

impl Arguments {
    fn add(&mut self, name: &str, value: Option<Item>) {
        for item in value
            .into_iter()
            .flat_map(|value| [Item::Label(Role::Own, name.into()), value])
        {
            self.len += item.encode(&mut self.bytes[self.len..]).unwrap_or(0);
        }
    }

    fn add_number(&mut self, name: &str, value: Option<impl Into<u64>>) {
        self.add(name, value.map(|value| Item::Unsigned(value.into())));
    }

    fn take(&mut self) -> Text<'_> {
        Text(&self.bytes[..std::mem::take(&mut self.len)])
    }
}

impl<'a> Call<'a> {
    /// # Safety
    /// `given` must be the program's arguments to a function of the hooked library with these
    /// parameters.
    pub unsafe fn new(
        kind: Kind,
        is_large: bool,
        parameters: &'a [Parameter],
        given: &[usize],
    ) -> Self {
        let mut values = [0; MAX_PARAMETERS];
        values[..given.len()].copy_from_slice(given);
        // SAFETY: a wrapper is put in only once the library is known.
        let library = unsafe { super::library().unwrap_unchecked() };
        Self {
            library,
            kind,
            is_large,
            parameters,
            values,
            handles: Vec::new(),
            statuses: Vec::new(),
            start: Ticks(0),
            arguments: Arguments {
                bytes: [0; _],
                len: 0,
            },
            collective: None,
        }
    }

    /// Makes the program's call, records it, and returns its result.
    pub fn run(mut self, function: &Function, name: &str) -> c_int {
        struct Inside(bool);
        impl Drop for Inside {
            fn drop(&mut self) {
                IS_INSIDE.set(self.0);
            }
        }
        // The library's own calls, and those of the program's callbacks, are part of the outer one.
        let Inside(is_nested) = &Inside(IS_INSIDE.replace(true));
        let site = guard::run(None, || {
            self.remember_handles(*is_nested);
            (!is_nested).then(|| self.enter(function, name))?
        });
        self.start = clock::now();
        let [v0, v1, v2, v3, v4, v5, v6, v7, v8, v9, v10, v11, v12] = self.values;
        // SAFETY: these are the program's own arguments, and the original ignores those that it
        // does not take.
        let result = unsafe {
            let original = std::mem::transmute::<usize, Original>(function.original.load(Relaxed));
            original(v0, v1, v2, v3, v4, v5, v6, v7, v8, v9, v10, v11, v12)
        };
        guard::run((), || {
            match result {
                _ if *is_nested => {
                    _ = self
                        .handles
                        .first()
                        .map(|handle| Communicator::remove(*handle))
                }
                // SAFETY: the call has succeeded.
                0 => _ = unsafe { self.follow(site.is_some()) },
                _ => self.follow_failure(result),
            }
            if let Some(bytes) = self.collective {
                let outcome = match (result, self.get(request)) {
                    (0, None) => Outcome::Done,
                    (0, Some(_)) => Outcome::Started,
                    _ => Outcome::Failed,
                };
                Thread::current().write(Record::CollectiveEnd { outcome, bytes });
            }
            if let Some(site) = site {
                Thread::current().exit_with(Record::ApiExit {
                    site,
                    arguments: self.arguments.take(),
                });
            }
        });
        result
    }

    fn place(&self, wanted: Parameter) -> Option<usize> {
        self.parameters
            .iter()
            .position(|parameter| *parameter == wanted)
    }

    /// Returns an argument, if the function has such a parameter.
    pub fn get(&self, wanted: Parameter) -> Option<usize> {
        self.place(wanted).map(|place| self.values[place])
    }

    pub fn int(&self, wanted: Parameter) -> Option<c_int> {
        self.get(wanted).map(|value| value as c_int)
    }

    pub fn handle(&self, wanted: Parameter) -> Option<Handle> {
        self.get(wanted)
            .map(|value| self.library.family.handle(value))
    }

    /// Reads the requests or the communicator that the call may change. A null pointer is the
    /// library's to refuse.
    fn handles_now(&self) -> Vec<Handle> {
        let array = self.get(request).or(self.get(freed)).unwrap_or(0);
        let len = self.int(count).unwrap_or(1);
        let len = if array == 0 { 0 } else { len.max(0) as usize };
        // SAFETY: the library is about to read the same handles.
        (0..len)
            .map(|place| unsafe { self.library.family.handle_at(array, place) })
            .collect()
    }

    /// Prepares for the call: copies the handles that it may null, and asks for any status that the
    /// program ignores.
    fn remember_handles(&mut self, is_nested: bool) {
        match self.kind {
            Kind::Free => self.handles = self.handles_now(),
            _ if is_nested => return,
            Kind::Start | Kind::Complete | Kind::Cancel | Kind::FreeRequest => {
                self.handles = self.handles_now()
            }
            Kind::Finalize => requests::abandon_all(),
            _ => {}
        }
        if let Some(place) = self
            .place(status)
            .filter(|place| self.values[*place] == self.library.family.ignored_status())
        {
            self.statuses = vec![StatusRoom::default(); self.handles.len().max(1)];
            self.values[place] = self.statuses.as_mut_ptr().expose_provenance();
        }
    }

    /// Describes the call as a collective, if it is one. It is counted even in a pause, so that the
    /// ranks agree on its number.
    fn next_collective(&self) -> Option<Collective> {
        let operation = match self.kind {
            Kind::Collective(operation) => operation,
            Kind::Create | Kind::Duplicate => Operation::Create,
            _ => return None,
        };
        let communicator = Communicator::if_known(self.handle(comm)?)?;
        let size = communicator.local.len()
            + communicator
                .remote
                .as_ref()
                .map_or(0, |remote| remote.len());
        Some(Collective {
            library: collective::Library::Mpi,
            operation,
            communicator: communicator.id,
            sequence: Some(communicator.collectives.fetch_add(1, Relaxed) + 1),
            member: Some((communicator.rank as u32, size as u32)),
            peer: self.int(root).and_then(|given| given.try_into().ok()),
            bytes: None,
            origin: None,
        })
    }

    /// Begins the span, and returns its site if it is recorded.
    fn enter(&mut self, function: &Function, name: &str) -> Option<SiteId> {
        let collective = self.next_collective();
        if recorder::is_paused() {
            return None;
        }
        let site = function.site.of_api_function(name.trim_end_matches("_c"))?;
        if let Some(communicator) = self.handle(comm).and_then(Communicator::if_known) {
            let id = StackText::<24>::formatted(format_args!("{}", communicator.id));
            self.arguments
                .add("communicator", Some(Item::Text(Text(id.as_bytes()))));
            for (label, peer) in [("destination", dest), ("source", source), ("root", root)] {
                self.arguments.add_number(
                    label,
                    self.int(peer)
                        .and_then(|peer| communicator.world_rank(peer)),
                );
            }
            let tag = self.int(sendtag).or(self.int(recvtag));
            self.arguments
                .add_number("tag", tag.and_then(|tag| u32::try_from(tag).ok()));
        }
        let launch = Launch {
            correlation: None,
            origin: python::origin(),
            yields: Yield::Nothing,
        };
        Thread::current().enter_with(Record::ApiEnter {
            site,
            launch,
            arguments: self.arguments.take(),
        });
        if let Some(collective) = collective {
            Thread::current().write(Record::Collective(Collective {
                origin: launch.origin,
                ..collective
            }));
            self.collective = Some(None);
        }
        Some(site)
    }

    /// Records an error, and gives up the requests that the failed call has ended.
    fn follow_failure(&mut self, code: c_int) {
        self.arguments.add("error", Some(Item::Signed(code.into())));
        if matches!(self.kind, Kind::Complete) {
            let ended = self
                .handles
                .iter()
                .zip(self.handles_now())
                .filter(|(before, now)| *before != now);
            ended.for_each(|(handle, _)| requests::abandon(*handle));
        }
    }

    /// Reads the `int` at index `place` of an output parameter.
    ///
    /// # Safety
    /// The call must have filled in an `int` at this place of the output.
    unsafe fn output(&self, wanted: Parameter, place: usize) -> Option<c_int> {
        // SAFETY: the call has filled in that `int`.
        self.get(wanted)
            .map(|array| unsafe { *(array as *const c_int).add(place) })
    }

    /// Records what a successful call did: the messages that it moved, the requests that it started
    /// or completed, or the communicator that it made.
    ///
    /// # Safety
    /// The call must have succeeded.
    unsafe fn follow(&mut self, is_recorded: bool) -> Option<()> {
        let library = self.library;
        let family = library.family;
        let old = || Communicator::of(library, self.handle(comm)?);
        // SAFETY: the call has succeeded, so its outputs are filled in.
        unsafe {
            let work = match self.kind {
                _ if self.output(flag, 0) == Some(0) => None,
                Kind::Plain | Kind::Finalize => None,
                Kind::Init => Communicator::add(library, library.predefined()?[0]).and(None),
                Kind::Start | Kind::Complete | Kind::Cancel | Kind::FreeRequest => {
                    return self.follow_requests();
                }
                Kind::Message | Kind::Persistent => Some(self.messages(old()?)),
                Kind::Collective(operation) => Some(self.collective(operation, old()?)),
                Kind::Free => Some(self.collective(
                    Operation::Free,
                    Communicator::remove(*self.handles.first()?)?,
                )),
                Kind::Create | Kind::Duplicate => {
                    let old = old();
                    let new = family.handle_at(self.get(newcomm)?, 0);
                    if let (Kind::Duplicate, Some(old)) = (self.kind, &old) {
                        Communicator::clone(old).add_as(new, None);
                    } else if new != library.no_communicator() {
                        Communicator::add(library, new);
                    }
                    Some(self.collective(Operation::Create, old?))
                }
            }?;
            let sent_bytes = work.outgoing.map(|transfer| transfer.sent_bytes);
            if let Some((bytes, transfer)) = self.collective.as_mut().zip(work.outgoing) {
                *bytes = Some(transfer.sent_bytes)
                    .filter(|sent| *sent > 0)
                    .or(Some(transfer.received_bytes));
            }
            self.arguments
                .add_number("sent_bytes", sent_bytes.filter(|bytes| *bytes > 0));
            if let Some(handle) = self.get(request).map(|place| family.handle_at(place, 0)) {
                requests::add(
                    handle,
                    work,
                    (!matches!(self.kind, Kind::Persistent)).then_some(self.start),
                );
            } else if is_recorded {
                let received = self.get(status).map(|place| family.status_at(place, 0));
                let sender = received
                    .as_ref()
                    .and_then(|received| work.communicator.world_rank(received.source));
                self.arguments.add_number("source", sender);
                let received_bytes = work.write(None, received, false);
                self.arguments.add_number(
                    "received_bytes",
                    Some(received_bytes).filter(|bytes| *bytes > 0),
                );
            }
        }
        Some(())
    }

    /// Starts, cancels, frees or completes the requests that a successful call names.
    ///
    /// # Safety
    /// The call must have succeeded.
    unsafe fn follow_requests(&self) -> Option<()> {
        let all = self.handles.iter().copied();
        // An index or a count that is `MPI_UNDEFINED` is negative.
        let handle_at =
            |place: Option<c_int>| self.handles.get(usize::try_from(place?).ok()?).copied();
        // SAFETY: the call has succeeded, and the statuses come in the order of the requests that
        // are done.
        unsafe {
            let done: Vec<_> = match (self.kind, self.output(index, 0), self.output(outcount, 0)) {
                (Kind::Complete, place @ Some(_), _) => handle_at(place).into_iter().collect(),
                (Kind::Complete, _, Some(len)) => (0..len.max(0) as usize)
                    .map_while(|each| handle_at(self.output(indices, each)))
                    .collect(),
                _ => all.collect(),
            };
            for (place, handle) in done.into_iter().enumerate() {
                match self.kind {
                    Kind::Start => requests::start(handle, self.start),
                    Kind::Cancel => requests::cancel(handle),
                    Kind::FreeRequest => requests::abandon(handle),
                    _ => requests::complete(
                        handle,
                        self.library.family.status_at(self.get(status)?, place),
                    ),
                }
            }
        }
        Some(())
    }

    /// Describes the send and the receive of a point-to-point call.
    fn messages(&self, communicator: Arc<Communicator>) -> Work {
        let message = |operation, peer, tag| {
            let peer = self
                .int(peer)
                .filter(|peer| *peer != self.library.family.no_process())?;
            let tag = self.int(tag).filter(|tag| *tag >= 0);
            Some(Transfer {
                peer: communicator.world_rank(peer),
                tag,
                ..Transfer::new(operation, communicator.id)
            })
        };
        let outgoing = message(Operation::Send, dest, sendtag);
        Work {
            outgoing: outgoing.map(|send| Transfer {
                sent_bytes: self.block(sizes::OUT, 0),
                ..send
            }),
            incoming: message(Operation::Receive, source, recvtag),
            communicator,
        }
    }

    fn collective(&self, operation: Operation, communicator: Arc<Communicator>) -> Work {
        let (sent_bytes, received_bytes) = self.collective_bytes(operation, &communicator);
        let peer = self
            .int(root)
            .and_then(|given| match given == self.library.family.root() {
                true => communicator.own_world_rank(),
                false => communicator.world_rank(given),
            });
        let transfer = Transfer {
            peer,
            sent_bytes,
            received_bytes,
            ..Transfer::new(operation, communicator.id)
        };
        Work {
            communicator,
            outgoing: Some(transfer),
            incoming: None,
        }
    }
}
