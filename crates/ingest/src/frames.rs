//! Parses Python frames, which other tools write as one string.

use lanescope_knowledge::ownership::is_python_library;
use lanescope_model::Site;

pub fn site(name: &str, file: &str, line: Option<u32>) -> Site {
    Site {
        file: Some(file.into()),
        line,
        is_library: is_python_library(file),
        ..Site::named(name)
    }
}

/// Parses Kineto's `file(line): name` or viztracer's `name (file:line)`.
pub fn parse(text: &str) -> Option<Site> {
    let kineto = || {
        let (place, name) = text.split_once("): ")?;
        let (file, line) = place.rsplit_once('(')?;
        Some(site(name, file, Some(line.parse().ok()?)))
    };
    let viztracer = || {
        let (name, place) = text.strip_suffix(')')?.split_once(" (")?;
        let (file, line) = place.rsplit_once(':')?;
        Some(site(name, file, Some(line.parse().ok()?)))
    };
    kineto().or_else(viztracer)
}

/// Returns the first frame of the user's in a stack that starts with its innermost, or else the
/// first frame.
pub fn innermost(stack: &str) -> Option<Site> {
    let frames = || stack.split(';').filter_map(parse);
    frames()
        .find(|frame| !frame.is_library)
        .or_else(|| frames().next())
}

/// Drops the object's address from a built-in method's name. It would make each call a function of
/// its own.
pub fn without_address(name: &str) -> Site {
    match name.rsplit_once(" at 0x") {
        Some((start, _)) if name.starts_with('<') => Site {
            is_library: true,
            ..Site::named(&format!("{start}>"))
        },
        _ => Site {
            is_library: name.starts_with('<'),
            ..Site::named(name)
        },
    }
}
