//! Sums and maxima within a vector and within a cube.

use burn::cubecl;
use cubecl::prelude::*;

/// A cube is reduced by this many of its units, and then by every unit.
const REDUCERS: usize = 8;

#[cube]
pub(super) fn sum_of_lanes<N: Size>(vector: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..vector.vector_size() {
        sum += vector.extract(lane);
    }
    sum
}

#[cube]
fn combine(a: f32, b: f32, #[comptime] is_max: bool) -> f32 {
    if is_max { a.max(b) } else { a + b }
}

/// It goes through shared memory, since the size of a plane varies, and some drivers have no plane operations.
#[cube]
fn reduce(value: f32, #[comptime] units: usize, #[comptime] is_max: bool) -> f32 {
    let mut values = Shared::<[f32]>::new_slice(units);
    let mut partial_results = Shared::<[f32]>::new_slice(REDUCERS);
    let unit = UNIT_POS as usize;
    values[unit] = value;
    sync_cube();
    if unit < REDUCERS {
        let mut partial = value;
        for step in 1..comptime![units / REDUCERS] {
            partial = combine(partial, values[step * REDUCERS + unit], is_max);
        }
        partial_results[unit] = partial;
    }
    sync_cube();
    let mut result = partial_results[0];
    for reducer in 1..REDUCERS {
        result = combine(result, partial_results[reducer], is_max);
    }
    result
}

/// The sum of `value` over the cube's `units`, all of which must call this.
#[cube]
pub(super) fn cube_sum(value: f32, #[comptime] units: usize) -> f32 {
    reduce(value, units, false)
}

/// The maximum of `value` over the cube's `units`, all of which must call this.
#[cube]
pub(super) fn cube_max(value: f32, #[comptime] units: usize) -> f32 {
    reduce(value, units, true)
}
