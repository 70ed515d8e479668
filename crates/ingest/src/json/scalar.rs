//! A value that one tool writes as a number and another as a string.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::number;

#[derive(Clone, Copy, Deserialize)]
pub struct Scalar<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> Scalar<'a> {
    pub fn text(self) -> Cow<'a, str> {
        let raw = self.0.get();
        match raw
            .strip_prefix('"')
            .and_then(|rest| rest.strip_suffix('"'))
        {
            Some(inner) if inner.contains('\\') => {
                serde_json::from_str(raw).map_or(inner.into(), Cow::Owned)
            }
            inner => inner.unwrap_or(raw).into(),
        }
    }

    /// Returns the text of an id. The number `5.0` gives `5`, while a string stays as it is.
    pub fn id(self) -> Cow<'a, str> {
        let raw = self.0.get();
        if raw.starts_with('"') {
            return self.text();
        }
        let is_float = raw.bytes().any(|byte| !byte.is_ascii_digit());
        let integer = is_float.then(|| number::parse::<i128>(raw)).flatten();
        integer.map_or(raw.into(), |integer| integer.to_string().into())
    }

    pub fn parse<T: std::str::FromStr>(self) -> Option<T> {
        number::parse(&self.text())
    }

    /// Reads a time in microseconds, and returns it in nanoseconds.
    pub fn nanos(self) -> Option<i64> {
        micros_to_nanos(self.text().trim())
    }
}

fn micros_to_nanos(text: &str) -> Option<i64> {
    number::scaled(text, 3)?.value.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn microseconds_keep_every_nanosecond() {
        for (text, nanos) in [
            ("1712867402348628.123", Some(1_712_867_402_348_628_123)),
            ("1.712867402348628123e+15", Some(1_712_867_402_348_628_123)),
            ("7", Some(7000)),
            ("-0.5", Some(-500)),
            ("2.2999999999999998", Some(2300)),
            ("1e-9", Some(0)),
            ("1e30", None),
            ("", None),
            ("1x", None),
        ] {
            assert_eq!(micros_to_nanos(text), nanos, "{text}");
        }
    }
}
