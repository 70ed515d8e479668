//! A call's arguments, from the binary form that `--args` records.

use lanescope_format::record::arguments::Item;
pub use lanescope_format::record::arguments::Role;
use serde_json::Value as Json;

use crate::table::Arguments;
use crate::text;

const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub role: Role,
    pub name: String,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number(serde_json::Number),
    Address(u64),
    Text(String),
    /// Bytes in hex, or a remark such as `(unreadable)`.
    Word(String),
    /// The name is empty if it is not known.
    Status {
        code: i64,
        name: String,
    },
    Fields(Vec<Argument>),
    List(Vec<Value>),
}

/// Decodes the arguments for as far as the bytes make sense.
pub fn decode(bytes: &[u8]) -> Vec<Argument> {
    fields(&mut Item::decode_all(bytes), 0)
}

fn fields<'a>(items: &mut impl Iterator<Item = Item<'a>>, depth: usize) -> Vec<Argument> {
    let next = || {
        let Item::Label(role, name) = items.next()? else {
            return None;
        };
        Some(Argument {
            role,
            name: text::from_bytes(name.0),
            value: value(items, depth)?,
        })
    };
    std::iter::from_fn(next).collect()
}

fn value<'a>(items: &mut impl Iterator<Item = Item<'a>>, depth: usize) -> Option<Value> {
    Some(match items.next().filter(|_| depth < MAX_DEPTH)? {
        Item::Unsigned(number) => Value::Number(number.into()),
        Item::Signed(number) => Value::Number(number.into()),
        Item::Real(number) => serde_json::Number::from_f64(number)
            .map_or_else(|| Value::Word(number.to_string()), Value::Number),
        Item::Address(address) => Value::Address(address),
        Item::Text(bytes) => Value::Text(text::from_bytes(bytes.0)),
        Item::Bytes(bytes) => {
            Value::Word(bytes.0.iter().map(|byte| format!("{byte:02x}")).collect())
        }
        Item::Status { code, name } => Value::Status {
            code,
            name: text::from_bytes(name.0),
        },
        Item::Unreadable => Value::Word("(unreadable)".into()),
        Item::More => Value::Word("...".into()),
        Item::Fields => Value::Fields(fields(items, depth + 1)),
        Item::List => Value::List(std::iter::from_fn(|| value(items, depth + 1)).collect()),
        Item::End | Item::Label(..) => return None,
    })
}

/// What a parameter `p` points to has the key `*p`, and an output replaces the input of the same key.
pub fn to_json(bytes: &[u8]) -> Arguments {
    object(decode(bytes))
}

fn object(arguments: Vec<Argument>) -> Arguments {
    let entry = |Argument { role, name, value }| match role {
        Role::Own | Role::Result => Some((name, json(value))),
        Role::Target => Some((format!("*{name}"), json(value))),
        Role::Before => None,
    };
    arguments.into_iter().filter_map(entry).collect()
}

fn json(value: Value) -> Json {
    match value {
        Value::Number(number) => number.into(),
        Value::Address(address) => format!("{address:#x}").into(),
        Value::Status { code, name } if name.is_empty() => code.into(),
        Value::Text(text) | Value::Word(text) | Value::Status { name: text, .. } => text.into(),
        Value::Fields(fields) => object(fields).into(),
        Value::List(values) => values.into_iter().map(json).collect(),
    }
}
