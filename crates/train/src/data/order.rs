use ashloom_core::Key;

/// The order of samples: each epoch visits every one once, in an order that depends on the seed and the epoch alone.
///
/// It is a keyed permutation, computed on demand, so it holds no table however many samples there are.
#[derive(Clone, Copy, Debug)]
pub struct SampleOrder {
    key: Key,
    count: u64,
}

impl SampleOrder {
    /// The order of `count` samples.
    pub fn new(seed: u64, count: u64) -> Self {
        Self {
            key: Key::new(seed).named("order"),
            count: count.max(1),
        }
    }

    /// The sample at `position`, which counts from the start of the run across epochs.
    pub fn index(&self, position: u64) -> u64 {
        let key = self.key.at(position / self.count);
        let half_bits = (u64::BITS - (self.count - 1).leading_zeros())
            .div_ceil(2)
            .max(2);
        let mask = (1 << half_bits) - 1;
        // A Feistel network permutes a power of four; applying it until the result is in range permutes `0..count`.
        let mut index = position % self.count;
        loop {
            let halves = (index >> half_bits, index & mask);
            let (left, right) = (0..8).fold(halves, |(left, right), round| {
                (right, left ^ (key.at(round).at(right).bits() & mask))
            });
            index = left << half_bits | right;
            if index < self.count {
                return index;
            }
        }
    }
}

#[test]
fn each_epoch_is_another_permutation() {
    for count in [1, 2, 3, 16, 17, 100, 1025] {
        let epoch = |seed, epoch: u64| -> Vec<u64> {
            (0..count)
                .map(|at| SampleOrder::new(seed, count).index(epoch * count + at))
                .collect()
        };
        let mut sorted = epoch(1, 3);
        sorted.sort_unstable();
        assert_eq!(sorted, (0..count).collect::<Vec<_>>());
        assert!(
            count < 16
                || (epoch(1, 0) != epoch(1, 1)
                    && epoch(1, 0) != epoch(2, 0)
                    && epoch(1, 0) != sorted)
        );
    }
    assert!(SampleOrder::new(0, u64::MAX).index(5) < u64::MAX);
}
