//! The innermost loop of a product: a few rows times one panel, summed in registers.

use super::form::Step;
use crate::simd::{LANES, Vector, prefetch};

pub(super) const ROWS: usize = 6;
/// The most words of the inner dimension that are summed in registers.
pub(super) const DEPTH: usize = 256;

/// The rows that take their turns at a panel of this many vectors. A narrow panel stays in the L1 cache while many rows
/// pass it; a wide one cannot, so there the rows stay.
pub(super) const fn rows_per_turn(vectors: usize) -> usize {
    if vectors == 1 { 16 * ROWS } else { ROWS }
}

/// The compiler does not unroll a loop that has assembly in it.
macro_rules! eight_times {
    ($body:block) => {
        $body $body $body $body $body $body $body $body
    };
}

/// Tiles one below the other, which share a panel.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub depth: usize,
    pub a: *const f32,
    /// Of rows and of columns; one of them is 1.
    pub a_strides: (usize, usize),
    /// A panel: `depth` rows of `TILE_VECTORS` vectors.
    pub b: *const f32,
    pub out: *mut f32,
    pub out_stride: usize,
    pub cols: usize,
    pub accumulate: bool,
}

impl Tiles {
    /// Computes `rows` rows, a tile at a time.
    ///
    /// # Safety
    /// `a` must be readable for `rows` by `depth` values, `b` for `depth` rows of `cols` values padded to whole
    /// vectors, and `out` writable (and initialized, to accumulate) for `rows` by `cols` values.
    #[inline(always)]
    pub(super) unsafe fn run<V: Vector, S: Step<V>>(mut self, mut rows: usize) {
        // A narrow tile is over so soon that choosing its code each time would show. So the common cases have loops of
        // their own, in which all but the addresses and the depth is constant.
        if V::TILE_VECTORS == 1 && self.cols == LANES {
            let whole_tiles = rows / ROWS;
            rows %= ROWS;
            // SAFETY: passed on from the caller, for the rows of the whole tiles.
            unsafe {
                match (self.a_strides, self.accumulate) {
                    ((stride, 1), false) => self.run_whole::<V, S>(whole_tiles, (stride, 1), false),
                    ((stride, 1), true) => self.run_whole::<V, S>(whole_tiles, (stride, 1), true),
                    ((_, stride), adds) => self.run_whole::<V, S>(whole_tiles, (1, stride), adds),
                }
            }
        }
        while rows > 0 {
            let height = rows.min(ROWS);
            // SAFETY: passed on from the caller, for `height` of the rows that are left.
            unsafe { self.run_one::<V, S>(height) };
            self.move_down();
            rows -= height;
        }
    }

    #[inline(always)]
    fn move_down(&mut self) {
        self.a = self.a.wrapping_add(self.a_strides.0.wrapping_mul(ROWS));
        self.out = self.out.wrapping_add(self.out_stride.wrapping_mul(ROWS));
    }

    /// Computes `count` tiles of full height and one vector, and moves below them. The other arguments repeat the
    /// fields, as constants.
    #[inline(always)]
    unsafe fn run_whole<V: Vector, S: Step<V>>(
        &mut self,
        count: usize,
        a_strides: (usize, usize),
        accumulate: bool,
    ) {
        *self = Self {
            a_strides,
            accumulate,
            cols: LANES,
            ..*self
        };
        for _ in 0..count {
            // SAFETY: passed on from `run`.
            unsafe { self.compute::<V, S, ROWS, 1, true>() };
            self.move_down();
        }
    }

