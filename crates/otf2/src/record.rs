//! A record is a code, a length and its fields. One table gives each its type, its writer and its
//! reader.

use crate::field::{Field, Fixed};

/// A length byte which says that eight more hold the length.
const LONG: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unread {
    UnknownCode,
    Damaged,
}

pub trait Record: Sized {
    /// The codes of the records that are one packed integer, and have no length.
    const BARE: &[u8] = &[];

    fn code(&self) -> u8;
    fn put_fields(&self, out: &mut Vec<u8>);
    /// Decodes a record. Fields that a later version of the format adds are passed over.
    fn from_fields(code: u8, fields: &[u8]) -> Result<Self, Unread>;

    #[inline(always)]
    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.code());
        if Self::BARE.contains(&self.code()) {
            self.put_fields(out);
        } else {
            put_with_length(out, |out| self.put_fields(out));
        }
    }
}

pub(crate) fn put_with_length(out: &mut Vec<u8>, put_fields: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len();
    out.push(LONG);
    put_fields(out);
    match out.len() - at - 1 {
        len if len < LONG.into() => out[at] = len as u8,
        len => drop(out.splice(at + 1..at + 1, (len as u64).to_le_bytes())),
    }
}

/// Returns the fields of the record whose `code` was just taken from `bytes`.
pub(crate) fn take_fields<'a, R: Record>(code: u8, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    if R::BARE.contains(&code) {
        let whole = *bytes;
        u64::take(bytes)?;
        return Some(&whole[..whole.len() - bytes.len()]);
    }
    let len = match u8::take(bytes)? {
        LONG => Fixed::take(bytes)?.0.try_into().ok()?,
        len => usize::from(len),
    };
    bytes.split_off(..len)
}

macro_rules! records {
    (
        $(#[$meta:meta])*
        pub enum $name:ident {
            $($(#[$note:meta])* $code:literal $variant:ident { $($field:ident: $type:ty),* },)*
        }
        $($bare:item)?
    ) => {
        $(#[$meta])*
        pub enum $name {
            $($(#[$note])* $variant { $($field: $type),* },)*
        }

        impl $crate::record::Record for $name {
            $($bare)?

            #[inline(always)]
            fn code(&self) -> u8 {
                match self {
                    $(Self::$variant { .. } => $code,)*
                }
            }

            #[inline(always)]
            fn put_fields(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant { $($field),* } => { $($crate::field::Field::put($field, out);)* })*
                }
            }

            fn from_fields(code: u8, mut fields: &[u8]) -> Result<Self, $crate::record::Unread> {
                use $crate::record::Unread::{Damaged, UnknownCode};
                match code {
                    $($code => Ok(Self::$variant {
                        $($field: $crate::field::Field::take(&mut fields).ok_or(Damaged)?),*
                    }),)*
                    _ => Err(UnknownCode),
                }
            }
        }
    };
}

pub(crate) use records;
