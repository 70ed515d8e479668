//! Carries out a plan, each time that SQLite asks for its rows.
//!
//! A table cannot tell whether it will be asked once or a million times. So the first request is a
//! scan, on all cores, that keeps nothing. Any further one goes to an [`Index`].

use std::iter;
use std::rc::Rc;

use lanescope_model::table::{Table, Type};
use rusqlite::fallible_streaming_iterator::FallibleStreamingIterator;
use rusqlite::types::ValueRef;
use rusqlite::vtab::Filters;

use crate::Result;
use crate::chunk::Chunk;
use crate::condition::{
    self, Bounds, Comparison, Condition, EVERYTHING, Members, NULL_ORDINAL, Test,
};
use crate::lookup::{Dimension, Index, Matches, SORT_ROW_NS, Stretch};
use crate::plan::{Plan, Variable};
use crate::scan::{Scan, key_of};
use crate::session::Session;
use crate::sort::{Pieces, SortKey};
use crate::zones::Extent;

/// Sorted rows are unpacked about so many at a time, which fit the core's cache.
const CHUNK_ROWS: usize = 2048;
/// A longer `IN` list is left to SQLite, which can keep it on disk.
const MAX_LIST_MEMBERS: usize = 1 << 18;

pub type Rows = Box<dyn Iterator<Item = Result<Stretch>>>;

pub struct Access {
    session: Rc<Session>,
    plan: Rc<Plan>,
    scan: Scan,
    dimensions: Vec<Dimension>,
    children: Option<Children>,
    has_scanned: bool,
    index: Option<Lookups>,
}

impl Access {
    pub fn new(session: Rc<Session>, plan: Rc<Plan>) -> Result<Self> {
        let children = Children::sought_by(&session, &plan)?;
        let mut dimensions = dimensions_of(&plan);
        for column in children
            .iter()
            .flat_map(|children| [children.id, children.end_ns])
        {
            if dimensions
                .iter()
                .all(|dimension| dimension.column != column)
            {
                dimensions.push(range_dimension(column));
            }
        }
        let mut columns = plan.columns.clone();
        columns.extend(dimensions.iter().map(|dimension| dimension.column));
        columns.extend(plan.order.iter().map(|term| term.column));
        columns.sort_unstable();
        columns.dedup();
        Ok(Self {
            scan: Scan::new(&session.trace, plan.table, columns, plan.conditions.clone())
                .rolled_up(session.partials_of(plan.table)),
            session,
            plan,
            dimensions,
            children,
            has_scanned: false,
            index: None,
        })
    }

    /// The positions in the table of the columns that a chunk holds.
    pub fn columns(&self) -> &[usize] {
        &self.scan.columns
    }

    pub fn rows(&mut self, arguments: &Filters) -> Result<Rows> {
        let near_parent = match &mut self.children {
            Some(children) => children.bounds(&self.session, arguments)?,
            None => None,
        };
        let near_parent = near_parent.into_iter().flatten();
        if std::mem::replace(&mut self.has_scanned, true) {
            self.look_up(arguments, near_parent)
        } else {
            self.scan_once(arguments, near_parent)
        }
    }

    fn scan_once(
        &self,
        arguments: &Filters,
        more: impl Iterator<Item = Narrowing>,
    ) -> Result<Rows> {
        let Plan {
            table,
            variables,
            lists,
            ..
        } = &*self.plan;
        let mut conditions: Vec<_> = more.map(Condition::from).collect();
        for variable @ Variable { column, .. } in variables.iter().copied() {
            let test = match value_of(&variable, arguments) {
                ValueRef::Null if variable.matches_null => Some(Test::Null),
                ValueRef::Null => return Ok(Box::new(iter::empty())),
                value => Test::comparing(table.columns[column].kind, variable.comparison, value),
            };
            conditions.extend(test.map(|test| Condition { column, test }));
        }
        for &Variable {
            column, argument, ..
        } in lists
        {
            let test = list_test(table.columns[column].kind, arguments, argument);
            conditions.extend(test.map(|test| Condition { column, test }));
        }
        let scan = self.scan.and(conditions).without(self.plan.surplus)?;
        if !self.plan.order.is_empty() {
            let pieces = scan.map(self.cutter())?;
            return self.sorted(pieces.map(|pieces| Ok(pieces?)));
        }
        let session = self.session.clone();
        Ok(Box::new(scan.map(|chunk| chunk)?.map(move |chunk| {
            session.check()?;
            Ok(chunk?.into())
        })))
    }

