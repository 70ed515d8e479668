//! torch.distributed's collectives on gloo, which run on its worker threads.
//!
//! gloo has no C interface and no hooks. Its functions take one object of options, whose fields are read here by
//! their offsets: every pointer is checked, and a layout that makes no sense is reported.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lanescope_format::loss::LossCode;
use lanescope_format::record::Record;
use lanescope_format::record::collective::{Collective, Library, Outcome};
use lanescope_format::record::mpi::{CommunicatorId, Operation};
use rustc_hash::FxHashMap;

use super::{Call, id_of};
use crate::core::guard::{self, lock};
use crate::core::recorder::{self, PerProcess, Thread, report_once};
use crate::core::{life_cycle, peek};
use crate::hook::objects::{self, Object, Redirection};
use crate::sources::python;

/// The libraries that call gloo, and hold a copy of it.
pub const USERS: [&str; 3] = ["libtorch_cpu.so", "libtorch_cuda.so", "libtorch_hip.so"];
const MAX_GROUPS: usize = 1 << 16;
const MAX_KEY_BYTES: usize = 4096;
/// A `gloo::Context` begins with its rank, its size and this number, after any table of virtual functions.
const USUAL_BASE: u32 = 2;
/// In an `UnboundBuffer`.
const BUFFER_BYTES: usize = 16;

/// Offsets in the options, which begin with a pointer to the context.
struct Layout {
    name: &'static str,
    operation: Operation,
    /// PyTorch counts a group's collectives in it, from 0.
    tag: usize,
    root: Option<usize>,
    bytes: Bytes,
}

