//! The forward pass: a softmax that is built up over the tiles of keys.

use burn::cubecl;
use cubecl::prelude::*;

use super::problem::{ByHead, Problem, QueryTile};
use super::tiles::*;
use super::tiling::Tiling;
use crate::kernels::gpu::dropout::Dropout;

/// Stands for minus infinity, which would give NaN when it is subtracted from itself.
const NO_SCORE: f32 = -1e30;
/// How far a score may exceed its row's reference before the reference is raised.
///
/// A running softmax usually subtracts the maximum so far, and rescales its sums whenever that grows. Any reference
/// gives the same result if nothing overflows, and rescaling fragments is slow. This allows probabilities up to 55.
const HEADROOM: f32 = 4.0;

#[cube(launch)]
pub(super) fn attention_forward<F: Float, E: Float>(
    q: &[Quad<F>],
    k: &[Quad<F>],
    v: &[Quad<F>],
    output: &mut [Quad<F>],
    log_sum_exp: &mut [f32],
    problem: &Problem,
    dropout: ComptimeOption<&Dropout>,
    bias: ComptimeOption<&ByHead>,
    sinks: ComptimeOption<&ByHead>,
    #[comptime] is_capped: bool,
    #[comptime] is_causal: bool,
    #[comptime] tiling: Tiling,
    #[define(F, E)] _dtypes: [ElemType; 2],
) {
    let work = QueryTile::of_cube(problem, is_causal, tiling);
    let row = own_row(tiling);
    let slots = comptime![tiling.score_slots()];
    let mut q_tile = token_tile::<E>(tiling.rows, tiling);
    let mut k_tile = token_tile::<E>(tiling.columns, tiling);
    let mut v_tile = token_tile::<E>(tiling.columns, tiling);
    let mut scores = scores_tile(tiling);
    let mut probs = probs_tile::<E>(tiling);
    let mut scratch = Shared::<[f32]>::new_slice(comptime![tiling.units()]);
    // One more than the last tile of keys in which a score outgrew its reference.
    let mut outgrown_in = Shared::<[u32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        outgrown_in[0] = 0;
    }
    let mut own_scores = Array::<Quad<f32>>::new(slots);

    // The output and the denominator so far, both divided by exp(reference).
    let mut weighted_values = Accumulator::zeros(tiling);
    let mut denominator = 0.0f32;
    let mut reference = NO_SCORE.runtime();

    load_tile::<F, E>(
        &mut q_tile,
        q,
        &work.q_view,
        work.first_query,
        tiling.rows,
        tiling,
    );
    for key_tile in work.first_key_tile..work.end_key_tile {
        let first_key = key_tile * tiling.columns;
        load_tile::<F, E>(
            &mut k_tile,
            k,
            &work.kv_view,
            first_key,
            tiling.columns,
            tiling,
        );
        load_tile::<F, E>(
            &mut v_tile,
            v,
            &work.kv_view,
            first_key,
            tiling.columns,
            tiling,
        );
        sync_cube();

        // S = Q · Kᵀ, scaled and masked.
        multiply_tokens::<E>(&mut scores, &q_tile, &k_tile, tiling);
        sync_rows(tiling);
        let mut own_max = NO_SCORE.runtime();
        #[unroll(tiling.unrolls)]
        for slot in 0..slots {
            let quad = own_quad(slot, tiling);
            let mut values = scores[row * comptime![tiling.scores_stride()] + quad];
            #[unroll]
            for lane in 0..4usize {
                let key = first_key + 4 * quad + lane;
                let score = problem.score(
                    values.extract(lane),
                    work.head,
                    work.query,
                    key,
                    bias,
                    is_capped,
                );
                values.insert(lane, select(work.sees(key), score, NO_SCORE));
                own_max = own_max.max(values.extract(lane));
            }
            own_scores[slot] = values;
        }

        // The whole cube raises its references together, since Mesa's driver needs all planes at the same barriers.
        let tile_mark = key_tile as u32 + 1;
        if own_max > reference + HEADROOM {
            outgrown_in[0] = tile_mark;
        }
        sync_cube();
        if outgrown_in[0] == tile_mark {
            let raised = reference.max(reduce_row(&mut scratch, own_max, true, tiling));
            let factor = (reference - raised).exp();
            if key_tile > work.first_key_tile {
                weighted_values.scale_row(factor);
            }
            denominator *= factor;
            reference = raised;
        }

        // P = exp(S - reference). Dropout leaves the denominator as it is.
        #[unroll(tiling.unrolls)]
        for slot in 0..slots {
            let quad = own_quad(slot, tiling);
            let mut values = (own_scores[slot] - Quad::<f32>::new(reference)).exp();
            #[unroll]
            for lane in 0..4usize {
                let key = first_key + 4 * quad + lane;
                let mut prob = select(work.sees(key), values.extract(lane), 0.0f32);
                denominator += prob;
                #[comptime]
                if let ComptimeOption::Some(dropout) = dropout {
                    prob *= dropout.factor(work.softmax_row, key);
                }
                values.insert(lane, prob);
            }
            probs[row * comptime![tiling.probs_stride()] + quad] = Quad::<E>::cast_from(values);
        }
        sync_rows(tiling);

        // O += P · V.
        weighted_values.add_product::<E>(&probs, &v_tile);
        sync_cube();
    }

    let mut denominator = reduce_row(&mut scratch, denominator, false, tiling);
    let mut share_of_keys = 1.0f32;
    #[comptime]
    if let ComptimeOption::Some(sinks) = sinks {
        // The sink joins the denominator, and may raise the reference once more.
        let sink = sinks.values[work.head];
        let raised = reference.max(sink);
        share_of_keys = (reference - raised).exp();
        denominator = denominator * share_of_keys + (sink - raised).exp();
        reference = raised;
    }
    weighted_values.store::<F>(
        output,
        &work.q_view,
        work.query,
        share_of_keys / denominator,
    );
    if work.query < problem.queries && own_quad(0usize, tiling) == 0 {
        log_sum_exp[work.softmax_row] = denominator.ln() + reference;
    }
}
