//! The columns of `spans`.
//!
//! Spans come in the order in which they end, so a span's children come just before it. A span
//! without children begins soon after the previous one ended. One with children begins just before
//! the first of them, ends just after the last, and has the self time that they leave. Only the
//! distances from these predictions are kept. Spans that nest in no such way are still kept
//! exactly.

use std::io;
use std::num::NonZeroU32;

use lanescope_model::{Detail, Number, SiteRef, Span, SpanKind, TaskNumber};
use serde::{Deserialize, Serialize};

use super::{ColumnReader, DeltaWriter, Dictionary, Packer, StoredRow, Unpacker, residual};
use crate::filter::KeyBounds;
use crate::parents::Family;

/// What a span has in common with many others.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Shape {
    tid: u32,
    kind: SpanKind,
    site: SiteRef,
    location: SiteRef,
    detail: DetailShape,
    has_arguments: bool,
    has_task: bool,
    unfinished: bool,
    recursive: bool,
    detached: bool,
    misnested: bool,
}

/// A [`Detail`] without its number.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum DetailShape {
    None,
    Correlation,
    Payload,
    Caller(SiteRef),
    Resumed,
}

impl Shape {
    #[inline]
    fn of(span: &Span) -> Self {
        Self {
            tid: span.tid,
            kind: span.kind,
            site: span.site,
            location: span.location,
            detail: match span.detail {
                Detail::None => DetailShape::None,
                Detail::Correlation(_) => DetailShape::Correlation,
                Detail::Payload(_) => DetailShape::Payload,
                Detail::Caller(line) => DetailShape::Caller(line),
                Detail::Resumed => DetailShape::Resumed,
            },
            has_arguments: span.arguments.is_some(),
            has_task: span.task.is_some(),
            unfinished: span.unfinished,
            recursive: span.recursive,
            detached: span.detached,
            misnested: span.misnested,
        }
    }
}

/// Neighbouring spans of one depth, whose parent has not come yet.
#[derive(Clone, Copy)]
struct Siblings {
    depth: u32,
    first_start_ns: i64,
    total_ns: i64,
}

/// What the spans of one family so far say about its next one.
#[derive(Default)]
struct Predictor {
    depth: u32,
    end_ns: i64,
    /// The deepest come last.
    siblings: Vec<Siblings>,
}

impl Predictor {
    /// Returns the children of the next span, given its depth.
    #[inline]
    fn take_children(&mut self, depth: u32) -> Option<Siblings> {
        let mut children = None;
        while let Some(deeper) = self.siblings.pop_if(|siblings| siblings.depth > depth) {
            children = Some(deeper);
        }
        children
    }

    #[inline]
    fn expected_start_ns(&self, children: Option<Siblings>) -> i64 {
        children.map_or(self.end_ns, |children| children.first_start_ns)
    }

    #[inline]
    fn expected_end_ns(&self, children: Option<Siblings>, start_ns: i64) -> i64 {
        if children.is_some() {
            self.end_ns
        } else {
            start_ns
        }
    }

    #[inline]
    fn add(&mut self, depth: u32, start_ns: i64, end_ns: i64) {
        let total_ns = end_ns.wrapping_sub(start_ns);
        match self
            .siblings
            .last_mut()
            .filter(|siblings| siblings.depth == depth)
        {
            Some(siblings) => siblings.total_ns = siblings.total_ns.wrapping_add(total_ns),
            None => self.siblings.push(Siblings {
                depth,
                first_start_ns: start_ns,
                total_ns,
            }),
        }
        self.depth = depth;
        self.end_ns = end_ns;
    }
}

#[inline]
fn expected_self_ns(children: Option<Siblings>, start_ns: i64, end_ns: i64) -> i64 {
    end_ns
        .wrapping_sub(start_ns)
        .wrapping_sub(children.map_or(0, |children| children.total_ns))
}

/// The predictor of each family, found by the code of a shape.
struct Predictors {
    family_of_shape: Vec<usize>,
    by_family: Vec<Predictor>,
}

impl Predictors {
    fn new(shapes: &[Shape]) -> Self {
        let mut families = Dictionary::default();
        let family_of_shape = shapes
            .iter()
            .map(|shape| families.code(Family::new(shape.tid, shape.kind)))
            .collect();
        let by_family = families
            .values
            .iter()
            .map(|_| Predictor::default())
            .collect();
        Self {
            family_of_shape,
            by_family,
        }
    }

    #[inline]
    fn of(&mut self, code: u64) -> &mut Predictor {
        &mut self.by_family[self.family_of_shape[code as usize]]
    }
}

/// Returns the distinct shapes, and the code of each span's.
fn find_shapes(spans: &[Span]) -> (Vec<Shape>, Vec<u64>) {
    let mut shapes = Dictionary::default();
    // A site nearly always has the shape that it had last, which saves hashing it.
    let mut last_codes = [usize::MAX; 1024];
    let code_of = |span: &Span| {
        let shape = Shape::of(span);
        let last_code = &mut last_codes[span.site.index() % 1024];
        if shapes.values.get(*last_code) != Some(&shape) {
            *last_code = shapes.code(shape);
        }
        *last_code as u64
    };
    let codes = spans.iter().map(code_of).collect();
    (shapes.values, codes)
}

