//! Shuffling without a table.
//!
//! A Feistel network splits a number's bits into two halves and, in each round, mixes a keyed hash
//! of one half into the other. Every round can be undone, so the network is a permutation of the
//! numbers with that many bits. Applying it again until the result is below the sample count
//! (cycle walking) makes it a permutation of the samples.

use ashloom_core::Key;

const FEISTEL_ROUNDS: u64 = 8;

/// The shuffled order of samples. Each epoch visits every sample once, in an order that depends on
/// the seed and the epoch alone.
///
/// The order is computed on demand, so it holds no table however many samples there are.
///
/// ```
/// use ashloom_train::data::SampleOrder;
///
/// let order = SampleOrder::new(7, 4);
/// let mut second_epoch: Vec<u64> = (4..8).map(|position| order.index(position)).collect();
/// second_epoch.sort();
/// assert_eq!(second_epoch, [0, 1, 2, 3]);
/// ```
#[doc(alias("RandomSampler", "shuffle"))]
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
        let epoch = position / self.count;
        let epoch_key = self.key.at(epoch);

        let index_bits = u64::BITS - (self.count - 1).leading_zeros();
        let half_bits = index_bits.div_ceil(2).max(2);

        let mut index = position % self.count;
        loop {
            index = feistel(epoch_key, half_bits, index);
            if index < self.count {
                return index;
            }
        }
    }
}

/// A permutation, chosen by `key`, of the numbers with `2 * half_bits` bits.
fn feistel(key: Key, half_bits: u32, number: u64) -> u64 {
    let mask = (1 << half_bits) - 1;
    let mut left = number >> half_bits;
    let mut right = number & mask;
    for round in 0..FEISTEL_ROUNDS {
        let mixed = left ^ (key.at(round).at(right).bits() & mask);
        left = right;
        right = mixed;
    }
    (left << half_bits) | right
}

#[test]
fn each_epoch_is_another_permutation() {
    for count in [1, 2, 3, 16, 17, 100, 1025] {
        let shuffled = |seed, epoch: u64| -> Vec<u64> {
            let order = SampleOrder::new(seed, count);
            (0..count).map(|i| order.index(epoch * count + i)).collect()
        };
        let mut sorted = shuffled(1, 3);
        sorted.sort_unstable();
        assert_eq!(sorted, (0..count).collect::<Vec<_>>());

        // Two orders of only a few samples may be equal by chance.
        if count >= 16 {
            assert_ne!(shuffled(1, 0), shuffled(1, 1));
            assert_ne!(shuffled(1, 0), shuffled(2, 0));
            assert_ne!(shuffled(1, 0), sorted);
        }
    }
    assert!(SampleOrder::new(0, u64::MAX).index(5) < u64::MAX);
}
