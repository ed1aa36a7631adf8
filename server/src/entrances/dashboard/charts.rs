//! The geometry of plots, which templates draw as SVG in a box of 100 by 100.

use paddock_protocol::api::UsageSample;

use crate::trail::summary::{SLICES, Slice};

pub struct Plot {
    pub title: &'static str,
    pub latest: String,
    pub top: String,
    /// The points of an SVG polyline.
    pub points: String,
}

pub struct Bar {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
    pub class: &'static str,
    pub count: u32,
}

impl Plot {
    /// The plot is at least as high as `floor`.
    pub fn of(
        title: &'static str,
        samples: &[UsageSample],
        floor: f64,
        value: fn(&UsageSample) -> f64,
        show: fn(f64) -> String,
    ) -> Option<Self> {
        let (first, last) = samples.first().zip(samples.last()).filter(|_| samples.len() > 1)?;
        let top = samples.iter().map(value).fold(floor, f64::max);
        let span = (last.time - first.time).as_seconds_f64().max(1.0);
        let point = |sample: &UsageSample| {
            format!(
                "{:.2},{:.2}",
                (sample.time - first.time).as_seconds_f64() / span * 100.0,
                99.0 - value(sample) / top * 97.0
            )
        };
        Some(Self {
            title,
            latest: show(value(last)),
            top: show(top),
            points: samples.iter().map(point).collect::<Vec<_>>().join(" "),
        })
    }
}

pub fn bytes(count: f64) -> String {
    let power = (count.max(1.0).log2() / 10.0).min(4.0) as usize;
    let amount = count / 1024f64.powi(power as i32);
    format!(
        "{amount:.0$} {1}",
        usize::from(power > 0 && amount < 10.0),
        ["B", "KiB", "MiB", "GiB", "TiB"][power]
    )
}

/// A stack of bars for each slice of time.
pub fn bars(slices: &[Slice]) -> Vec<Bar> {
    let parts = |slice: &Slice| {
        [("denied", slice.denied), ("evidence", slice.evidence), ("claim", slice.claims)]
    };
    // Bars grow with the square root, so that one denial still shows beside a thousand files.
    let size = |count: u32| f64::from(count).sqrt();
    let top = slices
        .iter()
        .map(|slice| parts(slice).map(|(_, count)| size(count)).iter().sum())
        .fold(1.0, f64::max);
    let step = 100.0 / f64::from(SLICES);
    let mut bars = Vec::new();
    for slice in slices {
        let mut y = 100.0;
        for (class, count) in parts(slice).into_iter().filter(|(_, count)| *count > 0) {
            let height = size(count) / top * 100.0;
            y -= height;
            bars.push(Bar {
                x: f64::from(slice.index) * step,
                y,
                width: step * 0.8,
                height,
                class,
                count,
            });
        }
    }
    bars
}
