//! Turns the tables' rows into items to play, and defines what they refer to.

use std::io;

use lanescope_analysis::nesting::{Item, Kind, Playback};
use lanescope_model::carried;
use lanescope_model::table::span_arguments;
use lanescope_model::{
    Batch, Counter, Detail, DeviceOp, Number, Parameter, ParameterValue, SiteCache, SiteRef, Span,
    SpanKind,
};
use lanescope_otf2::codes::{measurement, metric, parameter, recorder, value_type};
use lanescope_otf2::meaning::{Fact, Work};
use lanescope_otf2::{Attributes, Definition, Event, Few, Reading, Value};
use rustc_hash::FxHashMap;

use super::archive::{Archive, Id};
use super::location::Note;
use crate::locations::Owner;
use crate::regions::Regions;

/// Past this many metrics, or parameters, they are forgotten, and one that comes again gets a
/// second id.
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
pub struct Items {
    pub regions: Regions,
    places: SiteCache<Option<u32>>,
    /// Each metric's id, by the ids of its name and its unit.
    metrics: FxHashMap<(u32, u32), u32>,
    /// Each parameter's id, by the id of its name and by its type.
    parameters: FxHashMap<(u32, u8), u32>,
}

impl Items {
    /// Adds all of the batch's events but messages and file operations. Pauses go to the track of
    /// `master`.
    pub fn add(
        &mut self,
        batch: &Batch,
        master: &Owner,
        archive: &mut Archive,
        playback: &mut Playback<Owner, Note>,
    ) -> io::Result<()> {
        for span in &batch.spans {
            playback.push(&Owner::Thread(span.tid), self.span(span, batch, archive))?;
        }
        for op in &batch.device_ops {
            playback.push(&Owner::of_op(op), self.op(op, batch, archive))?;
        }
        for counter in &batch.counters {
            playback.push(
                &Owner::Counters {
                    device: counter.device.clone(),
                },
                self.counter(counter, archive),
            )?;
        }
        for parameter in &batch.parameters {
            playback.push(
                &Owner::Thread(parameter.tid),
                self.parameter(parameter, archive),
            )?;
        }
        let switch = |time_ns, mode, after| {
            Item::point(time_ns, Note::of(Event::Measurement { mode }, after))
        };
        for pause in &batch.pauses {
            playback.push(master, switch(pause.start_ns, measurement::OFF, None))?;
            playback.push(master, switch(pause.end_ns, measurement::ON, None))?;
        }
        for rewind in &batch.rewinds {
            let after = archive.number(Fact::After, rewind.end_ns.abs_diff(rewind.start_ns));
            playback.push(
                &Owner::Thread(rewind.tid),
                switch(rewind.start_ns, measurement::OFF, Some(after)),
            )?;
            playback.push(
                &Owner::Thread(rewind.tid),
                switch(rewind.start_ns, measurement::ON, None),
            )?;
        }
        Ok(())
    }

    #[inline]
    fn span(&mut self, span: &Span, batch: &Batch, archive: &mut Archive) -> Item<Note> {
        let work = Work::Span(span.kind);
        let mut item = Item::of_span(span, self.regions.of_site(&batch.sites, span.site, work));
        let has_regions_kind = self.regions.get(item.label).work == work;
        let is_ordinary = has_regions_kind
            && matches!(
                span,
                Span {
                    detail: Detail::None,
                    arguments: None,
                    unfinished: false,
                    detached: false,
                    ..
                }
            )
            && !(span.recursive && span.kind == SpanKind::Marker)
            && (span.location == span.site || span.location == SiteRef::UNKNOWN);
        if !is_ordinary {
            let mut attributes =
                Vec::from_iter(self.place(span.site, span.location, batch, archive));
            attributes
                .extend((!has_regions_kind).then(|| archive.words(Fact::Kind, span.kind.name())));
            attributes.extend(
                span.correlation()
                    .map(|id| archive.number(Fact::Correlation, id)),
            );
            attributes.extend(
                span.unfinished
                    .then(|| archive.number(Fact::Unfinished, true)),
            );
            attributes.extend(span.detached.then(|| archive.number(Fact::Detached, true)));
            attributes
                .extend(arguments(span, batch).map(|json| archive.words(Fact::Arguments, &json)));
            item.note = note(attributes);
        }
        item
    }

