//! Tiles in shared memory, and the two products that attention makes of them, with or without tensor cores.
//!
//! `F` is the type of the tensors. `E` is the type of the tiles: `F` on tensor cores, and otherwise `f32`.

use burn::cubecl;
use cubecl::prelude::*;

use super::tiling::Tiling;
use crate::kernels::gpu::reduce::sum_of_lanes;

pub(super) type Quad<E> = Vector<E, Const<4>>;

/// Tensor cores load from addresses that are multiples of this.
const ALIGNMENT: usize = 32;

/// The row of the cube's tile that this unit works on.
#[cube]
pub(super) fn own_row(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize / tiling.lanes
}

/// The number within that row of the quad in this unit's `slot`.
#[cube]
pub(super) fn own_quad(slot: usize, #[comptime] tiling: Tiling) -> usize {
    slot * tiling.lanes + UNIT_POS as usize % tiling.lanes
}

/// The first row of the fragments that this unit's plane works on.
#[cube]
fn plane_row(#[comptime] tiling: Tiling) -> usize {
    own_row(tiling) / tiling.fragment * tiling.fragment
}

/// Waits for the units that share rows with this one.
#[cube]
pub(super) fn sync_rows(#[comptime] tiling: Tiling) {
    if tiling.uses_tensor_cores {
        sync_plane();
    } else {
        sync_cube();
    }
}

/// Room for the heads of `tokens` tokens.
#[cube]
pub(super) fn token_tile<E: Float>(
    #[comptime] tokens: usize,
    #[comptime] tiling: Tiling,
) -> Shared<[Quad<E>]> {
    Shared::<[Quad<E>]>::new_aligned_slice(comptime![tokens * tiling.token_stride()], ALIGNMENT)
}

/// Room for `rows` by `columns` scores.
#[cube]
pub(super) fn scores_tile(#[comptime] tiling: Tiling) -> Shared<[Quad<f32>]> {
    Shared::<[Quad<f32>]>::new_aligned_slice(
        comptime![tiling.rows * tiling.scores_stride()],
        ALIGNMENT,
    )
}

/// Room for `rows` by `columns` probabilities, as an operand.
#[cube]
pub(super) fn probs_tile<E: Float>(#[comptime] tiling: Tiling) -> Shared<[Quad<E>]> {
    Shared::<[Quad<E>]>::new_aligned_slice(
        comptime![tiling.rows * tiling.probs_stride()],
        ALIGNMENT,
    )
}

/// Where one head of one sequence lies in a `[batch, tokens, heads, head_dim]` tensor.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct HeadView {
    /// The quad at which its first token starts.
    start: usize,
    /// Quads from one token to the next.
    stride: usize,
    tokens: usize,
}

#[cube]
impl HeadView {
    pub(super) fn new(
        sequence: usize,
        head: usize,
        tokens: usize,
        heads: usize,
        #[comptime] tiling: Tiling,
    ) -> Self {
        HeadView {
            start: (sequence * tokens * heads + head) * tiling.head_quads,
            stride: heads * tiling.head_quads,
            tokens,
        }
    }

    pub(super) fn index(&self, token: usize, quad: usize) -> usize {
        self.start + token * self.stride + quad
    }
}

/// Fills `tile` with `tokens` tokens from `first_token` on, and with zeros beyond the sequence and the head.
#[cube]
pub(super) fn load_tile<F: Float, E: Float>(
    tile: &mut Shared<[Quad<E>]>,
    values: &[Quad<F>],
    view: &HeadView,
    first_token: usize,
    #[comptime] tokens: usize,
    #[comptime] tiling: Tiling,
) {
    let rounds = comptime![(tokens * tiling.padded_quads).div_ceil(tiling.units())];
    #[unroll(tiling.unrolls)]
    for round in 0..rounds {
        let task = round * comptime![tiling.units()] + UNIT_POS as usize;
        let token = task / tiling.padded_quads;
        let quad = task % tiling.padded_quads;
        if token < tokens {
            let mut loaded = Quad::<E>::new(E::from_int(0));
            if first_token + token < view.tokens && quad < tiling.head_quads {
                loaded = Quad::<E>::cast_from(values[view.index(first_token + token, quad)]);
            }
            tile[token * comptime![tiling.token_stride()] + quad] = loaded;
        }
    }
}

#[cube]
fn zero_fragment(#[comptime] side: usize) -> cmma::Matrix<f32> {
    cmma::Matrix::<f32>::from_value(
        cmma::MatrixIdent::Accumulator,
        side,
        side,
        side,
        cmma::MatrixLayout::Undefined,
        0.0,
    )
}

/// The fragment of `tile` whose first value is quad `start`. Rows of the tile are `stride` quads apart.
#[cube]
fn operand<E: Float>(
    tile: &Shared<[Quad<E>]>,
    start: usize,
    #[comptime] stride: usize,
    #[comptime] side: usize,
    #[comptime] ident: cmma::MatrixIdent,
    #[comptime] layout: cmma::MatrixLayout,
) -> cmma::Matrix<E> {
    // SAFETY: the next statement loads all of it.
    #[expect(unsafe_code)]
    let mut fragment = unsafe { cmma::Matrix::<E>::uninitialized(ident, side, side, side, layout) };
    cmma::load(
        &mut fragment,
        &tile[start..tile.len()],
        comptime![4 * stride as u32],
    );
    fragment
}

