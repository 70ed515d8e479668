//! Carries out a plan in a loaded object: trampolines in memory near it, and a jump to each from
//! its function.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use lanescope_patch::{JUMP_BYTES, Patch};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::gates;
use crate::core::recorder::StoredSite;
use crate::hook::objects::Object;

const PAGE: usize = 4096;
/// How far a jump or an operand reaches.
const REACH: usize = i32::MAX as usize;
/// A trampoline begins with `push [rip - 14]` and `jmp [rip - 28]`, which read the two words before
/// it: its function, and the entry gate. The moved instructions follow.
const PROLOGUE: [u8; 12] = [
    0xff, 0x35, 0xf2, 0xff, 0xff, 0xff, 0xff, 0x25, 0xe4, 0xff, 0xff, 0xff,
];
const WORDS_BYTES: usize = 16;
/// The opcodes of `jmp` with a displacement of 32 bits and of 8.
const JUMP: u8 = 0xe9;
const SHORT_JUMP: u8 = 0xeb;

/// A patched function. The entry gate reads its first two fields.
#[repr(C)]
pub struct Function {
    pub site: StoredSite,
    /// The address of the function's moved instructions, in its trampoline.
    pub body: usize,
    pub address: usize,
    pub symbol: Box<[u8]>,
    /// The original bytes of the instructions that have moved.
    original: Box<[u8]>,
}

/// One object's trampolines and its functions, in a form that a signal handler can read.
struct Area {
    start: AtomicUsize,
    /// The end of the trampolines, or 0 if the entry is free.
    end: AtomicUsize,
    functions: AtomicPtr<Function>,
    count: AtomicUsize,
}

static AREAS: [Area; 256] = [const {
    Area {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        functions: AtomicPtr::new(ptr::null_mut()),
        count: AtomicUsize::new(0),
    }
}; _];

/// Maps an address in a trampoline to its place in the function, and to how many bytes the
/// trampoline has pushed by then. The place is exact up to the first branch.
pub fn original_of(address: usize) -> Option<(usize, usize)> {
    let mut areas = AREAS
        .iter()
        .take_while(|area| area.start.load(Acquire) != 0);
    let area = areas
        .find(|area| address < area.end.load(Acquire) && address >= area.start.load(Acquire))?;
    // SAFETY: a thread is in these trampolines, so their object is loaded, and its functions live.
    let functions = unsafe {
        std::slice::from_raw_parts(area.functions.load(Acquire), area.count.load(Acquire))
    };
    let function = functions
        [..functions.partition_point(|function| function.body - PROLOGUE.len() <= address)]
        .last()?;
    Some(match address.checked_sub(function.body) {
        Some(offset) => (function.address + offset.min(function.original.len()), 0),
        None => (
            function.address,
            if address == function.body - PROLOGUE.len() {
                0
            } else {
                8
            },
        ),
    })
}

/// An object's patched functions. It may be dropped only once the object is unloaded.
pub struct Patches {
    functions: Box<[Function]>,
    trampolines: Range<usize>,
}

fn trampoline_bytes(patch: &Patch) -> usize {
    (WORDS_BYTES + PROLOGUE.len() + patch.moved.len()).next_multiple_of(16)
}

/// Encodes the displacement of a relative jump or operand.
fn distance(from: usize, to: usize) -> Result<[u8; 4], Errno> {
    i32::try_from(to.wrapping_sub(from) as isize)
        .map(i32::to_le_bytes)
        .map_err(|_| Errno::RANGE)
}

/// Whether the loaded code is what the patch expects. It is not where a debugger, a relocation or
/// an earlier plan has been at work.
pub fn fits(patch: &Patch, object: &Object) -> bool {
    let holds = |address: u64, bytes| {
        let loaded = object.rest_of_segment(object.bias().wrapping_add(address as usize));
        loaded.is_some_and(|(loaded, _)| loaded.starts_with(bytes))
    };
    holds(patch.address, &patch.original)
        && patch
            .springboard
            .iter()
            .all(|springboard| holds(springboard.address, &springboard.original))
}

