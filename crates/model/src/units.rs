//! Numbers as people read and write them.

/// Three significant digits, in the largest unit that keeps the number at 1 or more.
fn scaled(value: f64, units: &[&str]) -> String {
    let mut value = value;
    let mut unit = 0;
    while value.abs() >= 999.5 && unit + 1 < units.len() {
        value = value / 1000.0;
        unit = unit + 1;
    }
    let decimals = if unit == 0 {
        0
    } else {
        usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995)
    };
    format!("{value:.decimals$} {}", units[unit])
}

pub fn duration(nanos: i64) -> String {
    scaled(nanos as f64, &["ns", "µs", "ms", "s"])
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, &["B", "kB", "MB", "GB", "TB"])
}

pub fn count(count: u64) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    groups.join(",")
}

/// As in "1 process" and "2 processes".
pub fn counted(number: u64, one: &str, many: &str) -> String {
    format!("{} {}", count(number), if number == 1 { one } else { many })
}

/// A whole number exactly, and any other to the digits that a reader can use.
pub fn reading(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e15 {
        value.to_string()
    } else {
        format!("{:?}", value as f32)
    }
}

/// A part that is nearly none or nearly all is not rounded to that.
pub fn share(part: i64, whole: i64) -> String {
    match if whole > 0 {
        100.0 * part as f64 / whole as f64
    } else {
        0.0
    } {
        percent if part <= 0 || part >= whole || (1.0..=99.0).contains(&percent) => {
            format!("{percent:.0}%")
        }
        ..0.1 => "<0.1%".into(),
        percent if percent > 99.9 => ">99.9%".into(),
        percent => format!("{percent:.1}%"),
    }
}

/// Nanoseconds, from text such as `1.5s`.
pub fn parse_duration(text: &str) -> Result<i64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number = number
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0);
    let scale = match unit {
        "ns" => Some(1.0),
        "us" | "µs" => Some(1e3),
        "ms" => Some(1e6),
        "s" => Some(1e9),
        "m" | "min" => Some(60e9),
        "h" => Some(3600e9),
        "" if number == Some(0.0) => Some(0.0),
        _ => None,
    };
    let nanos = number
        .zip(scale)
        .map(|(number, scale)| (number * scale).round() as i64);
    nanos.ok_or_else(|| "give a number and a unit (ns, us, ms, s, min or h), as in 1.5s".into())
}

/// Bytes, from text such as `2GB`. A unit with no `B` is a power of two, as it is to `du` and
/// Slurm.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number = number
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0);
    let unit = unit.to_lowercase();
    let scale = ["k", "m", "g", "t"]
        .iter()
        .zip(1..)
        .find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
            "b" => Some(1000_f64.powi(power)),
            "" | "ib" => Some(1024_f64.powi(power)),
            _ => None,
        });
    let bytes = number.zip(scale.or(["", "b"].contains(&&*unit).then_some(1.0)));
    bytes
        .map(|(number, scale)| (number * scale) as u64)
        .ok_or_else(|| "give a number and a unit, as in 500MB or 2GiB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0, 999, 1_000, 9_996, 999_600, 12_340_000, 7_200_000_000_000].map(duration);
        assert_eq!(
            shown,
            [
                "0 ns", "999 ns", "1.00 µs", "10.0 µs", "1.00 ms", "12.3 ms", "7200 s"
            ]
        );
        assert_eq!([0, 999, 1_234_567].map(count), ["0", "999", "1,234,567"]);
    }

    #[test]
    fn only_none_is_0_percent_and_only_all_is_100() {
        let shown = [0, 1, 40, 5_000, 9_960, 9_999, 10_000].map(|part| share(part, 10_000));
        assert_eq!(
            shown,
            ["0%", "<0.1%", "0.4%", "50%", "99.6%", ">99.9%", "100%"]
        );
    }

    #[test]
    fn sizes_are_decimal_or_binary() {
        assert_eq!(
            ["1.5MB", "2 KiB", "1g", "7"].map(|text| parse_bytes(text).unwrap()),
            [1_500_000, 2048, 1 << 30, 7]
        );
        assert!(
            ["MB", "-1MB", "1 parsec"]
                .iter()
                .all(|text| parse_bytes(text).is_err())
        );
    }

    #[test]
    fn a_time_needs_its_unit() {
        assert_eq!(
            ["1.5s", "250 ms", "0", "2min"].map(|text| parse_duration(text).unwrap()),
            [1_500_000_000, 250_000_000, 0, 120_000_000_000]
        );
        for text in ["1.5", "-1s", "s", "1,5s", "nan", "3 days"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