enum Bytes {
    None,
    /// A count, and then the size of each.
    Elements(usize),
    /// The first of these that is not null.
    Buffers(&'static [usize]),
}

const fn layout(
    name: &'static str,
    operation: Operation,
    tag: usize,
    root: Option<usize>,
    bytes: Bytes,
) -> Layout {
    Layout {
        name,
        operation,
        tag,
        root,
        bytes,
    }
}

const INPUT: Bytes = Bytes::Buffers(&[16, 24]);

#[rustfmt::skip]
const FUNCTIONS: [(&CStr, Layout); 10] = [
    (c"_ZN4gloo9allreduceERKNS_16AllreduceOptionsE", layout("gloo::allreduce", Operation::Allreduce, 128, None, Bytes::Elements(80))),
    (c"_ZN4gloo9broadcastERNS_16BroadcastOptionsE", layout("gloo::broadcast", Operation::Broadcast, 52, Some(48), INPUT)),
    (c"_ZN4gloo6reduceERNS_13ReduceOptionsE", layout("gloo::reduce", Operation::Reduce, 88, Some(48), INPUT)),
    (c"_ZN4gloo9allgatherERNS_16AllgatherOptionsE", layout("gloo::allgather", Operation::Allgather, 40, None, INPUT)),
    (c"_ZN4gloo10allgathervERNS_17AllgathervOptionsE", layout("gloo::allgatherv", Operation::Allgatherv, 64, None, INPUT)),
    (c"_ZN4gloo8alltoallERNS_15AlltoallOptionsE", layout("gloo::alltoall", Operation::Alltoall, 40, None, INPUT)),
    (c"_ZN4gloo9alltoallvERNS_16AlltoallvOptionsE", layout("gloo::alltoallv", Operation::Alltoallv, 136, None, INPUT)),
    (c"_ZN4gloo6gatherERNS_13GatherOptionsE", layout("gloo::gather", Operation::Gather, 44, Some(40), INPUT)),
    (c"_ZN4gloo7scatterERNS_14ScatterOptionsE", layout("gloo::scatter", Operation::Scatter, 60, Some(56), Bytes::Buffers(&[40]))),
    (c"_ZN4gloo7barrierERNS_14BarrierOptionsE", layout("gloo::barrier", Operation::Barrier, 24, None, Bytes::None)),
];

/// The two forms of `rendezvous::Context::connectFullMesh`, and `set` of the stores that a group may meet in.
#[rustfmt::skip]
const RENDEZVOUS: [&CStr; 5] = [
    c"_ZN4gloo10rendezvous7Context15connectFullMeshESt10shared_ptrINS0_5StoreEERS2_INS_9transport6DeviceEE",
    c"_ZN4gloo10rendezvous7Context15connectFullMeshERNS0_5StoreERSt10shared_ptrINS_9transport6DeviceEE",
    c"_ZN4c10d8TCPStore3setERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt6vectorIhSaIhEE",
    c"_ZN4c10d9FileStore3setERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt6vectorIhSaIhEE",
    c"_ZN4c10d9HashStore3setERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt6vectorIhSaIhEE",
];

type Function = unsafe extern "C-unwind" fn(usize, usize, usize);

/// Those of [`FUNCTIONS`], and then those of [`RENDEZVOUS`].
static ORIGINALS: [AtomicUsize; 15] = [const { AtomicUsize::new(0) }; _];
#[rustfmt::skip]
const WRAPPERS: [Function; 15] = [
    collective::<0>, collective::<1>, collective::<2>, collective::<3>, collective::<4>, collective::<5>,
    collective::<6>, collective::<7>, collective::<8>, collective::<9>,
    connect::<10>, connect::<11>, set::<12>, set::<13>, set::<14>,
];

#[derive(Default)]
struct Groups {
    by_context: FxHashMap<usize, CommunicatorId>,
    /// How often each name has been used: a program may start torch.distributed afresh.
    made: FxHashMap<CommunicatorId, u64>,
}

static GROUPS: PerProcess<Mutex<Groups>> = PerProcess::new();

thread_local! {
    /// The context that is being connected, until it has a name.
    static NAMELESS: Cell<Option<Context>> = const { Cell::new(None) };
}

fn field<T: Copy>(base: usize, offset: usize) -> Option<T> {
    peek::value(base.wrapping_add(offset) as *const T)
}

#[derive(Clone, Copy)]
struct Context {
    /// Of its rank, which is the same whichever class a pointer to it has.
    address: usize,
    rank: u32,
    size: u32,
}

impl Context {
    fn at(pointer: usize) -> Option<Self> {
        [pointer, pointer.wrapping_add(8)]
            .into_iter()
            .find_map(|address| {
                let [rank, size, base] = field::<[u32; 3]>(address, 0)?;
                (rank < size && base == USUAL_BASE).then_some(Self {
                    address,
                    rank,
                    size,
                })
            })
    }
}

impl Groups {
    /// `name` is what its ranks agree on. With none, it is known only by its size and its turn.
    fn add(&mut self, context: Context, name: &[u8]) -> CommunicatorId {
        if self.by_context.len().max(self.made.len()) == MAX_GROUPS {
            *self = Self::default();
        }
        let name = id_of((name, context.size));
        let id = id_of((
            name,
            *self
                .made
                .entry(name)
                .and_modify(|count| *count += 1)
                .or_default(),
        ));
        *self
            .by_context
            .entry(context.address)
            .insert_entry(id)
            .get()
    }

