//! The page with its answers built in, as one file: the overview, the flame graphs and a coarse timeline.

use std::io;

use serde_json::{Value, json};

use crate::picture::{self, Window};
use crate::{Index, page};

const MAX_LANES: usize = 200;
const MAX_LEVELS: u32 = 24;
const MAX_PIXELS: u32 = 1 << 15;
const MIN_PIXELS: u32 = 256;
const MAX_PICTURE_BYTES: usize = 3 << 20;

pub fn render(index: &Index, title: &str) -> io::Result<String> {
    let mut overview: Value = serde_json::from_slice(&index.overview()?)?;
    let [from_ns, to_ns] = ["start_ns", "end_ns"].map(|name| overview[name].as_i64().unwrap_or(0));
    let kept = choose_lanes(index, &overview["why"]);
    let deeper: u32 = kept
        .iter()
        .map(|lane| index.lanes()[*lane].levels.saturating_sub(MAX_LEVELS))
        .sum();
    overview["left_out"] = json!({"lanes": index.lanes().len() - kept.len(), "levels": deeper});
    let lanes = kept.iter().map(|lane| {
        let mut json = overview["lanes"][lane].take();
        json["levels"] = index.lanes()[*lane].levels.min(MAX_LEVELS).into();
        json
    });
    overview["lanes"] = lanes.collect();
    let wanted: Vec<_> = kept.iter().map(|lane| (*lane, 0..MAX_LEVELS)).collect();
    let draw = |pixels| -> io::Result<_> {
        let mut picture = picture::draw(index, &wanted, Window::covering(from_ns, to_ns, pixels))?;
        picture.renumber(|lane| kept.partition_point(|other| *other < lane));
        Ok(serde_json::to_string(&picture)?)
    };
    // As fine as fits in a ticket.
    let (mut pixels, mut picture) = (MIN_PIXELS, draw(MIN_PIXELS)?);
    while pixels < MAX_PIXELS
        && let Some(finer) =
            Some(draw(2 * pixels)?).filter(|finer| finer.len() <= MAX_PICTURE_BYTES)
    {
        (pixels, picture) = (2 * pixels, finer);
    }
    let (title, flames) = (
        json!(title),
        String::from_utf8_lossy(&index.flames()?).into_owned(),
    );
    Ok(page::render(Some(&format!(
        r#"{{"title":{title},"overview":{overview},"flames":{flames},"picture":{picture}}}"#
    ))))
}

/// In order. Those of the processes that the overview speaks of are sure of a place.
fn choose_lanes(index: &Index, why: &Value) -> Vec<usize> {
    let list = |name| why[name].as_array().into_iter().flatten();
    let straggler = list("ranks").filter(|it| it["rank"] == why["straggler"]["rank"]);
    let named: Vec<_> = straggler
        .chain(list("devices"))
        .chain(list("hosts"))
        .map(|it| &it["process"])
        .collect();
    let mut lanes: Vec<_> = (0..index.lanes().len()).collect();
    lanes.sort_by_cached_key(|lane| {
        named
            .iter()
            .position(|process| **process == index.lanes()[*lane].process.0)
            .unwrap_or(usize::MAX)
    });
    lanes.truncate(MAX_LANES);
    lanes.sort_unstable();
    lanes
}
