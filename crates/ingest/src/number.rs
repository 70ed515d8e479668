//! Parses numbers as tools, pandas and spreadsheets write them.
//!
//! All arithmetic is on the digits, since a double would round a time since the epoch to a quarter
//! of a microsecond.

use std::str::FromStr;

/// A decimal number after it was multiplied by a power of ten.
pub struct Scaled {
    /// The nearest integer.
    pub value: i128,
    /// Whether nothing was rounded away.
    pub is_exact: bool,
}

/// Reads text such as `-12.5` or `1.7e+15`, and multiplies it by ten to the power of `shift`.
#[inline]
pub fn scaled(text: &str, shift: u32) -> Option<Scaled> {
    // Most numbers are plain digits, and this path is several times as fast.
    if let Ok(value) = text.parse::<i64>() {
        return Some(Scaled {
            value: i128::from(value) * 10_i128.pow(shift),
            is_exact: true,
        });
    }
    let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits = whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits.clone().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let Ok(kept) = usize::try_from(
        whole.len() as i64 + i64::from(shift) + i64::from(exponent.parse::<i16>().ok()?),
    ) else {
        return Some(Scaled {
            value: 0,
            is_exact: digits.all(|digit| digit == b'0'),
        });
    };
    let mut next_digit = || digits.next().map_or(0, |digit| u64::from(digit - b'0'));
    let value = (0..kept).try_fold(0_u64, |value, _| {
        value.checked_mul(10)?.checked_add(next_digit())
    })?;
    let first_dropped = next_digit();
    Some(Scaled {
        value: sign * (i128::from(value) + i128::from(first_dropped >= 5)),
        is_exact: first_dropped == 0 && digits.all(|digit| digit == b'0'),
    })
}

/// Parses a number. An integer may be written as `5.0` or `5e0`, as pandas does in a column that
/// has gaps.
pub fn parse<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    text.parse().ok().or_else(|| {
        scaled(text, 0)
            .filter(|number| number.is_exact)?
            .value
            .to_string()
            .parse()
            .ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integer_may_be_written_as_a_float_if_nothing_is_lost() {
        for (text, expected) in [
            (" 5 ", Some(5)),
            ("5.0", Some(5)),
            ("1.25e+2", Some(125)),
            ("18446744073709551615.0", Some(u64::MAX)),
            ("5.5", None),
            ("5.001", None),
            ("1e-9", None),
            ("-1.0", None),
            ("five", None),
        ] {
            assert_eq!(parse::<u64>(text), expected, "{text}");
        }
    }
}