impl Patches {
    /// Builds the trampolines, and writes a jump to each over the start of its function. A function
    /// that is too short for that gets a short jump to a springboard nearby.
    ///
    /// Each patch must [fit](fits), and none of the object's code may be running. On failure the
    /// code is unchanged.
    pub fn apply(patches: &[Patch], object: &Object) -> Result<Self, Errno> {
        let bias = object.bias();
        let targets = patches.iter().flat_map(|patch| {
            patch
                .references
                .iter()
                .map(|reference| reference.target)
                .chain([patch.address])
                .map(|address| bias.wrapping_add(address as usize))
        });
        let reached = targets.clone().min().unwrap_or(bias)..targets.max().unwrap_or(bias) + PAGE;
        let trampolines = map_near(
            object.extent().start,
            reached,
            patches.iter().map(trampoline_bytes).sum(),
        )?;
        let mut next = trampolines.start;
        let functions = patches.iter().map(|patch| {
            let body = next + WORDS_BYTES + PROLOGUE.len();
            next += trampoline_bytes(patch);
            let address = bias.wrapping_add(patch.address as usize);
            Function {
                site: StoredSite::new(),
                body,
                address,
                symbol: patch.symbol[..].into(),
                original: patch.original[..].into(),
            }
        });
        let this = Self {
            functions: functions.collect(),
            trampolines,
        };

        let mut writes = Vec::new();
        for (patch, function) in patches.iter().zip(&this.functions) {
            write_trampoline(patch, function, bias)?;
            let jump_at = patch
                .springboard
                .as_ref()
                .map_or(function.address, |springboard| {
                    bias.wrapping_add(springboard.address as usize)
                });
            let to_trampoline = distance(jump_at + JUMP_BYTES, function.body - PROLOGUE.len())?;
            writes.push((jump_at, [&[JUMP], &to_trampoline[..]].concat()));
            if jump_at != function.address {
                writes.push((
                    function.address,
                    vec![SHORT_JUMP, distance(function.address + 2, jump_at)?[0]],
                ));
            }
        }
        let executable = MprotectFlags::READ | MprotectFlags::EXEC;
        protect(&this.trampolines, executable)?;

        let segments = object
            .code_segments()
            .filter(|code| writes.iter().any(|(jump_at, _)| code.contains(jump_at)));
        let segments: Vec<_> = segments.collect();
        let is_in_code =
            |(jump_at, _): &(usize, _)| segments.iter().any(|code| code.contains(jump_at));
        let opened = writes
            .iter()
            .all(is_in_code)
            .then_some(())
            .ok_or(Errno::NOEXEC)
            .and_then(|()| {
                segments
                    .iter()
                    .try_for_each(|code| protect(code, executable | MprotectFlags::WRITE))
            });
        for (jump_at, bytes) in writes.iter().filter(|_| opened.is_ok()) {
            // SAFETY: the bytes are the object's code, which is writable now, and the plan says
            // that they may go.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), *jump_at as *mut u8, bytes.len()) };
        }
        for code in segments
            .iter()
            .filter(|code| !object.is_writable(code.start))
        {
            let _ = protect(code, executable);
        }
        if let Some(area) = AREAS.iter().find(|area| area.end.load(Acquire) == 0) {
            area.functions
                .store(this.functions.as_ptr().cast_mut(), Release);
            area.count.store(this.functions.len(), Release);
            area.start.store(this.trampolines.start, Release);
            area.end.store(this.trampolines.end, Release);
        }
        opened.map(|()| this)
    }

    /// Whether the object still has these patches. It has not if it has been unloaded, and then
    /// loaded again at the same place.
    pub fn are_in(&self, object: &Object) -> bool {
        const BREAKPOINT: u8 = 0xcc;
        self.functions.iter().any(|function| {
            let loaded = object
                .rest_of_segment(function.address)
                .map_or(&[][..], |(bytes, _)| bytes);
            loaded
                .iter()
                .zip(&function.original)
                .any(|(now, before)| now != before && *now != BREAKPOINT)
        })
    }

    pub fn covers(&self, address: usize) -> bool {
        self.functions
            .binary_search_by_key(&address, |function| function.address)
            .is_ok()
    }
}

impl Drop for Patches {
    fn drop(&mut self) {
        let mut ends = AREAS.iter().map(|area| &area.end);
        ends.find(|end| end.load(Acquire) == self.trampolines.end)
            .inspect(|end| end.store(0, Release));
        // SAFETY: the object is unloaded or was never patched, so nothing jumps to the trampolines.
        let _ = unsafe {
            mm::munmap(
                self.trampolines.start as *mut c_void,
                self.trampolines.len(),
            )
        };
    }
}

fn write_trampoline(patch: &Patch, function: &Function, bias: usize) -> Result<(), Errno> {
    let mut moved = patch.moved.clone();
    for reference in &patch.references {
        let from = function.body + usize::from(reference.from);
        let field = moved
            .get_mut(reference.offset.into()..)
            .and_then(|rest| rest.first_chunk_mut());
        *field.ok_or(Errno::NOEXEC)? =
            distance(from, bias.wrapping_add(reference.target as usize))?;
    }
    let words = [
        (gates::lanescope_entry_gate as *const ()).addr(),
        ptr::from_ref(function).expose_provenance(),
    ];
    let bytes = [
        words.map(usize::to_ne_bytes).as_flattened(),
        &PROLOGUE,
        &moved,
    ]
    .concat();
    let start = function.body - PROLOGUE.len() - WORDS_BYTES;
    // SAFETY: this is the room that was set aside for the function, in a mapping that is still
    // writable.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start as *mut u8, bytes.len()) };
    Ok(())
}

fn protect(range: &Range<usize>, protection: MprotectFlags) -> Result<(), Errno> {
    let start = range.start / PAGE * PAGE;
    // SAFETY: code stays readable and executable throughout.
    unsafe { mm::mprotect(start as *mut c_void, range.end - start, protection) }
}

/// Maps memory from which a jump can reach all of `reached`. It tries below the object before above
/// it, where a program's heap grows.
fn map_near(
    object_start: usize,
    reached: Range<usize>,
    bytes: usize,
) -> Result<Range<usize>, Errno> {
    let bytes = bytes.next_multiple_of(PAGE);
    let allowed = reached.end.saturating_sub(REACH)..(reached.start + REACH).saturating_sub(bytes);
    let below = (0..20).map(|step| object_start.saturating_sub(bytes + (PAGE << step)));
    let steps = (1..128).map(|step| step << 24);
    let far = steps
        .clone()
        .map(|step| allowed.start + step)
        .chain(steps.map(|step| allowed.end.saturating_sub(step)));
    for hint in below.chain(far).map(|hint| hint / PAGE * PAGE) {
        // SAFETY: with no MAP_FIXED, nothing that is mapped is replaced.
        unsafe {
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            let start =
                mm::mmap_anonymous(hint as *mut c_void, bytes, protection, MapFlags::PRIVATE)?;
            if allowed.contains(&start.addr()) {
                return Ok(start.addr()..start.addr() + bytes);
            }
            mm::munmap(start, bytes)?;
        }
    }
    Err(Errno::NOMEM)
}