    fn op(&mut self, op: &DeviceOp, batch: &Batch, archive: &mut Archive) -> Item<Note> {
        let region = self
            .regions
            .of_site(&batch.sites, op.site, Work::Op(op.kind));
        let mut attributes = Vec::from_iter(self.place(op.site, op.location, batch, archive));
        attributes.extend(
            op.correlation
                .map(|id| archive.number(Fact::Correlation, id)),
        );
        attributes.extend(op.bytes.map(|bytes| archive.number(Fact::Bytes, bytes)));
        attributes.extend(
            op.direction
                .map(|direction| archive.words(Fact::Direction, direction)),
        );
        attributes.extend(
            op.shape
                .into_iter()
                .flat_map(Fact::of_shape)
                .map(|(fact, n)| archive.number(fact, n)),
        );
        let mut item = Item::span(Kind::Op, region, op.start_ns, op.end_ns);
        item.note = note(attributes);
        item
    }

    /// Returns an attribute with the file and line of `place`, if those differ from the region's.
    fn place(
        &mut self,
        site: SiteRef,
        place: SiteRef,
        batch: &Batch,
        archive: &mut Archive,
    ) -> Option<(u32, Value)> {
        let [own, other] =
            [site, place].map(|site| (&batch.sites[site].file, batch.sites[site].line));
        if own == other {
            return None;
        }
        let id = self.places.get(&batch.sites, place, |place| {
            let file = archive.string(place.file.as_ref()?);
            let line = place.line.unwrap_or(0);
            Some(archive.add(Id::Place, |id| Definition::SourceCodeLocation {
                id,
                file,
                line,
            }))
        });
        Some(archive.attribute(Fact::Place, Value::Place(id?)))
    }

    fn counter(&mut self, counter: &Counter, archive: &mut Archive) -> Item<Note> {
        let [name, unit, description] = [
            &counter.name,
            counter.unit.as_deref().unwrap_or_default(),
            "",
        ]
        .map(|text| archive.string(text));
        forget_if_full(&mut self.metrics);
        let metric = *self.metrics.entry((name, unit)).or_insert_with(|| {
            let id = archive.add(Id::Metric, |id| Definition::MetricMember {
                id,
                name,
                description,
                kind: metric::KIND_USER,
                mode: metric::MODE_ABSOLUTE_POINT,
                value_type: value_type::DOUBLE,
                base: metric::BASE_DECIMAL,
                exponent: 0,
                unit,
            });
            let occurrence = metric::ASYNCHRONOUS;
            let recorder_kind = Some(recorder::ABSTRACT);
            archive.define(Definition::MetricClass {
                id,
                members: Few(vec![id]),
                occurrence,
                recorder_kind,
            });
            id
        });
        Item::point(
            counter.time_ns,
            Note::of(
                Event::Metric {
                    metric,
                    readings: Few(vec![Reading(counter.value)]),
                },
                [],
            ),
        )
    }

    fn parameter(
        &mut self,
        Parameter {
            time_ns,
            name,
            value,
            ..
        }: &Parameter,
        archive: &mut Archive,
    ) -> Item<Note> {
        let kind = match value {
            ParameterValue::Number(Number::Signed(_)) => parameter::SIGNED,
            ParameterValue::Number(Number::Unsigned(_)) => parameter::UNSIGNED,
            _ => parameter::STRING,
        };
        let name = archive.string(name);
        forget_if_full(&mut self.parameters);
        let define = || archive.add(Id::Parameter, |id| Definition::Parameter { id, name, kind });
        let parameter = *self.parameters.entry((name, kind)).or_insert_with(define);
        let event = match *value {
            ParameterValue::Number(Number::Signed(value)) => {
                Event::ParameterSigned { parameter, value }
            }
            ParameterValue::Number(Number::Unsigned(value)) => {
                Event::ParameterUnsigned { parameter, value }
            }
            _ => Event::ParameterString {
                parameter,
                text: archive.string(&value.to_string()),
            },
        };
        let real = match *value {
            ParameterValue::Number(Number::Real(value)) => {
                Some(archive.attribute(Fact::Real, Value::Real(value)))
            }
            _ => None,
        };
        Item::point(*time_ns, Note::of(event, real))
    }
}

fn forget_if_full<K>(ids: &mut FxHashMap<K, u32>) {
    if ids.len() == MAX_REMEMBERED {
        ids.clear();
    }
}

fn note(attributes: Attributes) -> Option<Box<Note>> {
    (!attributes.is_empty()).then(|| {
        Box::new(Note {
            attributes,
            ..Note::default()
        })
    })
}

/// Returns a span's arguments as JSON, unless it has only those that are written anyway:
/// parameters, which become events, and a category, which goes with its region.
fn arguments(span: &Span, batch: &Batch) -> Option<String> {
    let mut columns = carried::span_columns(batch, span).peekable();
    let has_others = matches!(span.detail, Detail::Payload(_) | Detail::Resumed)
        || span.arguments.is_some() && span.kind == SpanKind::Api
        || columns.peek().is_some();
    has_others.then(|| {
        let mut arguments = span_arguments(batch, span).unwrap_or_default();
        arguments.extend(columns);
        serde_json::Value::from(arguments).to_string()
    })
}
