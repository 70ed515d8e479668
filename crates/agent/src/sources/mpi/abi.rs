//! What differs between the two families of MPI libraries, and the functions that the agent calls
//! itself.

use std::ffi::{CStr, c_int};

use crate::hook::objects::Object;

/// A communicator, datatype, group or request: a pointer in Open MPI, and an `int` in MPICH.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(usize);

/// Room for either family's `MPI_Status`.
pub type StatusRoom = [u64; 3];

/// `MPI_UNDEFINED`, which is the same in both families.
const UNDEFINED: c_int = -32766;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    /// MPICH, and its relatives Intel MPI, Cray MPICH and MVAPICH.
    Mpich,
}

pub struct Status {
    pub source: c_int,
    pub tag: c_int,
    pub bytes: u64,
    pub cancelled: bool,
}

impl Family {
    pub fn of(library: &Object) -> Option<Self> {
        let has = |name| library.export(name).is_some();
        has(c"ompi_mpi_comm_world")
            .then_some(Self::OpenMpi)
            .or(has(c"MPIR_Dup_fn").then_some(Self::Mpich))
    }

    fn pick<T>(self, open_mpi: T, mpich: T) -> T {
        if self == Self::OpenMpi {
            open_mpi
        } else {
            mpich
        }
    }

    /// `MPI_PROC_NULL`.
    pub fn no_process(self) -> c_int {
        self.pick(-2, -1)
    }

    /// `MPI_ROOT`, which the root of a collective on an intercommunicator passes.
    pub fn root(self) -> c_int {
        self.pick(-4, -3)
    }

    /// `MPI_IN_PLACE`.
    pub fn in_place(self) -> usize {
        self.pick(1, usize::MAX)
    }

    /// `MPI_STATUS_IGNORE`, which is also `MPI_STATUSES_IGNORE`.
    pub fn ignored_status(self) -> usize {
        self.pick(0, 1)
    }

    /// Reads a handle that was passed by value. The upper half of a register that holds an `int` is
    /// arbitrary.
    pub fn handle(self, argument: usize) -> Handle {
        Handle(self.pick(argument, argument as u32 as usize))
    }

    /// # Safety
    /// There must be an array of handles at `array`, with one at `index`.
    pub unsafe fn handle_at(self, array: usize, index: usize) -> Handle {
        // SAFETY: the array has a handle at `index`.
        Handle(unsafe {
            match self {
                Self::OpenMpi => *(array as *const usize).add(index),
                Self::Mpich => *(array as *const u32).add(index) as usize,
            }
        })
    }

    /// # Safety
    /// There must be an array of statuses at `array`, with one at `index`.
    pub unsafe fn status_at(self, array: usize, index: usize) -> Status {
        // SAFETY: the array has a status at `index`, and the layouts are part of each family's ABI.
        unsafe {
            if self == Self::OpenMpi {
                let [source, tag, _error, cancelled, low, high] =
                    *(array as *const [c_int; 6]).add(index);
                Status {
                    source,
                    tag,
                    bytes: join(high as u32, low),
                    cancelled: cancelled != 0,
                }
            } else {
                let [low, high, source, tag, _error] = *(array as *const [c_int; 5]).add(index);
                Status {
                    source,
                    tag,
                    bytes: join(high as u32 >> 1, low),
                    cancelled: high & 1 != 0,
                }
            }
        }
    }
}

fn join(high: u32, low: c_int) -> u64 {
    u64::from(high) << 32 | u64::from(low as u32)
}

type Query = unsafe extern "C" fn(Handle, *mut u64) -> c_int;

/// The functions of the MPI library that the agent calls itself.
///
/// The queries need handles that a call has just accepted, since a bad one would run the program's
/// error handler.
pub struct Library {
    pub family: Family,
    is_initialized: unsafe extern "C" fn(*mut c_int) -> c_int,
    from_fortran: Option<unsafe extern "C" fn(c_int) -> Handle>,
    type_size: Query,
    rank: Query,
    is_inter: Query,
    group: Query,
    remote_group: Query,
    group_size: Query,
    free_group: unsafe extern "C" fn(*mut Handle) -> c_int,
    translate: unsafe extern "C" fn(Handle, c_int, *const c_int, Handle, *mut c_int) -> c_int,
}