    fn id(&mut self, context: Context) -> CommunicatorId {
        self.by_context
            .get(&context.address)
            .copied()
            .unwrap_or_else(|| self.add(context, b""))
    }
}

impl Layout {
    fn read(&self, options: usize) -> Option<Collective> {
        let context @ Context { rank, size, .. } = Context::at(field(options, 0)?)?;
        let bytes = match self.bytes {
            Bytes::None => 0,
            Bytes::Elements(at) => {
                field(options, at).and_then(|[count, each]: [u64; 2]| count.checked_mul(each))?
            }
            Bytes::Buffers(places) => places
                .iter()
                .find_map(|at| field(field(options, *at)?, BUFFER_BYTES))?,
        };
        let root = self.root.and_then(|at| field(options, at));
        (bytes < 1 << 48 && root.is_none_or(|root| root < size)).then_some(Collective {
            library: Library::Gloo,
            operation: self.operation,
            communicator: lock(GROUPS.get()).id(context),
            sequence: Some(u64::from(field::<u32>(options, self.tag)?) + 1),
            member: Some((rank, size)),
            peer: root,
            bytes: Some(bytes),
            origin: None,
        })
    }
}

/// # Safety
/// The arguments must be the program's own to that function, which ignores any that it does not take.
unsafe fn call_original(index: usize, [a, b, c]: [usize; 3]) {
    // SAFETY: the original is stored before its wrapper is put in.
    unsafe { std::mem::transmute::<usize, Function>(ORIGINALS[index].load(Relaxed))(a, b, c) }
}

unsafe extern "C-unwind" fn collective<const INDEX: usize>(options: usize, b: usize, c: usize) {
    let layout = &FUNCTIONS[INDEX].1;
    let call = Call::begin(layout.name, || {
        layout.read(options).or_else(|| {
            report_once!(
                LossCode::CollectivesMissing,
                "gloo's collectives were not matched: this PyTorch lays them out in an unknown way",
                "please report this"
            );
            None
        })
    });
    // SAFETY: the program's own call.
    unsafe { call_original(INDEX, [options, b, c]) };
    call.end(Outcome::Done);
}

unsafe extern "C-unwind" fn connect<const INDEX: usize>(
    context: usize,
    store: usize,
    device: usize,
) {
    struct Connecting;
    impl Drop for Connecting {
        fn drop(&mut self) {
            guard::run((), || name_group(b""));
        }
    }
    let (mut call, connecting) = (Call::begin("gloo::connectFullMesh", || None), Connecting);
    NAMELESS.set(guard::run(None, || Context::at(context)));
    call.outcome = Some(Outcome::Failed).filter(|_| !recorder::is_paused());
    // SAFETY: the program's own call.
    unsafe { call_original(INDEX, [context, store, device]) };
    drop(connecting);
    call.end(Outcome::Done);
}

/// The first thing that a rank stores is its address, under the group's name and its rank.
unsafe extern "C-unwind" fn set<const INDEX: usize>(store: usize, key: usize, value: usize) {
    guard::run(None, || {
        let [start, len] = NAMELESS.get().and_then(|_| field::<[usize; 2]>(key, 0))?;
        let key = peek::slice(start as *const u8, len.min(MAX_KEY_BYTES))?;
        key.iter()
            .rposition(|byte| !byte.is_ascii_digit())
            .map(|end| name_group(&key[..end]))
    });
    // SAFETY: the program's own call.
    unsafe { call_original(INDEX, [store, key, value]) };
}

fn name_group(name: &[u8]) {
    let Some(context) = NAMELESS.take() else {
        return;
    };
    let communicator = lock(GROUPS.get()).add(context, name);
    if !recorder::is_paused() {
        Thread::current().write(Record::Collective(Collective {
            library: Library::Gloo,
            operation: Operation::Create,
            communicator,
            sequence: Some(0),
            member: Some((context.rank, context.size)),
            peer: None,
            bytes: None,
            origin: python::origin(),
        }));
    }
}

pub fn enter_user(object: &Object) {
    static ENTERED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let mut entered = lock(&ENTERED);
    if entered.contains(&object.bias()) || life_cycle::session().is_none() {
        return;
    }
    entered.push(object.bias());
    let names = FUNCTIONS.iter().map(|(name, _)| *name).chain(RENDEZVOUS);
    let redirection = |((name, original), wrapper): ((&'static CStr, &AtomicUsize), Function)| {
        original.store(objects::first_export(name)?.addr(), Relaxed);
        Some((
            name,
            Redirection {
                original: original.load(Relaxed),
                replacement: wrapper as usize,
            },
        ))
    };
    let redirections: FxHashMap<_, _> = names
        .zip(&ORIGINALS)
        .zip(WRAPPERS)
        .filter_map(redirection)
        .collect();
    let is_ours = |name: &CStr| {
        [b"_ZN4gloo", b"_ZN4c10d"]
            .iter()
            .any(|start| name.to_bytes().starts_with(*start))
    };
    // SAFETY: each wrapper passes on all that its function takes.
    unsafe {
        object.redirect_imports(|name| is_ours(name).then(|| redirections.get(name).copied())?)
    };
}