/// `scores = own · otherᵀ`, for a tile of the cube's `rows` tokens and a tile of `columns` others.
///
/// Call [`sync_rows`] before reading the scores.
#[cube]
pub(super) fn multiply_tokens<E: Float>(
    scores: &mut Shared<[Quad<f32>]>,
    own: &Shared<[Quad<E>]>,
    other: &Shared<[Quad<E>]>,
    #[comptime] tiling: Tiling,
) {
    let stride = comptime![tiling.token_stride()];
    let scores_stride = comptime![tiling.scores_stride()];
    if tiling.uses_tensor_cores {
        let side = tiling.fragment;
        let across = comptime![tiling.columns / side];
        let mut sums = Sequence::<cmma::Matrix<f32>>::new();
        #[unroll]
        for _ in 0..across {
            sums.push(zero_fragment(side));
        }
        #[unroll(tiling.unrolls)]
        for step in 0..comptime![4 * tiling.padded_quads / side] {
            let quad = step * side / 4;
            let own_start = plane_row(tiling) * stride + quad;
            let a = operand::<E>(
                own,
                own_start,
                stride,
                side,
                cmma::MatrixIdent::A,
                cmma::MatrixLayout::RowMajor,
            );
            #[unroll]
            for column in 0..across {
                let start = column * side * stride + quad;
                let b = operand::<E>(
                    other,
                    start,
                    stride,
                    side,
                    cmma::MatrixIdent::B,
                    cmma::MatrixLayout::ColMajor,
                );
                cmma::execute(&a, &b, sums.index(column), sums.index(column));
            }
        }
        let end = scores.len();
        #[unroll]
        for column in 0..across {
            let start = plane_row(tiling) * scores_stride + column * side / 4;
            let stride = comptime![4 * scores_stride as u32];
            cmma::store(
                &mut scores[start..end],
                sums.index(column),
                stride,
                cmma::MatrixLayout::RowMajor,
            );
        }
    } else {
        let row = own_row(tiling);
        for slot in 0..comptime![tiling.score_slots()] {
            let quad = own_quad(slot, tiling);
            let mut sums = Quad::<f32>::new(0.0f32);
            for step in 0..tiling.padded_quads {
                let own_values = Quad::<f32>::cast_from(own[row * stride + step]);
                #[unroll]
                for lane in 0..4usize {
                    let other_values =
                        Quad::<f32>::cast_from(other[(4 * quad + lane) * stride + step]);
                    sums.insert(
                        lane,
                        sums.extract(lane) + sum_of_lanes(own_values * other_values),
                    );
                }
            }
            scores[row * scores_stride + quad] = sums;
        }
    }
}

