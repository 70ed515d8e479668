//! What the page can ask under `/api`. `page/server.js` is the other side.

use std::fs::File;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hyper::{Method, StatusCode};
use lanescope_model::ProcessId;
use lanescope_model::table::TABLES;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Session;
use super::http::{Request, Response};
use crate::find::{self, Goal};
use crate::flames::Flames;
use crate::index::Index;
use crate::picture::{self, Grid, Wanted};
use crate::selection::{self, Found, Position};
use crate::time::{MAX_TIME_NS, Window};
use crate::{sql, statistics};

const MAX_PIXELS: u32 = 1 << 14;
const MAX_LEVELS_DRAWN: usize = 1024;

/// A failure is the response that explains it.
type Answer<T = Response> = Result<T, Response>;

impl From<anyhow::Error> for Response {
    fn from(error: anyhow::Error) -> Self {
        // The store's errors name their own fix.
        let message = match error.downcast::<io::Error>() {
            Ok(cause) => format!(
                "cannot read the index, or write a temporary file: {cause}\n  \
                 fix: start the viewer again with --reindex, and with TMPDIR in a folder with room"
            ),
            Err(error) => error.to_string(),
        };
        Self::error(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl From<io::Error> for Response {
    fn from(error: io::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

fn bad_request(message: impl ToString) -> Response {
    Response::error(StatusCode::BAD_REQUEST, message)
}

pub fn parameters<T: DeserializeOwned>(request: &Request) -> Answer<T> {
    serde_urlencoded::from_str(&request.query).map_err(bad_request)
}

fn required<T>(value: Option<T>, name: &str) -> Answer<T> {
    value.ok_or_else(|| bad_request(format!("`{name}` is missing or out of range")))
}

fn json(value: &impl Serialize) -> Answer {
    Ok(Response::json(
        serde_json::to_vec(value).map_err(io::Error::from)?,
    ))
}

/// A time from the trace's start, small enough that a sum of a few cannot overflow.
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

/// The query parameters of all routes, apart from a search's [criteria](find::Criteria).
#[derive(Deserialize)]
struct Query {
    #[serde(default)]
    side: usize,
    from: Option<Time>,
    to: Option<Time>,
    pixels: Option<u32>,
    /// The lanes to draw, each with its first level and the one after its last: `3:0-12,4:0-1`.
    rows: Option<String>,
    process: Option<ProcessId>,
    label: Option<usize>,
    goal: Option<String>,
    at_lane: Option<usize>,
    at_level: Option<u32>,
    at: Option<Time>,
    /// How far to either side of `at` a click may pick an item.
    reach: Option<Time>,
}

impl Query {
    fn window(&self) -> Answer<Window> {
        let Time(from_ns) = required(self.from, "from")?;
        let Time(to_ns) = required(self.to.filter(|to| to.0 >= from_ns), "to")?;
        Ok(Window { from_ns, to_ns })
    }

    fn wanted_levels(&self, index: &Index) -> Answer<Vec<Wanted>> {
        let parse = |text: &str| {
            let (lane, levels) = text.split_once(':')?;
            let (first, end) = levels.split_once('-')?;
            Some(Wanted {
                lane: lane.parse().ok().filter(|lane| *lane < index.lanes.len())?,
                levels: first.parse().ok()?..end.parse().ok()?,
            })
        };
        let is_few = |lanes: &Vec<Wanted>| {
            lanes
                .iter()
                .map(|lane| lane.levels.len().max(1))
                .sum::<usize>()
                <= MAX_LEVELS_DRAWN
        };
        let wanted = self
            .rows
            .as_ref()
            .and_then(|rows| rows.split_terminator(',').map(parse).collect());
        required(wanted.filter(is_few), "rows")
    }

    fn goal(&self) -> Answer<Goal> {
        let position = || -> Answer<_> {
            Ok(Position {
                start_ns: required(self.at, "at")?.0,
                lane: self.at_lane.unwrap_or(0),
                level: self.at_level.unwrap_or(0),
            })
        };
        match self.goal.as_deref() {
            Some("after") => position().map(Goal::After),
            Some("before") => position().map(Goal::Before),
            Some("longest") => Ok(Goal::Longest),
            _ => required(None, "goal"),
        }
    }
}

pub struct Api {
    session: Session,
    /// Held by the requests that may read a whole trace, since their memory would add up.
    long_work: Mutex<()>,
    sql: sql::Runner,
}

impl Api {
    pub fn new(session: Session) -> Self {
        Self {
            session,
            long_work: Mutex::default(),
            sql: sql::Runner::default(),
        }
    }

    pub fn answer(&self, request: &Request) -> Answer {
        let query: Query = parameters(request)?;
        let side = required(self.session.sides.get(query.side), "side")?;
        let index = &side.index;
        let route = request.path.strip_prefix("/api/").unwrap_or_default();
        match (&request.method, route) {
            (&Method::GET, "session") => self.describe_session(),
            (&Method::GET, "overview") => Ok(Response::json(index.overview_json()?)),
            (&Method::GET, "picture") => draw(index, &query),
            (&Method::GET, "pick") => pick(index, &query),
            (&Method::GET, "find") => describe(
                index,
                find::find(index, &parameters(request)?, query.goal()?)?,
            ),
            (&Method::GET, "source") => {
                let label = query.label.and_then(|id| index.labels().get(id));
                json(&self.session.sources.excerpt(required(label, "label")?))
            }
            (&Method::GET, "flames") => self.flames(index, &query),
            (&Method::GET, "statistics") => {
                let window = query.window()?;
                let _turn = self.wait_for_turn();
                Ok(Response::json(statistics::to_json(index, window)?))
            }
            (&Method::GET, "perfetto") => self.download(index, query.window()?),
            (&Method::POST, "sql") => {
                let text = str::from_utf8(&request.body).map_err(bad_request)?;
                let timeout = self.session.sql_timeout;
                let rows =
                    self.sql
                        .query(&index.trace, text, timeout, request.is_abandoned.clone());
                json(&rows.map_err(bad_request)?)
            }
            (&Method::GET | &Method::POST, _) => Err(Response::error(
                StatusCode::NOT_FOUND,
                "there is no such route",
            )),
            _ => Err(Response::error(
                StatusCode::METHOD_NOT_ALLOWED,
                "there is no such method",
            )),
        }
    }

    fn wait_for_turn(&self) -> MutexGuard<'_, ()> {
        self.long_work
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn describe_session(&self) -> Answer {
        let titles = self.session.sides.iter().map(|side| &side.title);
        let tables = TABLES.iter().map(|table| {
            (
                table.name,
                Vec::from_iter(table.columns.iter().map(|column| column.name)),
            )
        });
        json(&json!({
            "titles": Vec::from_iter(titles),
            "difference": self.session.difference,
            "tables": Vec::from_iter(tables),
        }))
    }

    fn flames(&self, index: &Index, query: &Query) -> Answer {
        let window = match (query.from, query.process) {
            (None, None) => return Ok(Response::json(index.flames_json()?)),
            (None, Some(_)) => Window::ALL,
            (Some(_), _) => query.window()?,
        };
        let _turn = self.wait_for_turn();
        Ok(Response::json(
            Flames::of(index, query.process, window)?.into_json(index.labels())?,
        ))
    }

    fn download(&self, index: &Index, window: Window) -> Answer {
        const NAME: &str = "window.pftrace";
        let _turn = self.wait_for_turn();
        let export = || -> anyhow::Result<_> {
            let folder = tempfile::tempdir()?;
            let path = folder.path().join(NAME);
            (self.session.export_perfetto)(&index.trace, &index.origin().to_trace(window), &path)?;
            Ok(Response::download(NAME, File::open(path)?)?)
        };
        export().map_err(|error| {
            Response::error(
                StatusCode::INSUFFICIENT_STORAGE,
                format!("cannot export: {error}\n  fix: set TMPDIR to a folder with room"),
            )
        })
    }
}

fn draw(index: &Index, query: &Query) -> Answer {
    let pixels = required(
        query.pixels.filter(|pixels| *pixels <= MAX_PIXELS),
        "pixels",
    )?;
    let grid = Grid::covering(query.window()?, pixels);
    json(&picture::draw(index, &query.wanted_levels(index)?, grid)?)
}

fn pick(index: &Index, query: &Query) -> Answer {
    let lane = required(
        query.at_lane.filter(|lane| *lane < index.lanes.len()),
        "at_lane",
    )?;
    let level = required(query.at_level, "at_level")?;
    let Time(time_ns) = required(query.at, "at")?;
    let reach_ns = query.reach.map_or(0, |Time(reach_ns)| reach_ns.max(0));
    describe(
        index,
        selection::pick(index, lane, level, time_ns, reach_ns)?,
    )
}

fn describe(index: &Index, found: Option<Found>) -> Answer {
    json(
        &found
            .map(|found| selection::describe(index, found))
            .transpose()?,
    )
}