    fn look_up(
        &mut self,
        arguments: &Filters,
        more: impl Iterator<Item = Narrowing>,
    ) -> Result<Rows> {
        let mut wanted = vec![Extent::from(&EVERYTHING); self.dimensions.len()];
        let narrowings = self.plan.variables.iter().filter_map(|variable| {
            let bounds = bounds_of(self.plan.table, variable, arguments)?;
            let column = variable.column;
            Some(Narrowing { column, bounds })
        });
        for Narrowing { column, bounds } in narrowings.chain(more) {
            for (extent, dimension) in wanted.iter_mut().zip(&self.dimensions) {
                if dimension.column == column {
                    extent.low = extent.low.max(*bounds.start());
                    extent.high = extent.high.min(*bounds.end());
                }
            }
        }
        if wanted.iter().any(|extent| extent.low > extent.high) {
            return Ok(Box::new(iter::empty()));
        }
        let lookups = match &mut self.index {
            Some(lookups) => lookups,
            none => none.insert(Lookups::new(
                &self.session,
                &self.scan,
                self.dimensions.clone(),
            )?),
        };
        let index = lookups.index(&self.session)?;
        let is_in_order = self.plan.order.is_empty()
            || index.is_sorted()
                && self.plan.is_range_order(&self.plan.order)
                && (wanted.iter().zip(&self.dimensions))
                    .all(|(extent, dimension)| !dimension.is_equality || extent.low == extent.high);
        let matches = index.clone().find(self.session.clone(), wanted);
        if is_in_order {
            Ok(Box::new(matches))
        } else {
            self.sorted_matches(&index, matches)
        }
    }

    fn sorted_matches(&self, index: &Index, mut matches: Matches) -> Result<Rows> {
        let cut = self.cutter();
        let mut next_pieces = || {
            let mut chunk = Chunk::new(&self.scan.kinds());
            while chunk.len() < CHUNK_ROWS
                && let Some(stretch) = matches.next().transpose()?
            {
                (stretch.rows).for_each(|row| chunk.push_row_of(&stretch.chunk, row));
            }
            if self.plan.is_range_order(&self.plan.order) {
                index.add_waste(SORT_ROW_NS * chunk.len() as i64);
            }
            Ok((chunk.len() > 0).then(|| cut(chunk)))
        };
        self.sorted(iter::from_fn(|| next_pieces().transpose()))
    }

    /// Returns a function that cuts a chunk into pieces for the plan's order.
    fn cutter(&self) -> impl Fn(Chunk) -> Pieces + use<> {
        let order = self.plan.order.clone();
        let slots: Vec<_> = order
            .iter()
            .map(|term| self.scan.slot_of(term.column))
            .collect();
        move |chunk| {
            let keys = order.iter().zip(&slots).map(|(term, slot)| SortKey {
                values: &chunk.columns[*slot],
                is_descending: term.is_descending,
            });
            Pieces::new(&chunk, &keys.collect::<Vec<_>>(), CHUNK_ROWS)
        }
    }

    fn sorted(&self, pieces: impl Iterator<Item = Result<Pieces>>) -> Result<Rows> {
        let mut sorted = self.session.sort(pieces)?;
        let kinds = self.scan.kinds();
        let mut next = move || {
            let mut chunk = Chunk::new(&kinds);
            sorted.fill(&mut chunk, CHUNK_ROWS)?;
            Ok((chunk.len() > 0).then(|| chunk.into()))
        };
        Ok(Box::new(iter::from_fn(move || next().transpose())))
    }
}

impl From<Chunk> for Stretch {
    fn from(chunk: Chunk) -> Self {
        Self {
            rows: 0..chunk.len(),
            chunk: chunk.into(),
        }
    }
}

/// An index, which gives way to a sorted copy when that pays.
struct Lookups(Rc<Index>);

impl Lookups {
    fn new(session: &Session, scan: &Scan, dimensions: Vec<Dimension>) -> Result<Self> {
        Ok(Self(Index::over_blocks(session, scan, dimensions)?.into()))
    }

    fn index(&mut self, session: &Session) -> Result<Rc<Index>> {
        if self.0.is_worth_sorting() {
            self.0 = self.0.sorted_copy(session)?.into();
        }
        Ok(self.0.clone())
    }
}

/// The bounds of the wanted rows in one column.
struct Narrowing {
    column: usize,
    bounds: Bounds,
}

