use lanescope_model::{Counter, DeviceOp, Role, Sampled, Site, SiteRef};

use super::*;
use crate::summary::{KernelMetrics, Limit};

const SAMPLE_NS: i64 = 1000;

/// A kernel's name, its start and end, and the bytes that it moves in a nanosecond, of a peak of
/// 10.
type Dispatch = (&'static str, i64, i64, f64);

/// The ops are on device 0, and each of the `tiles` has its share of their bytes in its own
/// samples.
fn estimate(dispatches: &[Dispatch], tiles: &[&str]) -> Vec<KernelMetrics> {
    let mut batch = Batch::default();
    for (name, start_ns, end_ns, _) in dispatches.iter().copied() {
        batch.device_ops.push(DeviceOp {
            device: "0".into(),
            stream: 0,
            kind: OpKind::Kernel,
            site: batch.sites.add(Site::named(name)),
            location: SiteRef::UNKNOWN,
            start_ns,
            end_ns,
            bytes: None,
            direction: None,
            pageable: None,
            shape: None,
            correlation: None,
            launch: None,
            graph_node: None,
            queued: None,
        });
    }
    let metric = |name: &str, summing, role| {
        Arc::new(Metric {
            name: name.into(),
            unit: None,
            summing,
            role,
        })
    };
    let metrics = [
        metric("bytes", Summing::Sum, Role::MemoryBytes),
        metric("use", Summing::Mean, Role::Bandwidth),
    ];
    for (tile, time_ns) in tiles
        .iter()
        .flat_map(|tile| (0..100).rev().map(move |index| (tile, index * SAMPLE_NS)))
    {
        let within = |(_, start, end, rate): &Dispatch| {
            ((time_ns + SAMPLE_NS).min(*end) - time_ns.max(*start)).max(0) as f64 * rate
        };
        let bytes: f64 = dispatches.iter().map(within).sum();
        for (metric, value) in metrics
            .iter()
            .zip([bytes / tiles.len() as f64, bytes * 10.0 / SAMPLE_NS as f64])
        {
            let sampled = Some(Sampled {
                metric: metric.clone(),
                duration_ns: SAMPLE_NS,
            });
            let device = Some((*tile).into());
            let name = metric.name.clone();
            batch.counters.push(Counter {
                device,
                name,
                time_ns,
                value,
                unit: None,
                sampled,
            });
        }
    }
    let mut kernels = Kernels::default();
    let mut state = InProcess::default();
    kernels.add(&mut state, &mut batch).unwrap();
    kernels.end_process(state, &Process::default()).unwrap();
    kernels.into_rows(&[])
}

fn figures(kernel: &KernelMetrics) -> (&str, Option<i64>, Option<i64>, Option<Withheld>) {
    let whole = |value: Option<f64>| value.map(|value| value.round() as i64);
    (
        &kernel.name,
        whole(kernel.memory_bytes),
        whole(kernel.bandwidth_percent),
        kernel.withheld,
    )
}

#[test]
fn long_kernels_get_their_own_figures_whatever_lies_beside_them() {
    let dispatches = [
        ("copy", 300, 5800, 9.0),
        ("math", 5800, 12_100, 1.0),
        ("copy", 20_750, 26_250, 9.0),
    ];
    for tiles in [&["0"][..], &["0.0", "0.1"]] {
        let found = estimate(&dispatches, tiles);
        assert_eq!(
            Vec::from_iter(found.iter().map(figures)),
            [
                ("copy", Some(49_500), Some(90), None),
                ("math", Some(6300), Some(10), None)
            ]
        );
        assert_eq!(
            (found[0].limit, found[0].estimate, found[1].limit),
            (Some(Limit::Memory), true, None)
        );
    }
}

#[test]
fn short_and_overlapping_kernels_get_none() {
    let mut dispatches = vec![
        ("a", 0, 9000, 1.0),
        ("b", 500, 9500, 1.0),
        ("late", 200_000, 300_000, 1.0),
    ];
    dispatches
        .extend((20..90).map(|index| ("short", index * SAMPLE_NS, (index + 1) * SAMPLE_NS, 9.0)));
    let withheld = |name, reason| (name, None, None, Some(reason));
    assert_eq!(
        Vec::from_iter(estimate(&dispatches, &["0"]).iter().map(figures)),
        [
            withheld("a", Withheld::Overlapping),
            withheld("b", Withheld::Overlapping),
            withheld("late", Withheld::TooFewSamples),
            withheld("short", Withheld::Short),
        ]
    );
}

#[test]
fn another_device_s_samples_say_nothing() {
    assert_eq!(
        estimate(&[("copy", 0, 9000, 9.0)], &["1"])[0].withheld,
        Some(Withheld::TooFewSamples)
    );
}
