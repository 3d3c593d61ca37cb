//! Output buffers, and the cutting of row-wise work into tasks.

use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use crate::simd::{LANES, Slot};

/// Values per task. A kernel that sums over a task cuts at exactly this size, so that its sums ignore the thread count.
pub(crate) const TASK_VALUES: usize = 32 * 1024;
/// Fewer values than this do not outweigh handing them to another thread.
const LEAST_TASK_VALUES: usize = 4 * 1024;

pub(crate) type Unwritten = MaybeUninit<f32>;

/// `0..len` in pieces of `step`.
pub(crate) fn spans(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

/// The values per task that give every thread an equal share of `len` values, in whole rows of `width`.
///
/// This depends on the number of threads, so no result may depend on where a task ends.
pub(crate) fn even_task_len(len: usize, width: usize) -> usize {
    let even_tasks = len
        .div_ceil(TASK_VALUES)
        .next_multiple_of(rayon::current_num_threads());
    let tasks = even_tasks.min(len / LEAST_TASK_VALUES).max(1);
    let rows = (len / width).div_ceil(tasks).max(1);
    if width < LANES {
        // Tasks then consist of whole vectors, and share no cache line.
        rows.next_multiple_of(LANES) * width
    } else {
        rows * width
    }
}

/// A vector whose values `write` provides, without the pass over memory that zeroing would cost.
///
/// # Safety
/// `write` must store to every element.
pub(crate) unsafe fn written_by<R>(
    len: usize,
    write: impl FnOnce(&mut [Unwritten]) -> R,
) -> (Vec<f32>, R) {
    let mut values = Vec::with_capacity(len);
    let unwritten = &mut values.spare_capacity_mut()[..len];
    if cfg!(debug_assertions) {
        // Tests then see a missed element.
        unwritten.fill(MaybeUninit::new(f32::NAN));
    }
    let result = write(unwritten);
    // SAFETY: the capacity is at least `len`, and the caller wrote every element.
    unsafe { values.set_len(len) };
    (values, result)
}

/// Runs `task` in parallel on runs of whole rows of `values`, given with their row numbers; results are in order.
///
/// The runs depend on the number of threads. To sum over rows, use [`for_fixed_rows`].
pub(crate) fn for_rows<S: Slot, R: Send>(
    values: &mut [S],
    width: usize,
    task: impl Fn(Range<usize>, &mut [S]) -> R + Sync,
) -> Vec<R> {
    if values.is_empty() {
        return Vec::new();
    }
    let rows = even_task_len(values.len(), width) / width;
    for_fixed_rows(values, width, rows, task)
}

/// [`for_rows`] in runs of `rows` rows.
pub(crate) fn for_fixed_rows<S: Slot, R: Send>(
    values: &mut [S],
    width: usize,
    rows: usize,
    task: impl Fn(Range<usize>, &mut [S]) -> R + Sync,
) -> Vec<R> {
    assert_eq!(values.len() % width, 0, "not a whole number of rows");
    values
        .par_chunks_mut(rows * width)
        .enumerate()
        .map(|(index, chunk)| task(index * rows..index * rows + chunk.len() / width, chunk))
        .collect()
}

/// [`for_rows`] into a new vector.
///
/// # Safety
/// `task` must store to every element that it is given.
pub(crate) unsafe fn new_rows<R: Send>(
    len: usize,
    width: usize,
    task: impl Fn(Range<usize>, &mut [Unwritten]) -> R + Sync,
) -> (Vec<f32>, Vec<R>) {
    // SAFETY: the tasks cover the vector, and each writes all of its part.
    unsafe { written_by(len, |out| for_rows(out, width, task)) }
}

#[inline(always)]
pub(crate) fn row(values: &[f32], width: usize, index: usize) -> &[f32] {
    &values[index * width..][..width]
}

/// Builds a vector from equally long slices, one SIMD vector of each at a time.
macro_rules! map_vectors {
    ($cpu:expr, |$V:ident; $first:ident $(, $rest:ident)*| $body:expr) => {{
        $(assert_eq!($rest.len(), $first.len());)*
        let task = |range: std::ops::Range<usize>, out: &mut [$crate::rows::Unwritten]| {
            let $first = &$first[range.clone()];
            $(let $rest = &$rest[range.clone()];)*
            $crate::simd::vectorized!($cpu, |$V| for at in $crate::simd::offsets(out.len()) {
                let $first = $V::load(&$first[at..]);
                $(let $rest = $V::load(&$rest[at..]);)*
                $body.store(&mut out[at..]);
            })
        };
        // SAFETY: the loop stores to every offset of its part.
        unsafe { $crate::rows::new_rows($first.len(), 1, task).0 }
    }};
}
pub(crate) use map_vectors;
