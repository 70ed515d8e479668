//! A wrapper for every function of the dispatch table, and the few constants that the agent needs.

use std::ffi::{c_char, c_void};

use lanescope_format::record::arguments::Item;

use crate::sources::shared::api::arguments::{Arguments, Describe};
use crate::sources::shared::api::{Function, Outcome, wrap};

include!("generated.rs");

pub const SUCCESS: i32 = 0;
pub const PROFILING_INFO_NOT_AVAILABLE: i32 = -7;
pub const INVALID_VALUE: i32 = -30;
const INVALID_OPERATION: i32 = -59;

/// Any of OpenCL's objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);
}

impl Describe for Handle {
    fn describe(&self, out: &mut Arguments) {
        out.push(Item::Address(self.0 as u64));
    }
}

/// A type that OpenCL's functions return.
pub trait Returned: Copy {
    /// The result of a function that the loader lacks.
    const MISSING: Self;

    fn outcome(self, type_name: &str) -> Outcome;

    fn is_success(self) -> bool {
        self.outcome("").1
    }
}

impl Returned for i32 {
    const MISSING: Self = INVALID_OPERATION;

    fn outcome(self, _: &str) -> Outcome {
        macro_rules! name_of {
            ($($code:literal => $name:ident,)*) => { match self { $($code => stringify!($name),)* _ => "" } };
        }
        (
            Some(Item::Status {
                code: self.into(),
                name: each_status!(name_of).into(),
            }),
            self == SUCCESS,
        )
    }
}

impl Returned for Handle {
    const MISSING: Self = Self::NULL;

    fn outcome(self, _: &str) -> Outcome {
        (Some(Item::Address(self.0 as u64)), self != Self::NULL)
    }
}

impl Returned for *mut c_void {
    const MISSING: Self = std::ptr::null_mut();

    fn outcome(self, type_name: &str) -> Outcome {
        Handle(self.addr()).outcome(type_name)
    }
}

impl Returned for () {
    const MISSING: Self = ();

    fn outcome(self, _: &str) -> Outcome {
        (None, true)
    }
}

macro_rules! wrap_functions {
    ($($slot:literal $name:ident $parameters:tt -> $result:ty;)*) => {
        $(wrap!($name $parameters -> $result);)*

        /// Visits each function's slot, name, state and wrapper.
        pub fn each_slot(visit: &mut dyn FnMut(usize, &str, &Function, *const ())) {
            $(visit($slot, stringify!($name), &$name::FUNCTION, $name::wrapper as *const ());)*
        }
    };
}

each_function!(wrap_functions);

/// Gets a value of fixed size from one of the functions that end in `Info`.
pub fn info<T: Default>(get: impl FnOnce(usize, *mut c_void, *mut usize) -> i32) -> Option<T> {
    let mut value = T::default();
    (get(
        size_of::<T>(),
        (&raw mut value).cast(),
        std::ptr::null_mut(),
    ) == SUCCESS)
        .then_some(value)
}

/// Gets a string from one of the functions that end in `Info`, with its final NUL.
pub fn text_info(get: impl Fn(usize, *mut c_void, *mut usize) -> i32) -> Option<Vec<u8>> {
    let mut len = 0;
    let mut text = (get(0, std::ptr::null_mut(), &mut len) == SUCCESS).then(|| vec![0_u8; len])?;
    (get(len, text.as_mut_ptr().cast(), std::ptr::null_mut()) == SUCCESS).then_some(text)
}

/// Answers a question as the functions that end in `Info` do.
///
/// # Safety
/// `room` must be null or have `size` bytes, and `size_out` must be null or writable.
pub unsafe fn answer<T>(values: &[T], size: usize, room: *mut c_void, size_out: *mut usize) -> i32 {
    if !room.is_null() && size < size_of_val(values) {
        return INVALID_VALUE;
    }
    // SAFETY: `room` has been checked to be large enough, and neither pointer is used if it is
    // null.
    unsafe {
        if !room.is_null() {
            room.copy_from(values.as_ptr().cast(), size_of_val(values));
        }
        if let Some(size_out) = size_out.as_mut() {
            *size_out = size_of_val(values);
        }
    }
    SUCCESS
}
