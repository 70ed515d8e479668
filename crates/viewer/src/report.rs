//! The HTML report: the page with its answers built in, as one file. It has the overview, the flame
//! graphs and a coarse timeline.

use anyhow::Result;
use serde_json::{Value, json};

use crate::picture::{self, Grid, Wanted};
use crate::time::Window;
use crate::{Index, page};

const MAX_LANES: usize = 200;
const MAX_LEVELS: u32 = 24;
const MIN_PIXELS: u32 = 256;
const MAX_PIXELS: u32 = 1 << 15;
/// The report should stay small enough to attach to a ticket.
const MAX_PICTURE_BYTES: usize = 3 << 20;

pub fn render(index: &Index, title: &str) -> Result<String> {
    let mut overview: Value = serde_json::from_slice(&index.overview_json()?)?;
    let kept = choose_lanes(index, &overview["why"]);
    let levels_of = |lane: &usize| index.lanes[*lane].levels;
    let deeper: u32 = kept
        .iter()
        .map(|lane| levels_of(lane).saturating_sub(MAX_LEVELS))
        .sum();
    overview["left_out"] = json!({"lanes": index.lanes.len() - kept.len(), "levels": deeper});
    let lanes = kept.iter().map(|lane| {
        let mut json = overview["lanes"][lane].take();
        json["levels"] = levels_of(lane).min(MAX_LEVELS).into();
        json
    });
    overview["lanes"] = lanes.collect();

    let window = Window {
        from_ns: overview["start_ns"].as_i64().unwrap_or(0),
        to_ns: overview["end_ns"].as_i64().unwrap_or(0),
    };
    let picture = finest_picture(index, &kept, window)?;
    let flames = String::from_utf8(index.flames_json()?)?;
    let title = json!(title);
    Ok(page::render(Some(&format!(
        r#"{{"title":{title},"overview":{overview},"flames":{flames},"picture":{picture}}}"#
    ))))
}

/// Doubles the resolution for as long as the picture's JSON fits.
fn finest_picture(index: &Index, lanes: &[usize], window: Window) -> Result<String> {
    let wanted: Vec<_> = lanes
        .iter()
        .map(|&lane| Wanted {
            lane,
            levels: 0..MAX_LEVELS,
        })
        .collect();
    let draw = |pixels| -> Result<_> {
        let mut picture = picture::draw(index, &wanted, Grid::covering(window, pixels))?;
        picture.renumber_lanes(|lane| lanes.partition_point(|other| *other < lane));
        Ok(serde_json::to_string(&picture)?)
    };
    let mut pixels = MIN_PIXELS;
    let mut picture = draw(pixels)?;
    while pixels < MAX_PIXELS {
        pixels *= 2;
        let finer = draw(pixels)?;
        if finer.len() > MAX_PICTURE_BYTES {
            break;
        }
        picture = finer;
    }
    Ok(picture)
}

/// Returns lane numbers in order. The processes that the overview names have theirs chosen first.
fn choose_lanes(index: &Index, why: &Value) -> Vec<usize> {
    let list = |name| why[name].as_array().into_iter().flatten();
    let straggler = list("ranks").filter(|rank| rank["rank"] == why["straggler"]["rank"]);
    let named = straggler.chain(list("devices")).chain(list("hosts"));
    let named: Vec<_> = named.map(|entry| &entry["process"]).collect();
    let mut lanes: Vec<_> = (0..index.lanes.len()).collect();
    lanes.sort_by_cached_key(|lane| {
        named
            .iter()
            .position(|process| **process == index.lanes[*lane].process.0)
            .unwrap_or(usize::MAX)
    });
    lanes.truncate(MAX_LANES);
    lanes.sort_unstable();
    lanes
}
