//! One metric over a run, thinned to a bounded size in one pass.
//!
//! Consecutive values form buckets. A bucket keeps its lowest and its highest value with their own steps, so a spike of one
//! step in a million still shows, at its height and in its place.

use serde::Serialize;

/// A value, with the step and the tokens at which it was logged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Point {
    pub step: u64,
    pub tokens: u64,
    pub value: f64,
}

#[derive(Clone, Copy)]
struct Bucket {
    low: Point,
    high: Point,
    last: Point,
    sum: f64,
    count: u64,
}

impl Bucket {
    fn of(point: Point) -> Self {
        Self {
            low: point,
            high: point,
            last: point,
            sum: point.value,
            count: 1,
        }
    }

    fn absorb(&mut self, later: Self) {
        if later.low.value < self.low.value {
            self.low = later.low;
        }
        if later.high.value > self.high.value {
            self.high = later.high;
        }
        self.last = later.last;
        self.sum += later.sum;
        self.count += later.count;
    }
}

pub(super) struct Series {
    buckets: Vec<Bucket>,
    /// The values in a full bucket.
    bucket_len: u64,
}

/// Points as the page reads them.
#[derive(Default, Serialize)]
pub(super) struct Columns {
    steps: Vec<u64>,
    tokens: Vec<u64>,
    values: Vec<f64>,
}

#[derive(Serialize)]
pub(super) struct Drawn {
    /// Every value, or each bucket's extremes.
    points: Columns,
    /// Each bucket's mean, if values were left out.
    means: Option<Columns>,
    last: Option<f64>,
}

impl Series {
    /// More than a chart has pixels.
    pub(super) const MAX_BUCKETS: usize = 2048;
    /// About what a bucket takes in the page, at most.
    pub(super) const BUCKET_BYTES: usize = 110;

    pub(super) fn new() -> Self {
        Self {
            buckets: Vec::new(),
            bucket_len: 1,
        }
    }

    pub(super) fn add(&mut self, point: Point) {
        if let Some(last) = self.buckets.last_mut()
            && last.count < self.bucket_len
        {
            return last.absorb(Bucket::of(point));
        }
        if self.buckets.len() == Self::MAX_BUCKETS {
            self.halve();
        }
        self.buckets.push(Bucket::of(point));
    }

    fn halve(&mut self) {
        let merge = |pair: &[Bucket]| {
            let mut merged = pair[0];
            if let Some(&second) = pair.get(1) {
                merged.absorb(second);
            }
            merged
        };
        self.buckets = self.buckets.chunks(2).map(merge).collect();
        self.bucket_len *= 2;
    }

    pub(super) fn drawn(mut self, most_buckets: usize) -> Drawn {
        while self.buckets.len() > most_buckets.max(1) {
            self.halve();
        }

        let mut points = Columns::default();
        let mut means = Columns::default();
        for bucket in &self.buckets {
            let mut extremes = vec![bucket.low, bucket.high];
            extremes.sort_by_key(|point| point.step);
            extremes.dedup();
            for point in extremes {
                points.push(point);
            }
            means.push(Point {
                value: bucket.sum / bucket.count as f64,
                ..bucket.last
            });
        }
        Drawn {
            points,
            means: (self.bucket_len > 1).then_some(means),
            last: self.buckets.last().map(|bucket| rounded(bucket.last.value)),
        }
    }
}

impl Columns {
    fn push(&mut self, point: Point) {
        self.steps.push(point.step);
        self.tokens.push(point.tokens);
        self.values.push(rounded(point.value));
    }
}

/// Six digits are more than the page shows, and take a third of the room.
fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().unwrap_or(value)
}

#[test]
fn one_high_and_one_low_step_in_a_million_keep_their_places() {
    let mut series = Series::new();
    for step in 1..=1_000_000 {
        let value = match step {
            123_457 => 9.5,
            700_001 => 0.25,
            _ => 2.0 + (step % 7) as f64 / 100.0,
        };
        series.add(Point {
            step,
            tokens: 10 * step,
            value,
        });
    }
    let Drawn { points, means, .. } = series.drawn(100);
    assert!(points.steps.len() <= 200 && points.steps.is_sorted());
    for (step, value) in [(123_457, 9.5), (700_001, 0.25)] {
        let at = points.steps.binary_search(&step).unwrap();
        assert_eq!(points.values[at], value);
        assert_eq!(points.tokens[at], 10 * step);
    }
    assert!(
        means
            .unwrap()
            .values
            .iter()
            .all(|mean| (mean - 2.03).abs() < 1e-3)
    );
}