impl Library {
    pub fn load(library: &Object, family: Family) -> Option<Self> {
        /// # Safety
        /// `T` must be the type of the function that is exported as `name`.
        unsafe fn find<T>(library: &Object, name: &CStr) -> Option<T> {
            // SAFETY: the caller gives the function's type.
            library
                .export(name)
                .map(|function| unsafe { std::mem::transmute_copy(&function) })
        }
        // SAFETY: the types are the standard's, with room for either family's handles.
        unsafe {
            Some(Self {
                family,
                is_initialized: find(library, c"PMPI_Initialized")?,
                from_fortran: family.pick(find(library, c"PMPI_Comm_f2c"), None),
                type_size: find(library, c"PMPI_Type_size_x")?,
                rank: find(library, c"PMPI_Comm_rank")?,
                is_inter: find(library, c"PMPI_Comm_test_inter")?,
                group: find(library, c"PMPI_Comm_group")?,
                remote_group: find(library, c"PMPI_Comm_remote_group")?,
                group_size: find(library, c"PMPI_Group_size")?,
                free_group: find(library, c"PMPI_Group_free")?,
                translate: find(library, c"PMPI_Group_translate_ranks")?,
            })
        }
    }

    /// Returns an address within the library's code.
    pub fn some_address(&self) -> *const std::ffi::c_void {
        self.translate as *const _
    }

    fn ask(query: Query, handle: Handle) -> Option<u64> {
        let mut answer = 0;
        // SAFETY: no answer is wider than this, and a narrower one fills its low half.
        (unsafe { query(handle, &mut answer) } == 0).then_some(answer)
    }

    /// Returns `MPI_COMM_WORLD` and `MPI_COMM_SELF`, which a program that uses only sessions does
    /// not have.
    pub fn predefined(&self) -> Option<[Handle; 2]> {
        let mut is_initialized = 0;
        // SAFETY: `MPI_Initialized` may be called at any time. Open MPI's symbol for a communicator
        // may have been copied into the program, so it goes by its Fortran number.
        unsafe {
            (self.is_initialized)(&mut is_initialized);
            (is_initialized != 0).then(|| {
                [0, 1].map(|number| {
                    self.from_fortran
                        .map_or(Handle(0x4400_0000 + number as usize), |convert| {
                            convert(number)
                        })
                })
            })
        }
    }

    /// Returns `MPI_COMM_NULL`, which the ranks that are left out of a new communicator get.
    pub fn no_communicator(&self) -> Handle {
        // SAFETY: the library is initialised, and this is the handle's Fortran number.
        self.from_fortran
            .map_or(Handle(0x0400_0000), |from_fortran| unsafe {
                from_fortran(2)
            })
    }

    pub fn bytes(&self, count: u64, datatype: Handle) -> u64 {
        if count == 0 {
            0
        } else {
            count.saturating_mul(Self::ask(self.type_size, datatype).unwrap_or(0))
        }
    }

    pub fn rank(&self, communicator: Handle) -> Option<usize> {
        Self::ask(self.rank, communicator).map(|rank| rank as usize)
    }

    /// Returns the ranks in `world` of the local group, and of the remote group if there is one. A
    /// process from another job is `u32::MAX`.
    pub fn members(
        &self,
        communicator: Handle,
        world: Handle,
    ) -> Option<(Vec<u32>, Option<Vec<u32>>)> {
        let with_group = |query, communicator, work: &dyn Fn(Handle) -> Option<Vec<u32>>| {
            let mut group = Handle(Self::ask(query, communicator)? as usize);
            let result = work(group);
            // SAFETY: the group is the agent's own.
            unsafe { (self.free_group)(&mut group) };
            result
        };
        let in_world = |group| {
            with_group(self.group, world, &|world| {
                let own: Vec<_> = (0..Self::ask(self.group_size, group)? as c_int).collect();
                let mut ranks = vec![UNDEFINED; own.len()];
                // SAFETY: both arrays have the length that is given.
                unsafe {
                    (self.translate)(
                        group,
                        own.len() as c_int,
                        own.as_ptr(),
                        world,
                        ranks.as_mut_ptr(),
                    )
                };
                Some(
                    ranks
                        .into_iter()
                        .map(|rank| u32::try_from(rank).unwrap_or(u32::MAX))
                        .collect(),
                )
            })
        };
        let is_inter = Self::ask(self.is_inter, communicator)? != 0;
        let remote = is_inter.then(|| with_group(self.remote_group, communicator, &in_world));
        Some((
            with_group(self.group, communicator, &in_world)?,
            remote.flatten(),
        ))
    }
}