/// A running sum with a head's worth of values for each of the cube's rows, in registers.
///
/// Nothing says which unit holds which value of a fragment. So to scale or store its rows, a fragment is first unpacked
/// into shared memory.
#[derive(CubeType)]
pub(super) struct Accumulator {
    /// On tensor cores: the plane's rows.
    fragments: Sequence<cmma::Matrix<f32>>,
    unpacked: Shared<[Quad<f32>]>,
    /// Otherwise: this unit's quads of its row.
    quads: Array<Quad<f32>>,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Accumulator {
    pub(super) fn zeros(#[comptime] tiling: Tiling) -> Self {
        let mut fragments = Sequence::<cmma::Matrix<f32>>::new();
        let slots = comptime![if tiling.uses_tensor_cores {
            1
        } else {
            tiling.padded_quads / tiling.lanes
        }];
        let mut quads = Array::<Quad<f32>>::new(slots);
        if tiling.uses_tensor_cores {
            #[unroll]
            for _ in 0..comptime![4 * tiling.padded_quads / tiling.fragment] {
                fragments.push(zero_fragment(tiling.fragment));
            }
        } else {
            #[unroll]
            for slot in 0..slots {
                quads[slot] = Quad::<f32>::new(0.0f32);
            }
        }
        let unpacked = Shared::<[Quad<f32>]>::new_aligned_slice(
            comptime![tiling.rows * tiling.unpacked_stride()],
            ALIGNMENT,
        );
        Accumulator {
            fragments,
            unpacked,
            quads,
            tiling,
        }
    }

    /// Adds `probs · other`, for a tile of probabilities and a tile of `columns` tokens.
    pub(super) fn add_product<E: Float>(
        &mut self,
        probs: &Shared<[Quad<E>]>,
        other: &Shared<[Quad<E>]>,
    ) {
        let tiling = comptime![self.tiling];
        let stride = comptime![tiling.token_stride()];
        let probs_stride = comptime![tiling.probs_stride()];
        if tiling.uses_tensor_cores {
            let side = tiling.fragment;
            let layout = comptime![cmma::MatrixLayout::RowMajor];
            #[unroll(tiling.unrolls)]
            for step in 0..comptime![tiling.columns / side] {
                let probs_start = plane_row(tiling) * probs_stride + step * side / 4;
                let a = operand::<E>(
                    probs,
                    probs_start,
                    probs_stride,
                    side,
                    cmma::MatrixIdent::A,
                    layout,
                );
                #[unroll]
                for column in 0..self.fragments.len() {
                    let start = step * side * stride + column * side / 4;
                    let b = operand::<E>(other, start, stride, side, cmma::MatrixIdent::B, layout);
                    cmma::execute(
                        &a,
                        &b,
                        self.fragments.index(column),
                        self.fragments.index(column),
                    );
                }
            }
        } else {
            for column in 0..tiling.columns {
                let weight =
                    Quad::<f32>::cast_from(probs[own_row(tiling) * probs_stride + column / 4])
                        .extract_dynamic(column % 4);
                #[unroll]
                for slot in 0..comptime![tiling.padded_quads / tiling.lanes] {
                    let values = other[column * stride + own_quad(slot, tiling)];
                    self.quads[slot] += Quad::<f32>::new(weight) * Quad::<f32>::cast_from(values);
                }
            }
        }
    }

    /// Copies one of the plane's fragments into its rows of `unpacked`.
    fn unpack(&mut self, #[comptime] column: usize) {
        let tiling = comptime![self.tiling];
        let stride = comptime![tiling.unpacked_stride()];
        let start = plane_row(tiling) * stride;
        let end = self.unpacked.len();
        sync_plane();
        let fragment = self.fragments.index(column);
        cmma::store(
            &mut self.unpacked[start..end],
            fragment,
            comptime![4 * stride as u32],
            cmma::MatrixLayout::RowMajor,
        );
        sync_plane();
    }

    /// Multiplies this unit's row by `factor`. All units must call this.
    pub(super) fn scale_row(&mut self, factor: f32) {
        let tiling = comptime![self.tiling];
        if tiling.uses_tensor_cores {
            let stride = comptime![tiling.unpacked_stride()];
            #[unroll]
            for column in 0..self.fragments.len() {
                self.unpack(column);
                #[unroll(tiling.unrolls)]
                for slot in 0..comptime![tiling.fragment / 4 / tiling.lanes] {
                    self.unpacked[own_row(tiling) * stride + own_quad(slot, tiling)] *=
                        Quad::<f32>::new(factor);
                }
                sync_plane();
                cmma::load_with_layout(
                    self.fragments.index_mut(column),
                    &self.unpacked[plane_row(tiling) * stride..self.unpacked.len()],
                    comptime![4 * stride as u32],
                    cmma::MatrixLayout::RowMajor,
                );
            }
        } else {
            #[unroll]
            for slot in 0..comptime![tiling.padded_quads / tiling.lanes] {
                self.quads[slot] *= Quad::<f32>::new(factor);
            }
        }
    }

    /// Writes this unit's row, times `factor`, as the head of `token`. All units must call this.
    pub(super) fn store<F: Float>(
        &mut self,
        output: &mut [Quad<F>],
        view: &HeadView,
        token: usize,
        factor: f32,
    ) {
        let tiling = comptime![self.tiling];
        if tiling.uses_tensor_cores {
            #[unroll]
            for column in 0..self.fragments.len() {
                self.unpack(column);
                #[unroll(tiling.unrolls)]
                for slot in 0..comptime![tiling.fragment / 4 / tiling.lanes] {
                    let values = self.unpacked[own_row(tiling)
                        * comptime![tiling.unpacked_stride()]
                        + own_quad(slot, tiling)];
                    let quad = column * tiling.fragment / 4 + own_quad(slot, tiling);
                    if token < view.tokens && quad < tiling.head_quads {
                        output[view.index(token, quad)] =
                            Quad::<F>::cast_from(values * Quad::<f32>::new(factor));
                    }
                }
            }
        } else {
            #[unroll]
            for slot in 0..comptime![tiling.padded_quads / tiling.lanes] {
                let quad = own_quad(slot, tiling);
                if token < view.tokens && quad < tiling.head_quads {
                    output[view.index(token, quad)] =
                        Quad::<F>::cast_from(self.quads[slot] * Quad::<f32>::new(factor));
                }
            }
        }
    }
}

/// Combines `value` over the units that share this one's row, by its maximum or by its sum. All units must call this.
#[cube]
pub(super) fn reduce_row(
    scratch: &mut Shared<[f32]>,
    value: f32,
    #[comptime] is_max: bool,
    #[comptime] tiling: Tiling,
) -> f32 {
    scratch[UNIT_POS as usize] = value;
    sync_rows(tiling);
    let first = own_row(tiling) * tiling.lanes;
    let mut result = scratch[first];
    #[unroll]
    for lane in 1..tiling.lanes {
        if is_max {
            result = result.max(scratch[first + lane]);
        } else {
            result += scratch[first + lane];
        }
    }
    result
}
