//! Finds the native callers of a launch, as a site that becomes the user's line when the run ends.
//!
//! A stack walk is too slow for every launch. But from one stack pointer, the same return addresses
//! in the same slots mean the same callers. So each thread keeps a tree of the slots to read, whose
//! leaves are the sites.

use std::cell::RefCell;
use std::ops::{ControlFlow, Range};

use lanescope_format::record::{SiteId, SiteKind};
use rustc_hash::FxHashMap;

use super::memory::{Memory, OwnMemory};
use super::modules;
use super::walker::Walker;
use crate::arch::{Registers, frames};
use crate::core::{peek, recorder};

/// A site keeps this many callers that lie in the user's binaries. One would not do, since headers
/// and static runtimes put some of a vendor's code there too.
const MAX_CALLERS: usize = 12;
const MAX_FRAMES: usize = 64;
/// Past this many nodes the tree starts afresh.
const MAX_NODES: usize = 1 << 16;

#[derive(Clone, Copy)]
enum Node {
    /// Most slots only ever hold one address, whose node then needs no search.
    Read {
        slot: usize,
        usual: usize,
        next: u32,
    },
    Found(Option<SiteId>),
}

#[derive(Default)]
struct Tree {
    /// The generation and the version of the modules for which the tree holds.
    epoch: (u32, u64),
    nodes: Vec<Node>,
    /// Maps a node and the address in its slot to the next node. The first node is under [`ROOT`]
    /// and the stack pointer.
    branches: FxHashMap<(u32, usize), u32>,
    walker: Walker,
    stack: Range<usize>,
}

const ROOT: u32 = u32::MAX;

thread_local!(static TREE: RefCell<Option<Box<Tree>>> = const { RefCell::new(None) });

/// Returns the site of the present callers, or `None` if they all lie in libraries.
#[inline(never)]
pub fn site() -> Option<SiteId> {
    let registers = Some(frames::current_registers()).filter(|_| frames::CAN_UNWIND)?;
    let find = |tree: &RefCell<Option<Box<Tree>>>| {
        let mut tree = tree.try_borrow_mut().ok()?;
        let tree = tree.get_or_insert_with(Tree::new);
        tree.look_up(registers.stack)
            .unwrap_or_else(|| tree.walk(registers))
    };
    TREE.try_with(find).ok()?
}

/// Returns the site of the callers of the frame with these registers, named after its function.
///
/// This walks the whole stack, but unlike [`site`] it calls no `malloc` and takes no lock of the
/// loader's. The table of modules must have been made.
pub fn named_line(walker: &mut Walker, registers: Registers) -> Option<SiteId> {
    let mut memory = OwnMemory::new(0..0, registers.stack);
    frames::CAN_UNWIND
        .then(|| define_callers(SiteKind::NamedLine, walker, &mut memory, registers, |_| {}))?
}

/// Walks the stack, and defines a site for those callers that lie in the user's binaries. `visit`
/// is given the stack pointer of each caller.
fn define_callers(
    kind: SiteKind,
    walker: &mut Walker,
    memory: &mut OwnMemory,
    registers: Registers,
    mut visit: impl FnMut(usize),
) -> Option<SiteId> {
    let mut callers = Vec::new();
    let mut depth = 0;
    modules::with(|modules| {
        walker.walk(modules, memory, registers, |frame| {
            if frame.stack_pointer != registers.stack {
                visit(frame.stack_pointer);
                depth += 1;
            }
            let is_users = modules
                .at(frame.address)
                .is_some_and(|loaded| !loaded.module.is_library);
            callers.extend(modules.locate(frame.address).filter(|_| is_users));
            if frame.is_signal || callers.len() == MAX_CALLERS || depth == MAX_FRAMES {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        (!callers.is_empty()).then(|| super::define(modules, kind, b"", &callers))?
    })
}

fn epoch() -> (u32, u64) {
    (recorder::generation(), modules::version())
}

impl Tree {
    #[cold]
    fn new() -> Box<Self> {
        Box::new(Self {
            stack: peek::thread_stack(),
            ..Self::default()
        })
    }

    fn look_up(&self, stack_pointer: usize) -> Option<Option<SiteId>> {
        let mut index = *self
            .branches
            .get(&(ROOT, stack_pointer))
            .filter(|_| self.epoch == epoch())?;
        loop {
            index = match self.nodes[index as usize] {
                Node::Found(site) => return Some(site),
                Node::Read { slot, usual, next } => {
                    // SAFETY: the frames so far are those of an earlier walk, which read this slot
                    // of the next.
                    match unsafe { (slot as *const usize).read_volatile() } {
                        address if address == usual => next,
                        address => *self.branches.get(&(index, address))?,
                    }
                }
            };
        }
    }

    #[cold]
    fn walk(&mut self, registers: Registers) -> Option<SiteId> {
        modules::refresh();
        if std::mem::replace(&mut self.epoch, epoch()) != self.epoch || self.nodes.len() > MAX_NODES
        {
            self.nodes.clear();
            self.branches.clear();
        }
        let mut memory = OwnMemory::new(self.stack.clone(), registers.stack);
        let mut slots = Vec::new();
        let note_frame = |stack_pointer| slots.push(frames::return_address_slot(stack_pointer));
        let site = define_callers(
            SiteKind::Line,
            &mut self.walker,
            &mut memory,
            registers,
            note_frame,
        );
        let path: Option<Vec<_>> = slots
            .into_iter()
            .map(|slot| Some((slot, memory.word(slot)?)))
            .collect();
        path.inspect(|path| self.insert(registers.stack, path, site));
        site
    }

    /// Adds a walk to the tree. `path` has each slot with the address in it. A frame whose size
    /// varies may not fit the tree, and is left out.
    fn insert(&mut self, stack_pointer: usize, mut path: &[(usize, usize)], site: Option<SiteId>) {
        let mut branch = (ROOT, stack_pointer);
        let mut index = self.branches.get(&(ROOT, stack_pointer)).copied();
        while let Some(at) = index {
            match (self.nodes[at as usize], path) {
                (Node::Read { slot, usual, next }, [(wanted, address), rest @ ..])
                    if slot == *wanted =>
                {
                    branch = (at, *address);
                    path = rest;
                    index = if *address == usual {
                        Some(next)
                    } else {
                        self.branches.get(&branch).copied()
                    };
                }
                _ => return,
            }
        }
        self.branches.insert(branch, self.nodes.len() as u32);
        for (slot, usual) in path.iter().copied() {
            self.nodes.push(Node::Read {
                slot,
                usual,
                next: self.nodes.len() as u32 + 1,
            });
        }
        self.nodes.push(Node::Found(site));
    }
}