    #[inline(always)]
    unsafe fn run_one<V: Vector, S: Step<V>>(&self, rows: usize) {
        // SAFETY: passed on from `run`.
        unsafe {
            match self.cols.div_ceil(LANES) {
                4 if V::TILE_VECTORS >= 4 => self.with_width::<V, S, 4>(rows),
                3 if V::TILE_VECTORS >= 3 => self.with_width::<V, S, 3>(rows),
                2 if V::TILE_VECTORS >= 2 => self.with_width::<V, S, 2>(rows),
                _ => self.with_width::<V, S, 1>(rows),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_width<V: Vector, S: Step<V>, const VECTORS: usize>(&self, rows: usize) {
        // SAFETY: passed on from `run`.
        unsafe {
            match rows {
                6 => self.compute::<V, S, 6, VECTORS, false>(),
                5 => self.compute::<V, S, 5, VECTORS, false>(),
                4 => self.compute::<V, S, 4, VECTORS, false>(),
                3 => self.compute::<V, S, 3, VECTORS, false>(),
                2 => self.compute::<V, S, 2, VECTORS, false>(),
                _ => self.compute::<V, S, 1, VECTORS, false>(),
            }
        }
    }

    // Index loops over constant bounds are what the compiler unrolls into registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn compute<
        V: Vector,
        S: Step<V>,
        const HEIGHT: usize,
        const VECTORS: usize,
        const IS_UNROLLED: bool,
    >(
        &self,
    ) {
        for i in 0..HEIGHT {
            for j in 0..VECTORS {
                prefetch(self.out.wrapping_add(i * self.out_stride + j * LANES));
            }
        }
        let panel_width = V::TILE_VECTORS * LANES;
        let mut sums = [[V::zero(); VECTORS]; HEIGHT];

        // Adds one column of `a` times one row of the panel. `$left` is the address of the value in row `$i`.
        macro_rules! step {
            ($b:expr, |$i:ident| $left:expr) => {{
                let mut right = [V::zero(); VECTORS];
                for j in 0..VECTORS {
                    // SAFETY: `$b` is at one of the panel's `depth` rows.
                    right[j] = V::from_array(unsafe { *$b.wrapping_add(j * LANES).cast() });
                    // The processor keeps up by itself with a panel that is one cache line wide.
                    if V::TILE_VECTORS > 1 {
                        prefetch($b.wrapping_add(8 * panel_width + j * LANES));
                    }
                }
                for $i in 0..HEIGHT {
                    let value = $left;
                    // SAFETY: this is one of `depth` columns of one of the rows.
                    let left = V::splat(unsafe { *value });
                    for j in 0..VECTORS {
                        // A tile of AVX2 takes 15 of 16 registers. Unless each sum is pinned, some settings of the
                        // compiler interleave the unrolled steps and spill, which halves the speed.
                        sums[$i][j] = S::step(left, right[j], sums[$i][j]).pinned();
                    }
                }
            }};
        }
        // A narrow tile's step is so short that counting the steps would show.
        macro_rules! for_each_step {
            (|$at:ident| $body:expr) => {{
                let unrolled = if IS_UNROLLED { self.depth / 8 * 8 } else { 0 };
                let mut $at = 0usize;
                while $at < unrolled {
                    eight_times!({
                        $body;
                        $at = $at.wrapping_add(1);
                    });
                }
                for $at in unrolled..self.depth {
                    $body;
                }
            }};
        }
        let panel_row = |at: usize| self.b.wrapping_add(panel_width.wrapping_mul(at));

        // One stride is 1. As a constant it leaves the loop little but its loads and multiplications.
        let (row_stride, col_stride) = self.a_strides;
        if col_stride == 1 {
            let mut rows = [self.a; HEIGHT];
            for i in 0..HEIGHT {
                rows[i] = opaque(self.a.wrapping_add(i.wrapping_mul(row_stride)));
            }
            for_each_step!(|at| step!(panel_row(at), |i| rows[i].wrapping_add(at)));
        } else {
            // Each column is another cache line, and the processor does not foresee steps so long.
            let ahead = col_stride.wrapping_mul(8).wrapping_add(HEIGHT - 1);
            let mut column = self.a;
            for_each_step!(|at| {
                prefetch(column.wrapping_add(ahead));
                step!(panel_row(at), |i| column.wrapping_add(i));
                column = opaque(column.wrapping_add(col_stride));
            });
        }

        // Spelled out, since a loop that the compiler finds too long to unroll would put the sums in memory.
        macro_rules! store {
            ($($i:literal)*) => {$(
                if let Some(&sums) = sums.get($i) {
                    // SAFETY: passed on from `run`, for one of the rows.
                    unsafe { self.store(self.out.wrapping_add(self.out_stride.wrapping_mul($i)), sums) };
                }
            )*};
        }
        store!(0 1 2 3 4 5);
    }

    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn store<V: Vector, const VECTORS: usize>(&self, row: *mut f32, sums: [V; VECTORS]) {
        for j in 0..VECTORS {
            let out = row.wrapping_add(j * LANES);
            let count = if j + 1 < VECTORS {
                LANES
            } else {
                self.cols - j * LANES
            };
            // SAFETY: these `count` values are within the tile, and initialized when accumulating.
            unsafe {
                let sum = if self.accumulate {
                    sums[j] + V::load(std::slice::from_raw_parts(out, count))
                } else {
                    sums[j]
                };
                sum.write(out, count);
            }
        }
    }
}

/// The same address, of which the compiler then knows nothing. It would otherwise derive each of a tile's addresses
/// from the others, at the cost of instructions and registers in every step.
#[inline(always)]
fn opaque(address: *const f32) -> *const f32 {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let address = address.map_addr(|mut bits| {
        // SAFETY: the assembly is a comment.
        unsafe {
            std::arch::asm!("/* {0} */", inout(reg) bits, options(pure, nomem, nostack, preserves_flags));
        }
        bits
    });
    address
}
