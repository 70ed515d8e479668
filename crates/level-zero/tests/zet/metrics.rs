use std::thread::sleep;
use std::time::Duration;

use lanescope_level_zero::zet::*;
use lanescope_level_zero::*;

use crate::rig::{Loader, READ_BYTES, Rig, column, on, total};

const BOTH: &[Loader] = &[Loader::Old, Loader::New];
const NEW: &[Loader] = &[Loader::New];
const ENABLED: (&str, &str) = ("ZET_ENABLE_METRICS", "1");
const PERIOD: Duration = Duration::from_millis(1);
const READ: &str = "GPU_MEMORY_BYTE_READ";

/// What a query of `group` counts around a kernel of ten items.
fn count(rig: &Rig, group: &MetricGroup) -> Reports {
    let activation = rig
        .context
        .activate(&rig.device, std::slice::from_ref(group))
        .unwrap();
    let query = activation
        .query_pool(&rig.context, group, QueryKind::Performance, 1)
        .unwrap()
        .query()
        .unwrap();
    let list = rig.list();
    list.begin_query(&query).unwrap();
    rig.launch(&list, 10);
    list.end_query(&query, None).unwrap();
    query.read().unwrap()
}

#[test]
fn a_missing_loader_is_an_error() {
    // SAFETY: there is no such file.
    let opened = unsafe { Api::open_at("/no/such/libze_loader.so".as_ref()) };
    assert!(matches!(opened, Err(Error::NoLoader(reason)) if reason.contains("/no/such")));
}

#[test]
fn what_an_old_loader_lacks_is_an_error() {
    on(&[Loader::Old], &[], |rig| {
        assert_eq!(
            rig.device.enable_metrics(),
            Err(Error::Missing("zetDeviceEnableMetricsExp"))
        );
        assert!(rig.device.programmables().unwrap_err().is_unsupported());
        assert!(
            rig.device
                .enabled_metric_groups()
                .unwrap_err()
                .fix
                .contains("ZET_ENABLE_METRICS=1")
        );
    });
}

#[test]
fn groups_describe_themselves_once_enabled() {
    on(NEW, &[], |rig| {
        assert_eq!(
            rig.device.metric_groups().unwrap_err().status(),
            Some(ZE_RESULT_ERROR_UNINITIALIZED)
        );
        rig.device.enable_metrics().unwrap();
        let groups = ["ComputeBasic", "MemoryProfile", "EuStallSampling"]
            .map(|name| rig.group(name, Sampling::Time));
        let metrics = groups[0].metrics().unwrap();
        assert_eq!(
            groups[0].properties().unwrap().metric_count as usize,
            metrics.len()
        );
        let first = metrics[0].properties().unwrap();
        assert_eq!(
            (&*first.name, &*first.unit, first.kind),
            ("GpuTime", "ns", ZET_METRIC_TYPE_DURATION)
        );
        assert_eq!(
            groups[0].clock().unwrap(),
            MetricClock {
                hertz: 12_000_048,
                valid_bits: 36
            }
        );
        assert_eq!(
            groups[0].type_flags().unwrap(),
            ZET_METRIC_GROUP_TYPE_EXP_FLAG_MARKER
        );
        assert_ne!(groups[0].source().unwrap(), groups[2].source().unwrap());

        let (device, metric) = groups[0].device_and_metric_timestamps().unwrap();
        sleep(PERIOD);
        assert!(
            device == metric
                && groups[0].host_and_metric_timestamps().unwrap().1 >= metric + 12_000
        );

        let raw = |set: &Vec<MetricGroup>| set.iter().map(MetricGroup::raw).collect::<Vec<_>>();
        let sets: Vec<_> = rig
            .device
            .concurrent_groups(&groups)
            .unwrap()
            .iter()
            .map(raw)
            .collect();
        assert_eq!(
            sets,
            [
                vec![groups[0].raw(), groups[2].raw()],
                vec![groups[1].raw()]
            ]
        );
        assert!(rig.context.activate(&rig.device, &groups[..2]).is_err());

        rig.device.disable_metrics().unwrap();
        assert!(rig.device.metric_groups().is_err());
    });
}