/// The spans that have arguments must refer to them in order, from 1.
impl StoredRow for Span {
    fn pack(spans: &[Self], packer: &mut Packer) -> io::Result<()> {
        let (shapes, codes) = find_shapes(spans);
        let mut predictors = Predictors::new(&shapes);
        let [mut depths, mut starts, mut ends, mut self_times] =
            std::array::from_fn(|_| Vec::with_capacity(spans.len()));
        let mut correlations = DeltaWriter::default();
        let mut payloads = Vec::new();
        let mut tasks = DeltaWriter::default();
        for (span, code) in spans.iter().zip(&codes) {
            let Span {
                depth,
                start_ns,
                end_ns,
                ..
            } = *span;
            let predictor = predictors.of(*code);
            let children = predictor.take_children(depth);
            depths.push(residual(depth.into(), predictor.depth.into()));
            starts.push(residual(start_ns, predictor.expected_start_ns(children)));
            ends.push(residual(
                end_ns,
                predictor.expected_end_ns(children, start_ns),
            ));
            self_times.push(residual(
                span.self_ns,
                expected_self_ns(children, start_ns, end_ns),
            ));
            predictor.add(depth, start_ns, end_ns);
            if let Some(task) = span.task {
                tasks.push(task.get().into());
            }
            match span.detail {
                Detail::Correlation(correlation) => correlations.push(correlation.cast_signed()),
                Detail::Payload(payload) => payloads.push(payload),
                Detail::None | Detail::Caller(_) | Detail::Resumed => {}
            }
        }
        packer.names.extend(shapes.iter().map(|shape| shape.site));
        packer.value(&(shapes, payloads))?;
        [
            codes,
            depths,
            starts,
            ends,
            self_times,
            correlations.residuals,
            tasks.residuals,
        ]
        .iter()
        .try_for_each(|column| packer.integers(column))
    }

    fn unpack(unpacker: &mut Unpacker, _count: usize) -> io::Result<Vec<Self>> {
        let (shapes, payloads): (Vec<Shape>, Vec<Number>) = unpacker.value()?;
        let mut payloads = payloads.into_iter();
        let codes = unpacker.integers()?;
        let mut depths = ColumnReader::new(unpacker)?;
        let mut starts = ColumnReader::new(unpacker)?;
        let mut ends = ColumnReader::new(unpacker)?;
        let mut self_times = ColumnReader::new(unpacker)?;
        let mut correlations = ColumnReader::new(unpacker)?;
        let mut tasks = ColumnReader::new(unpacker)?;
        let mut predictors = Predictors::new(&shapes);
        let mut arguments = 0;
        let span_of = |code: &u64| {
            let shape = &shapes[*code as usize];
            let predictor = predictors.of(*code);
            let depth = depths.near(predictor.depth.into()) as u32;
            let children = predictor.take_children(depth);
            let start_ns = starts.near(predictor.expected_start_ns(children));
            let end_ns = ends.near(predictor.expected_end_ns(children, start_ns));
            predictor.add(depth, start_ns, end_ns);
            arguments += u32::from(shape.has_arguments);
            Span {
                tid: shape.tid,
                kind: shape.kind,
                site: shape.site,
                location: shape.location,
                start_ns,
                end_ns,
                self_ns: self_times.near(expected_self_ns(children, start_ns, end_ns)),
                depth,
                detail: match shape.detail {
                    DetailShape::None => Detail::None,
                    DetailShape::Correlation => {
                        Detail::Correlation(correlations.delta().cast_unsigned())
                    }
                    DetailShape::Payload => payloads.next().map_or(Detail::None, Detail::Payload),
                    DetailShape::Caller(line) => Detail::Caller(line),
                    DetailShape::Resumed => Detail::Resumed,
                },
                task: shape
                    .has_task
                    .then(|| TaskNumber::new(tasks.delta() as u32))
                    .flatten(),
                arguments: NonZeroU32::new(arguments).filter(|_| shape.has_arguments),
                unfinished: shape.unfinished,
                recursive: shape.recursive,
                detached: shape.detached,
                misnested: shape.misnested,
            }
        };
        Ok(codes.iter().map(span_of).collect())
    }

    #[inline]
    fn keys(&self) -> KeyBounds {
        KeyBounds::interval(self.start_ns, self.end_ns)
            .on_thread(self.tid)
            .correlated(self.correlation())
    }

    fn map_sites(spans: &mut [Self], map: &mut impl FnMut(SiteRef) -> SiteRef) {
        for span in spans {
            let site = map(span.site);
            span.location = if span.location == span.site {
                site
            } else {
                map(span.location)
            };
            span.site = site;
            if let Detail::Caller(line) = &mut span.detail {
                *line = map(*line);
            }
        }
    }
}

/// The arguments of one span, in binary.
impl StoredRow for Vec<u8> {
    fn pack(rows: &[Self], packer: &mut Packer) -> io::Result<()> {
        packer.integers(
            &rows
                .iter()
                .map(|bytes| bytes.len() as u64)
                .collect::<Vec<_>>(),
        )?;
        packer.bytes(&rows.concat())
    }

    fn unpack(unpacker: &mut Unpacker, _count: usize) -> io::Result<Vec<Self>> {
        let lengths = unpacker.integers()?;
        let mut rest = &unpacker.bytes()?[..];
        let take = |len: u64| {
            Ok(rest
                .split_off(..len as usize)
                .ok_or(io::ErrorKind::UnexpectedEof)?
                .to_vec())
        };
        lengths.into_iter().map(take).collect()
    }
}