impl From<Narrowing> for Condition {
    fn from(Narrowing { column, bounds }: Narrowing) -> Self {
        let test = Test::Within(bounds);
        Self { column, test }
    }
}

/// Narrows the search for the spans that have a given parent.
///
/// Nearly every block holds a child of some long span, so the bounds of `parent` rule out few. But
/// a child ends after its parent starts and has a smaller id, and those columns have tight bounds.
struct Children {
    parent: Variable,
    id: usize,
    end_ns: usize,
    /// Gives a span's `start_ns` by its id.
    starts: Lookups,
}

impl Children {
    fn sought_by(session: &Session, plan: &Plan) -> Result<Option<Self>> {
        let is_parent = |variable: &&Variable| {
            key_of(plan.table, variable.column) == Some(lanescope_store::Key::Parent)
                && variable.comparison == Comparison::Equal
                && !variable.matches_null
        };
        let columns = ["id", "start_ns", "end_ns"].map(|name| plan.table.position_of(name));
        let (Some(parent), [Some(id), Some(start_ns), Some(end_ns)]) =
            (plan.variables.iter().find(is_parent), columns)
        else {
            return Ok(None);
        };
        let scan = Scan::new(&session.trace, plan.table, vec![start_ns, id], Vec::new());
        Ok(Some(Self {
            parent: *parent,
            id,
            end_ns,
            starts: Lookups::new(session, &scan, vec![range_dimension(id)])?,
        }))
    }

    fn bounds(
        &mut self,
        session: &Rc<Session>,
        arguments: &Filters,
    ) -> Result<Option<[Narrowing; 2]>> {
        let ValueRef::Integer(parent) = value_of(&self.parent, arguments) else {
            return Ok(None);
        };
        let wanted = vec![Extent::from(&(parent..=parent))];
        let found = self
            .starts
            .index(session)?
            .find(session.clone(), wanted)
            .next();
        let start_ns = (found.transpose()?)
            .and_then(|Stretch { chunk, rows }| chunk.columns[0].cell(rows.start).as_integer());
        Ok(Some([
            Narrowing {
                column: self.id,
                bounds: i64::MIN..=parent,
            },
            Narrowing {
                column: self.end_ns,
                bounds: start_ns.map_or(condition::NOTHING, |start_ns| start_ns..=i64::MAX),
            },
        ]))
    }
}

fn range_dimension(column: usize) -> Dimension {
    Dimension {
        column,
        is_equality: false,
        matches_null: false,
        is_descending: false,
    }
}

/// The equalities come first, and then the column by which rows are to be ordered.
fn dimensions_of(plan: &Plan) -> Vec<Dimension> {
    let order_of = |column: usize| plan.order.iter().find(|term| term.column == column);
    let mut dimensions: Vec<Dimension> = Vec::new();
    for &Variable { column, .. } in &plan.variables {
        let on_column = || {
            plan.variables
                .iter()
                .filter(|variable| variable.column == column)
        };
        if dimensions
            .iter()
            .all(|dimension| dimension.column != column)
        {
            dimensions.push(Dimension {
                column,
                is_equality: on_column().any(|variable| variable.comparison == Comparison::Equal),
                matches_null: on_column().all(|variable| variable.matches_null),
                is_descending: order_of(column).is_some_and(|term| term.is_descending),
            });
        }
    }
    dimensions
        .sort_by_key(|dimension| (!dimension.is_equality, order_of(dimension.column).is_none()));
    dimensions
}

fn value_of<'a>(variable: &Variable, arguments: &'a Filters) -> ValueRef<'a> {
    let value = arguments.iter().nth(variable.argument);
    value.expect("SQLite passes each argument that the plan asked for")
}

fn bounds_of(table: &Table, variable: &Variable, arguments: &Filters) -> Option<Bounds> {
    match value_of(variable, arguments) {
        ValueRef::Null if variable.matches_null => Some(NULL_ORDINAL..=NULL_ORDINAL),
        value => condition::bounds(
            table.columns[variable.column].kind,
            variable.comparison,
            value,
        ),
    }
}

fn list_test(kind: Type, arguments: &Filters, argument: usize) -> Option<Test> {
    let mut list = arguments.in_values(argument).ok()?;
    let mut members = Members::new(kind);
    for _ in 0..MAX_LIST_MEMBERS {
        match list.next().ok()? {
            Some(value) => members.add(value.into())?,
            None => return Some(members.loose_test()),
        }
    }
    None
}