#[test]
fn a_streamer_sees_work_and_markers_on_each_tile() {
    on(BOTH, &[ENABLED, ("ZE_SIM", "tiles=2")], |rig| {
        let group = rig.group("ComputeBasic", Sampling::Time);
        let event = rig.context.events(1).unwrap().remove(0);
        let activation = rig
            .context
            .activate(&rig.device, std::slice::from_ref(&group))
            .unwrap();
        let mut streamer = activation
            .streamer(&group, PERIOD + Duration::from_nanos(7), 2, Some(&event))
            .unwrap();
        assert_eq!(streamer.period(), PERIOD);
        let list = rig.list();
        rig.launch(&list, 1000);
        list.mark_stream(&streamer, 77).unwrap();
        assert!(event.wait(Duration::from_secs(30)).unwrap());
        sleep(3 * PERIOD);

        let reports = streamer.read(u32::MAX).unwrap();
        let Calculated { sets, has_dropped } = reports.calculate_sets(Calculation::Values).unwrap();
        assert_eq!(
            sets.iter()
                .map(|set| total(&group, set, READ))
                .collect::<Vec<_>>(),
            [500 * READ_BYTES; 2]
        );
        assert!(!has_dropped && column(&group, &sets[0], "StreamMarker").contains(&77.0));
        let maxima = reports.calculate_sets(Calculation::Maxima).unwrap().sets;
        assert_eq!(column(&group, &maxima[0], "XVE_ACTIVE")[0], 100.0);
    });
}

#[test]
fn overflow_is_a_flag() {
    on(BOTH, &[ENABLED, ("ZE_SIM", "buffer=2")], |rig| {
        let group = rig.group("ComputeBasic", Sampling::Time);
        let activation = rig
            .context
            .activate(&rig.device, std::slice::from_ref(&group))
            .unwrap();
        let mut streamer = activation.streamer(&group, PERIOD, 1, None).unwrap();
        sleep(10 * PERIOD);
        let calculated = streamer
            .read(u32::MAX)
            .unwrap()
            .calculate(Calculation::Values)
            .unwrap();
        assert!(calculated.has_dropped);
        assert_eq!(column(&group, &calculated.sets[0], "GpuTime"), [1e6; 2]);
    });
}

#[test]
fn a_query_counts_and_can_be_used_again() {
    on(BOTH, &[ENABLED], |rig| {
        let group = rig.group("ComputeBasic", Sampling::Event);
        let event = rig.context.events(1).unwrap().remove(0);
        let activation = rig
            .context
            .activate(&rig.device, std::slice::from_ref(&group))
            .unwrap();
        let mut pool = activation
            .query_pool(&rig.context, &group, QueryKind::Performance, 1)
            .unwrap();
        let mut query = pool.query().unwrap();
        let list = rig.list();
        assert!(matches!(pool.query(), Err(Error::Invalid(_))));
        for items in [10, 25] {
            list.begin_query(&query).unwrap();
            rig.launch(&list, items);
            list.metric_memory_barrier().unwrap();
            assert!(!event.is_signalled().unwrap());
            list.end_query(&query, Some(&event)).unwrap();
            assert!(event.is_signalled().unwrap());
            let sets = query
                .read()
                .unwrap()
                .calculate(Calculation::Values)
                .unwrap()
                .sets;
            assert_eq!(total(&group, &sets[0], READ), u64::from(items) * READ_BYTES);
            query.reset().and(event.reset()).unwrap();
            assert!(query.read().is_err());
        }
    });
}

#[test]
fn exported_data_gives_the_same_values() {
    on(NEW, &[ENABLED], |rig| {
        let reports = count(&rig, &rig.group("MemoryProfile", Sampling::Event));
        let exported = reports.export().unwrap();
        let expected = reports.calculate_sets(Calculation::Values).unwrap();
        assert!(!expected.sets[0].is_empty());
        assert_eq!(
            exported
                .calculate(&rig.driver, Calculation::Values, 0)
                .unwrap(),
            expected
        );
        assert!(
            exported
                .calculate(&rig.driver, Calculation::Values, 1)
                .unwrap()
                .sets
                .concat()
                .is_empty()
        );
    });
}

