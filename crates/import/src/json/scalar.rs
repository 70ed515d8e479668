//! A value that one tool writes as a number and another as a string.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Clone, Copy, Deserialize)]
pub struct Scalar<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> Scalar<'a> {
    pub fn text(self) -> Cow<'a, str> {
        let raw = self.0.get();
        match raw.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(inner) if inner.contains('\\') => serde_json::from_str(raw).map_or(inner.into(), Cow::Owned),
            inner => inner.unwrap_or(raw).into(),
        }
    }

    pub fn parse<T: std::str::FromStr>(self) -> Option<T> {
        self.text().trim().parse().ok()
    }

    /// Of microseconds. A double would round an epoch to a quarter of one.
    pub fn nanos(self) -> Option<i64> {
        micros_to_nanos(self.text().trim())
    }
}

fn micros_to_nanos(text: &str) -> Option<i64> {
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits = whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let Ok(kept) = usize::try_from(whole.len() as i64 + 3 + i64::from(exponent.parse::<i16>().ok()?)) else {
        return Some(0);
    };
    let mut next_digit = || digits.next().map_or(0, |digit| i64::from(digit - b'0'));
    let nanos = (0..kept).try_fold(0_i64, |nanos, _| nanos.checked_mul(10)?.checked_add(next_digit()))?;
    Some(sign * nanos.checked_add((next_digit() >= 5).into())?)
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
