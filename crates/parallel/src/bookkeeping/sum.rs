//! A number that is summed over micro-batches and ranks.

/// The integer that stands for 1 in an exact sum.
const SCALE: f64 = (1u128 << 64) as f64;
/// A larger addend is taken for one that is not finite, so that no number of them can overflow.
const MAX_ADDEND: f64 = (1u64 << 36) as f64;
/// Ranks add `f64`s. An integer travels in limbs so short that their sums over 2^27 ranks are exact.
const LIMB_BITS: u32 = 26;
const LIMBS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sum {
    Float(f64),
    /// In units of 2^-64, in which order cannot matter. `None` stands for a sum that is not finite.
    Exact(Option<i128>),
}

impl Sum {
    pub(super) fn zero(is_exact: bool) -> Self {
        if is_exact {
            Self::Exact(Some(0))
        } else {
            Self::Float(0.0)
        }
    }

    pub(super) fn add(&mut self, addend: f64) {
        match self {
            Self::Float(sum) => *sum += addend,
            Self::Exact(sum) if addend.abs() < MAX_ADDEND => {
                *sum = sum.and_then(|sum| sum.checked_add((addend * SCALE).round() as i128));
            }
            Self::Exact(sum) => *sum = None,
        }
    }

    pub(super) fn value(self) -> f64 {
        match self {
            Self::Float(sum) => sum,
            Self::Exact(Some(sum)) => sum as f64 / SCALE,
            Self::Exact(None) => f64::NAN,
        }
    }

    /// Appends the numbers that ranks add up.
    pub(super) fn encode(self, numbers: &mut Vec<f64>) {
        match self {
            Self::Float(sum) => numbers.push(sum),
            Self::Exact(None) => numbers.extend([f64::NAN; LIMBS as usize]),
            Self::Exact(Some(sum)) => {
                // The first limb has the sign.
                numbers.push((sum >> (LIMB_BITS * (LIMBS - 1))) as f64);
                for limb in (0..LIMBS - 1).rev() {
                    numbers.push((sum >> (LIMB_BITS * limb) & ((1 << LIMB_BITS) - 1)) as f64);
                }
            }
        }
    }

    /// Takes the sum of what [`Sum::encode`] gave on all ranks from the front of `numbers`.
    pub(super) fn decode(is_exact: bool, numbers: &mut impl Iterator<Item = f64>) -> Self {
        if !is_exact {
            return Self::Float(numbers.next().unwrap_or(f64::NAN));
        }
        let mut sum = Some(0i128);
        for limb in numbers.take(LIMBS as usize) {
            let shifted = sum
                .filter(|_| limb.is_finite())
                .and_then(|sum| sum.checked_mul(1 << LIMB_BITS));
            sum = shifted.and_then(|sum| sum.checked_add(limb as i128));
        }
        Self::Exact(sum)
    }
}

#[test]
fn an_exact_sum_is_the_same_however_its_addends_are_divided_among_ranks() {
    let addends = [1e9, 0.1, -1e9, -3e-12, 7.25, -8.0];
    let over_ranks = |per_rank: usize| {
        let mut totals = [0.0; LIMBS as usize];
        for of_rank in addends.chunks(per_rank) {
            let mut sum = Sum::zero(true);
            let mut limbs = Vec::new();
            for &addend in of_rank {
                sum.add(addend);
            }
            sum.encode(&mut limbs);
            for (total, limb) in totals.iter_mut().zip(limbs) {
                *total += limb;
            }
        }
        Sum::decode(true, &mut totals.into_iter())
    };
    assert!((1..6).all(|per_rank| over_ranks(per_rank) == over_ranks(6)));
    assert!((over_ranks(1).value() + 0.650_000_000_003).abs() < 1e-15);
}