#[test]
fn handles_outlive_their_parents_and_are_all_released() {
    on(
        NEW,
        &[],
        |Rig {
             device, context, ..
         }| {
            device.enable_metrics().unwrap();
            let group = device
                .metric_group("ComputeBasic", Sampling::Event)
                .unwrap()
                .unwrap();
            let activation = context
                .activate(&device, std::slice::from_ref(&group))
                .unwrap();
            assert!(matches!(
                context.activate(&device, &[]),
                Err(Error::Invalid(_))
            ));
            let mut query = activation
                .query_pool(&context, &group, QueryKind::Performance, 4)
                .unwrap()
                .query()
                .unwrap();
            drop((context, activation, group));
            query.reset().unwrap();
            // The simulator refuses this while there is a pool or an active group, and keeps a pool
            // that has a query.
            assert_eq!(
                device.disable_metrics().unwrap_err().status(),
                Some(ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE)
            );
            drop(query);
            device.disable_metrics().unwrap();
        },
    );
}

#[test]
fn users_make_metrics_and_groups() {
    on(NEW, &[ENABLED], |rig| {
        let [bytes, groups] = &rig.device.programmables().unwrap()[..] else {
            panic!("there are two templates")
        };
        assert_eq!(bytes.properties().unwrap().name, "MemoryBytes");
        let direction = bytes.parameters().unwrap().remove(0);
        let written = &direction.choices[1];
        assert_eq!(
            (direction.default, written.min, &*written.description),
            (Value::U32(0), Value::U32(1), "written")
        );
        let range = groups.parameters().unwrap().remove(0).choices.remove(0);
        assert_eq!((range.min, range.max), (Value::U64(1), Value::U64(1024)));

        let make = |template: &Programmable, value, name| {
            template.metrics(&[value], name, "").unwrap().remove(0)
        };
        let stored = make(bytes, written.min, "stored");
        let quarter = make(groups, Value::U64(4), "quarter");
        let mut builder = rig
            .device
            .group_builder("mine", "", Sampling::Event)
            .unwrap();
        let predefined = rig
            .group("ComputeBasic", Sampling::Event)
            .metrics()
            .unwrap()
            .remove(0);
        assert_eq!(
            builder.add(&predefined),
            Err(Error::Rejected(
                "the metric belongs to a predefined group".into()
            ))
        );
        builder
            .add(&stored)
            .and(builder.add(&quarter))
            .and(builder.remove(&stored))
            .unwrap();
        let mine = builder.close().unwrap();
        let raw = quarter.raw();
        drop(quarter);
        assert_eq!(
            count(&rig, &mine)
                .calculate(Calculation::Values)
                .unwrap()
                .sets,
            [[Value::F64(2.5)]]
        );
        drop(mine);
        // SAFETY: the simulator checks its handles.
        let status = unsafe { rig.api.functions().zetMetricDestroyExp.unwrap()(raw) };
        assert_ne!(status, ZE_RESULT_SUCCESS, "the metric went with its group");

        let packed = rig
            .device
            .groups_from_metrics(&[stored], "packed", "")
            .unwrap()
            .remove(0);
        assert_eq!(packed.properties().unwrap().name, "packed0");
        assert_eq!(
            count(&rig, &packed)
                .calculate(Calculation::Values)
                .unwrap()
                .sets,
            [[Value::U64(40)]]
        );
        assert!(matches!(
            bytes.metrics(&[], &"x".repeat(256), ""),
            Err(Error::Invalid(_))
        ));
    });
}

#[test]
fn a_tracer_is_decoded_in_parts() {
    on(NEW, &[ENABLED], |rig| {
        let groups = [rig.group("KernelTrace", Sampling::Tracer)];
        let mut tracer = rig
            .context
            .activate(&rig.device, &groups)
            .unwrap()
            .tracer(&groups, 1, None)
            .unwrap();
        let list = rig.list();
        rig.launch(&list, 1);
        tracer.enable(true).unwrap();
        rig.launch(&list, 6);
        list.mark(&groups[0], 99).unwrap();
        sleep(PERIOD);
        tracer.disable(true).unwrap();

        let mut data = tracer.read().unwrap().unwrap();
        let mut decoder = tracer.decoder().unwrap();
        assert!(tracer.read().unwrap().is_none());
        let metrics = decoder.metrics().unwrap();
        let name = |entry: &Entry| metrics[entry.metric].properties().unwrap().name;
        let mut next = || {
            let entries = decoder.decode(&mut data, &metrics, 2).unwrap().concat();
            entries
                .iter()
                .map(|entry| format!("{} {}", name(entry), entry.value.as_f64()))
                .collect::<Vec<_>>()
        };
        assert_eq!(next(), ["KernelStart 6", "KernelEnd 6"]);
        assert_eq!(next(), ["Marker 99"]);
        assert!(next().is_empty());
    });
}
