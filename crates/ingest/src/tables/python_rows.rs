//! Rebuilds the rows of the tables that only a Python program has.

use lanescope_model::carried::Row;
use lanescope_model::{
    Exception, LineSample, Site, SiteRef, Sites, Suspension, Task, TaskNumber, Waker,
};

use super::files::Fields;
use super::rows::{interval, place};

/// Returns the site with the row's file and line, named after the function in `column`.
fn location(fields: &Fields, column: &str, sites: &mut Sites) -> SiteRef {
    place(fields, fields.text_or_empty(column)).map_or(SiteRef::UNKNOWN, |place| sites.add(place))
}

fn task_number(fields: &Fields, column: &str) -> Option<TaskNumber> {
    TaskNumber::new(fields.number(column)?)
}

pub fn line_sample(fields: &Fields, sites: &mut Sites) -> Option<Row> {
    Some(Row::LineSamples {
        samples: vec![LineSample {
            tid: fields.number("tid")?,
            time_ns: fields.time("time_ns")?,
            location: location(fields, "function", sites),
        }],
    })
}

pub fn task(fields: &Fields, sites: &mut Sites) -> Option<Row> {
    let [start_ns, end_ns] = interval(fields)?;
    Some(Row::Tasks(Task {
        task: task_number(fields, "task")?,
        tid: fields.number("tid")?,
        function: location(fields, "name", sites),
        parent: task_number(fields, "parent"),
        start_ns,
        end_ns,
        unfinished: fields.is_true("unfinished"),
    }))
}

pub fn suspension(fields: &Fields, sites: &mut Sites) -> Option<Row> {
    let [start_ns, end_ns] = interval(fields)?;
    let waker = match fields.text("waker") {
        None => None,
        Some("task") => Some(Waker::Task(task_number(fields, "waker_task")?)),
        Some("thread") => Some(Waker::Thread(fields.number("waker_tid")?)),
        Some("timer") => Some(Waker::Timer),
        Some(_) => return None,
    };
    let awaited = fields.text("awaited").map(|name| Site {
        is_library: true,
        ..Site::named(name)
    });
    Some(Row::Suspensions(Suspension {
        task: task_number(fields, "task")?,
        tid: fields.number("tid")?,
        start_ns,
        end_ns,
        location: location(fields, "function", sites),
        awaited: awaited.map_or(SiteRef::UNKNOWN, |awaited| sites.add(awaited)),
        ready_ns: fields.time("ready_ns"),
        waker,
        unfinished: fields.is_true("unfinished"),
    }))
}

pub fn exception(fields: &Fields, sites: &mut Sites) -> Option<Row> {
    Some(Row::Exceptions(Exception {
        tid: fields.number("tid")?,
        time_ns: fields.time("time_ns")?,
        name: fields.text("name")?.into(),
        message: fields.text_or_empty("message").into(),
        location: location(fields, "function", sites),
    }))
}
