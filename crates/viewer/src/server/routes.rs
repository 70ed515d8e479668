//! What the page can ask. `page/server.js` is the other side.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use lanescope_model::ProcessId;
use lanescope_model::table::TABLES;
use lanescope_store::Trace;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::http::{Request, Response};
use super::{Content, Side};
use crate::find::{self, Goal};
use crate::flames::Flames;
use crate::index::{Index, MAX_TIME_NS};
use crate::picture::{self, Window};
use crate::profile;
use crate::selection::{self, Found};
use crate::sql;

const MAX_PIXELS: u32 = 1 << 14;
const MAX_LEVELS_DRAWN: usize = 1024;

type Answer<T = Response> = Result<T, Response>;

#[derive(Default)]
pub struct Turns {
    /// Held for the requests that may read a whole trace, whose memory would add up.
    long_work: Mutex<()>,
    sql: sql::Runner,
}

fn bad(message: impl ToString) -> Response {
    Response::refusal(400, message)
}

pub fn parameters<T: DeserializeOwned>(request: &Request) -> Answer<T> {
    serde_urlencoded::from_str(&request.query).map_err(bad)
}

fn json(value: &impl Serialize) -> Answer {
    Ok(Response::json(
        serde_json::to_vec(value).map_err(std::io::Error::from)?,
    ))
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
struct Time(i64);

impl TryFrom<i64> for Time {
    type Error = &'static str;

    fn try_from(time_ns: i64) -> Result<Self, Self::Error> {
        (time_ns.unsigned_abs() <= 2 * MAX_TIME_NS as u64)
            .then_some(Self(time_ns))
            .ok_or("a time is out of range")
    }
}

/// Those that are not a search's filter.
#[derive(Deserialize)]
struct Asked {
    #[serde(default)]
    side: usize,
    from: Option<Time>,
    to: Option<Time>,
    pixels: Option<u32>,
    /// As in `3:0-12,4:0-1`: lanes, each with its first level and the one after its last.
    rows: Option<String>,
    process: Option<ProcessId>,
    label: Option<usize>,
    goal: Option<String>,
    at_lane: Option<usize>,
    at_level: Option<u32>,
    at: Option<Time>,
    reach: Option<Time>,
}

fn needed<T>(value: Option<T>, name: &str) -> Answer<T> {
    value.ok_or_else(|| bad(format!("`{name}` is missing or out of range")))
}

impl Asked {
    fn window(&self) -> Answer<(i64, i64)> {
        let Time(from_ns) = needed(self.from, "from")?;
        Ok((
            from_ns,
            needed(self.to.filter(|to| to.0 >= from_ns), "to")?.0,
        ))
    }

    fn rows(&self, index: &Index) -> Answer<Vec<(usize, Range<u32>)>> {
        let parse = |text: &str| {
            let (lane, levels) = text.split_once(':')?;
            let (first, end) = levels.split_once('-')?;
            Some((
                lane.parse()
                    .ok()
                    .filter(|lane| *lane < index.lanes().len())?,
                first.parse().ok()?..end.parse().ok()?,
            ))
        };
        let rows: Option<Vec<_>> = self
            .rows
            .as_ref()
            .and_then(|rows| rows.split_terminator(',').map(parse).collect());
        needed(
            rows.filter(|rows| {
                rows.iter()
                    .map(|(_, levels)| levels.len().max(1))
                    .sum::<usize>()
                    <= MAX_LEVELS_DRAWN
            }),
            "rows",
        )
    }

    fn goal(&self) -> Answer<Goal> {
        let position = || {
            Ok::<_, Response>((
                needed(self.at, "at")?.0,
                self.at_lane.unwrap_or(0),
                self.at_level.unwrap_or(0),
            ))
        };
        match self.goal.as_deref() {
            Some("after") => position().map(Goal::After),
            Some("before") => position().map(Goal::Before),
            goal => needed((goal == Some("longest")).then_some(Goal::Longest), "goal"),
        }
    }
}

impl Side {
    fn trace(&self) -> Answer<&Trace> {
        if let Some(trace) = self.trace.get() {
            return Ok(trace);
        }
        let trace = (self.open)().map_err(|error| Response::refusal(410, format!("{error:#}")))?;
        Ok(self.trace.get_or_init(|| trace))
    }
}

pub fn answer(request: &Request, content: &Content, turns: &Turns) -> Answer {
    let asked: Asked = parameters(request)?;
    let side @ Side { index, .. } = needed(content.sides.get(asked.side), "side")?;
    let take_turn = || {
        turns
            .long_work
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    };
    let select = |found: Option<Found>| {
        json(
            &found
                .map(|found| selection::describe(index, found))
                .transpose()?,
        )
    };
    match (
        &*request.method,
        request.path.strip_prefix("/api/").unwrap_or_default(),
    ) {
        ("GET", "session") => {
            let titles: Vec<_> = content.sides.iter().map(|side| &side.title).collect();
            let tables = TABLES
                .iter()
                .map(|it| (it.name, Vec::from_iter(it.columns.iter().map(|it| it.name))));
            json(
                &json!({"titles": titles, "difference": content.difference, "tables": Vec::from_iter(tables)}),
            )
        }
        ("GET", "overview") => Ok(Response::json(index.overview()?)),
        ("GET", "picture") => {
            let ((from_ns, to_ns), pixels) = (
                asked.window()?,
                needed(asked.pixels.filter(|it| *it <= MAX_PIXELS), "pixels")?,
            );
            json(&picture::draw(
                index,
                &asked.rows(index)?,
                Window::covering(from_ns, to_ns, pixels),
            )?)
        }
        ("GET", "pick") => {
            let lane = needed(
                asked.at_lane.filter(|lane| *lane < index.lanes().len()),
                "at_lane",
            )?;
            let (level, Time(time_ns)) =
                (needed(asked.at_level, "at_level")?, needed(asked.at, "at")?);
            select(selection::pick(
                index,
                lane,
                level,
                time_ns,
                asked.reach.map_or(0, |it| it.0.max(0)),
            )?)
        }
        ("GET", "find") => select(find::find(index, &parameters(request)?, asked.goal()?)?),
        ("GET", "source") => json(&content.sources.excerpt(needed(
            asked.label.and_then(|id| index.labels().get(id)),
            "label",
        )?)),
        ("GET", "flames") if asked.from.is_none() && asked.process.is_none() => {
            Ok(Response::json(index.flames()?))
        }
        ("GET", "flames") => {
            let (from_ns, to_ns) = if asked.from.is_some() {
                asked.window()?
            } else {
                (-MAX_TIME_NS, MAX_TIME_NS)
            };
            let _turn = take_turn();
            Ok(Response::json(
                Flames::of(index, asked.process, from_ns, to_ns)?.into_json(index.labels())?,
            ))
        }
        ("GET", "statistics") => {
            let ((from_ns, to_ns), _turn) = (asked.window()?, take_turn());
            Ok(Response::json(profile::statistics(index, from_ns, to_ns)?))
        }
        ("GET", "perfetto") => {
            let (window, _turn) = (asked.window()?, take_turn());
            download(side.trace()?, window).map_err(|error| {
                Response::refusal(
                    507,
                    format!("cannot export: {error}\n  fix: set TMPDIR to a folder with room"),
                )
            })
        }
        ("POST", "sql") => {
            let text = str::from_utf8(&request.body).map_err(bad)?;
            json(
                &turns
                    .sql
                    .query(side.trace()?, text, content.sql_timeout)
                    .map_err(bad)?,
            )
        }
        ("GET" | "POST", _) => Err(Response::refusal(404, "there is no such route")),
        _ => Err(Response::refusal(405, "there is no such method")),
    }
}

fn download(trace: &Trace, (from_ns, to_ns): (i64, i64)) -> anyhow::Result<Response> {
    let (folder, name) = (tempfile::tempdir()?, "window.pftrace");
    let window = trace.start_ns().saturating_add(from_ns)..=trace.start_ns().saturating_add(to_ns);
    lanescope_export::perfetto::export(trace, &window, &folder.path().join(name))?;
    Ok(Response::download(
        name,
        std::fs::File::open(folder.path().join(name))?,
    ))
}
