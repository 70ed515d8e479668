//! Encodes a call's arguments for `--args`. Every pointer is checked before it is followed.

use std::ffi::c_char;

use lanescope_format::record::Text;
use lanescope_format::record::arguments::{Item, MAX_BYTES, Role};

use crate::core::peek;

const MAX_ELEMENTS: usize = 32;
const MAX_TEXT_BYTES: usize = 1024;
/// This much is kept free for the last items: an [`Item::More`] and the result.
const RESERVED_BYTES: usize = 128;

pub struct Arguments {
    bytes: [u8; MAX_BYTES],
    len: usize,
    limit: usize,
    /// Whether an item of the argument at hand did not fit.
    is_full: bool,
}

/// A type whose values can be encoded as arguments.
pub trait Describe: Copy {
    /// Whether it is one number, which is worth noting even before a call fills it in.
    const IS_SCALAR: bool = true;

    fn describe(&self, out: &mut Arguments);

    fn describe_array(values: &[Self], out: &mut Arguments) {
        out.list(values, values.len());
    }
}

/// A parameter that says how many elements an array has.
pub trait Length {
    fn length(self) -> usize;
}

impl Arguments {
    pub fn new() -> Self {
        Self {
            bytes: [0; _],
            len: 0,
            limit: MAX_BYTES - RESERVED_BYTES,
            is_full: false,
        }
    }

    pub fn as_text(&self) -> Text<'_> {
        Text(&self.bytes[..self.len])
    }

    pub fn push(&mut self, item: Item) {
        match self
            .bytes
            .get_mut(self.len..self.limit)
            .and_then(|room| item.encode(room))
        {
            Some(len) => self.len += len,
            None => self.is_full = true,
        }
    }

    /// Adds an argument whole if it fits. Otherwise it adds the label and [`Item::More`], or at
    /// worst nothing.
    #[inline(never)]
    fn argument(&mut self, role: Role, name: &str, describe: &dyn Fn(&mut Self)) {
        let start = self.len;
        for describe in [describe, &|out| out.push(Item::More)] {
            self.push(Item::Label(role, name.into()));
            describe(self);
            if !std::mem::take(&mut self.is_full) {
                return;
            }
            self.len = start;
        }
    }

    /// Adds a parameter's own value.
    #[inline(never)]
    pub fn own<T: Describe>(&mut self, name: &str, value: T) {
        self.argument(Role::Own, name, &|out| value.describe(out));
    }

    #[inline(never)]
    pub fn field<T: Describe>(&mut self, name: &str, value: &T) {
        self.push(Item::Label(Role::Own, name.trim_end_matches('_').into()));
        value.describe(self);
    }

    pub fn result(&mut self, value: Item) {
        self.limit = MAX_BYTES;
        self.argument(Role::Result, "result", &|out| out.push(value));
    }

    fn follow<T: Describe>(
        &mut self,
        role: Role,
        name: &str,
        pointer: *const T,
        length: Option<usize>,
    ) {
        if pointer.is_null() || length == Some(0) {
            return;
        }
        self.argument(role, name, &|out| {
            let described = match length {
                Some(length) => peek::slice(pointer, length.min(MAX_ELEMENTS))
                    .map(|head| out.list(head, length)),
                None => peek::value(pointer).map(|value| value.describe(out)),
            };
            described.unwrap_or_else(|| out.push(Item::Unreadable));
        });
    }

    /// Adds what a pointer leads to: one value, or an array of `length`.
    #[inline(never)]
    pub fn target<T: Describe>(&mut self, name: &str, pointer: *const T, length: Option<usize>) {
        self.follow(Role::Target, name, pointer, length);
    }

    /// Adds the value that an output has before the call, if that is a single number.
    #[inline(never)]
    pub fn before<T: Describe>(&mut self, name: &str, pointer: *const T) {
        if T::IS_SCALAR {
            self.follow(Role::Before, name, pointer, None);
        }
    }

    pub fn output_text(&mut self, name: &str, pointer: *const c_char) {
        if !pointer.is_null() {
            self.argument(Role::Target, name, &|out| out.text(pointer));
        }
    }

    fn text(&mut self, pointer: *const c_char) {
        match peek::text(pointer, MAX_TEXT_BYTES + 1) {
            Some(text) if text.len() > MAX_TEXT_BYTES => {
                self.push(Item::Text(Text(
                    &[&text[..MAX_TEXT_BYTES], b"..."].concat(),
                )));
            }
            Some(text) => self.push(Item::Text(Text(text))),
            None => self.push(Item::Address(pointer.addr() as u64)),
        }
    }

    fn list<T: Describe>(&mut self, head: &[T], length: usize) {
        self.push(Item::List);
        head.iter()
            .take(MAX_ELEMENTS)
            .for_each(|value| value.describe(self));
        if length > MAX_ELEMENTS {
            self.push(Item::More);
        }
        self.push(Item::End);
    }
}

macro_rules! describe_numbers {
    ($($item:ident: $($type:ty),*;)*) => {$($(
        impl Describe for $type {
            fn describe(&self, out: &mut Arguments) {
                out.push(Item::$item(*self as _));
            }
        }
    )*)*};
}

describe_numbers! {
    Unsigned: u16, u32, u64, usize;
    Signed: i16, i32, i64, isize;
    Real: f32, f64;
}

/// An array of `u8` is an id or a blob.
impl Describe for u8 {
    fn describe(&self, out: &mut Arguments) {
        out.push(Item::Unsigned((*self).into()));
    }

    fn describe_array(values: &[Self], out: &mut Arguments) {
        out.push(Item::Bytes(Text(values)));
    }
}

/// An array of `i8` is a name.
impl Describe for i8 {
    fn describe(&self, out: &mut Arguments) {
        out.push(Item::Signed((*self).into()));
    }

    fn describe_array(values: &[Self], out: &mut Arguments) {
        let text: Vec<_> = values
            .iter()
            .map(|byte| *byte as u8)
            .take_while(|byte| *byte != 0)
            .collect();
        out.push(Item::Text(Text(&text)));
    }
}

impl<T: Describe, const N: usize> Describe for [T; N] {
    fn describe(&self, out: &mut Arguments) {
        T::describe_array(self, out);
    }
}

impl<T: 'static> Describe for *const T {
    fn describe(&self, out: &mut Arguments) {
        if std::any::TypeId::of::<T>() == std::any::TypeId::of::<i8>() {
            out.text(self.cast());
        } else {
            out.push(Item::Address(self.addr() as u64));
        }
    }
}

impl<T> Describe for *mut T {
    fn describe(&self, out: &mut Arguments) {
        out.push(Item::Address(self.addr() as u64));
    }
}

macro_rules! lengths {
    ($($type:ty),*) => {$(
        impl Length for $type {
            fn length(self) -> usize {
                self as usize
            }
        }

        impl Length for *mut $type {
            fn length(self) -> usize {
                peek::value(self).map_or(0, Length::length)
            }
        }
    )*};
}

/// The pair is the room in a list, and the place where the call says how many items there are. If
/// it is not asked to say, only one item is sure.
impl Length for (u32, *mut u32) {
    fn length(self) -> usize {
        peek::value(self.1).unwrap_or(1).min(self.0) as usize
    }
}

lengths!(i32, u32, u64, usize);
