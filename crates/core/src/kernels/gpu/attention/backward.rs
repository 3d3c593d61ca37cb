//! The backward pass, as two kernels that each compute the probabilities again from the log-sum-exp.
//!
//! With `P = exp(S - log_sum_exp)`, `dP = dO · Vᵀ` and `delta = Σ dO ∘ O` for each query, `dS = P ∘ (dP - delta)`. One
//! kernel sums `dQ = dS · K` over the keys, and the other sums `dK = dSᵀ · Q` and `dV = Pᵀ · dO` over the queries. A
//! single kernel would save two products, but would have to add to one of the gradients atomically, in no fixed order.

use burn::cubecl;
use cubecl::prelude::*;

use super::problem::{ByHead, Problem, QueryTile, is_among};
use super::tiles::*;
use super::tiling::Tiling;
use crate::kernels::gpu::dropout::Dropout;
use crate::kernels::gpu::reduce::sum_of_lanes;

/// A cube owns a tile of queries. It also writes their `deltas`, for the other kernel.
#[cube(launch)]
pub(super) fn attention_backward_q<F: Float, E: Float>(
    q: &[Quad<F>],
    k: &[Quad<F>],
    v: &[Quad<F>],
    output: &[Quad<F>],
    grad_output: &[Quad<F>],
    log_sum_exp: &[f32],
    deltas: &mut [f32],
    grad_q: &mut [Quad<F>],
    problem: &Problem,
    dropout: ComptimeOption<&Dropout>,
    bias: ComptimeOption<&ByHead>,
    #[comptime] is_capped: bool,
    #[comptime] is_causal: bool,
    #[comptime] tiling: Tiling,
    #[define(F, E)] _dtypes: [ElemType; 2],
) {
    let work = QueryTile::of_cube(problem, is_causal, tiling);
    let row = own_row(tiling);
    let mut q_tile = token_tile::<E>(tiling.rows, tiling);
    let mut grad_output_tile = token_tile::<E>(tiling.rows, tiling);
    let mut k_tile = token_tile::<E>(tiling.columns, tiling);
    let mut v_tile = token_tile::<E>(tiling.columns, tiling);
    let mut scores = scores_tile(tiling);
    let mut grad_probs = scores_tile(tiling);
    let mut grad_scores = probs_tile::<E>(tiling);
    let mut scratch = Shared::<[f32]>::new_slice(comptime![tiling.units()]);
    let mut grad_q_sum = Accumulator::zeros(tiling);

    load_tile::<F, E>(
        &mut q_tile,
        q,
        &work.q_view,
        work.first_query,
        tiling.rows,
        tiling,
    );
    load_tile::<F, E>(
        &mut grad_output_tile,
        grad_output,
        &work.q_view,
        work.first_query,
        tiling.rows,
        tiling,
    );
    let mut own_delta = 0.0f32;
    for slot in 0..comptime![tiling.padded_quads / tiling.lanes] {
        let quad = own_quad(slot, tiling);
        if work.query < problem.queries && quad < tiling.head_quads {
            let at = work.q_view.index(work.query, quad);
            own_delta += sum_of_lanes(
                Quad::<f32>::cast_from(output[at]) * Quad::<f32>::cast_from(grad_output[at]),
            );
        }
    }
    let delta = reduce_row(&mut scratch, own_delta, false, tiling);
    if work.query < problem.queries && own_quad(0usize, tiling) == 0 {
        deltas[work.softmax_row] = delta;
    }
    let own_log_sum_exp = log_sum_exp[work.softmax_row];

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

        multiply_tokens::<E>(&mut scores, &q_tile, &k_tile, tiling);
        multiply_tokens::<E>(&mut grad_probs, &grad_output_tile, &v_tile, tiling);
        sync_rows(tiling);
        #[unroll(tiling.unrolls)]
        for slot in 0..comptime![tiling.score_slots()] {
            let quad = own_quad(slot, tiling);
            let own_scores = scores[row * comptime![tiling.scores_stride()] + quad];
            let mut values = grad_probs[row * comptime![tiling.scores_stride()] + quad];
            #[unroll]
            for lane in 0..4usize {
                let key = first_key + 4 * quad + lane;
                let mut grad_prob = values.extract(lane);
                #[comptime]
                if let ComptimeOption::Some(dropout) = dropout {
                    grad_prob *= dropout.factor(work.softmax_row, key);
                }
                let product = own_scores.extract(lane);
                let score = problem.score(product, work.head, work.query, key, bias, is_capped);
                let prob = (score - own_log_sum_exp).exp();
                let grad_score =
                    problem.through_cap(prob * (grad_prob - delta), product, is_capped);
                values.insert(lane, select(work.sees(key), grad_score, 0.0f32));
            }
            grad_scores[row * comptime![tiling.probs_stride()] + quad] =
                Quad::<E>::cast_from(values);
        }
        sync_rows(tiling);

        grad_q_sum.add_product::<E>(&grad_scores, &k_tile);
        sync_cube();
    }
    grad_q_sum.store::<F>(grad_q, &work.q_view, work.query, problem.scale);
}

/// A cube owns a tile of keys, and goes through the queries of all the heads that share them. Its scores are transposed:
/// a row is a key, and a column a query.
#[cube(launch)]
pub(super) fn attention_backward_kv<F: Float, E: Float>(
    q: &[Quad<F>],
    k: &[Quad<F>],
    v: &[Quad<F>],
    grad_output: &[Quad<F>],
    log_sum_exp: &[f32],
    deltas: &[f32],
    grad_k: &mut [Quad<F>],
    grad_v: &mut [Quad<F>],
    problem: &Problem,
    dropout: ComptimeOption<&Dropout>,
    bias: ComptimeOption<&ByHead>,
    #[comptime] is_capped: bool,
    #[comptime] is_causal: bool,
    #[comptime] tiling: Tiling,
    #[define(F, E)] _dtypes: [ElemType; 2],
) {
    // The first keys are seen by the most queries, so their cubes come first. Spare cubes are beyond the last key.
    let all_kv_heads = problem.batch * problem.kv_heads;
    let first_key = CUBE_POS / all_kv_heads * tiling.rows;
    let sequence = CUBE_POS % all_kv_heads / problem.kv_heads;
    let kv_head = CUBE_POS % problem.kv_heads;
    let kv_view = HeadView::new(sequence, kv_head, problem.keys, problem.kv_heads, tiling);
    let row = own_row(tiling);
    let key = first_key + row;

    // The queries that see any of these keys lie around the keys' own tokens. The others are skipped.
    let cached = problem.keys - problem.queries;
    let mut first_query_tile = (first_key.max(cached) - cached) / tiling.columns;
    if !is_causal {
        while first_query_tile > 0
            && problem.last_key(sequence, first_query_tile * tiling.columns - 1) >= first_key
        {
            first_query_tile -= 1;
        }
    }
    let end_key = (first_key + tiling.rows).min(problem.keys);
    let mut end_query_tile = first_query_tile;
    while problem.first_key(sequence, end_query_tile * tiling.columns) < end_key {
        end_query_tile += 1;
    }

    let mut k_tile = token_tile::<E>(tiling.rows, tiling);
    let mut v_tile = token_tile::<E>(tiling.rows, tiling);
    let mut q_tile = token_tile::<E>(tiling.columns, tiling);
    let mut grad_output_tile = token_tile::<E>(tiling.columns, tiling);
    let mut query_log_sum_exp = Shared::<[f32]>::new_slice(tiling.columns);
    let mut query_deltas = Shared::<[f32]>::new_slice(tiling.columns);
    let mut query_rows = Shared::<[u32]>::new_slice(tiling.columns);
    let mut scores = scores_tile(tiling);
    let mut grad_probs = scores_tile(tiling);
    let mut probs = probs_tile::<E>(tiling);
    let mut grad_scores = probs_tile::<E>(tiling);
    let mut grad_k_sum = Accumulator::zeros(tiling);
    let mut grad_v_sum = Accumulator::zeros(tiling);

    load_tile::<F, E>(&mut k_tile, k, &kv_view, first_key, tiling.rows, tiling);
    load_tile::<F, E>(&mut v_tile, v, &kv_view, first_key, tiling.rows, tiling);
    let group = problem.heads / problem.kv_heads;
    for head in kv_head * group..(kv_head + 1) * group {
        let q_view = HeadView::new(sequence, head, problem.queries, problem.heads, tiling);
        for query_tile in first_query_tile..end_query_tile {
            let first_query = query_tile * tiling.columns;
            load_tile::<F, E>(&mut q_tile, q, &q_view, first_query, tiling.columns, tiling);
            load_tile::<F, E>(
                &mut grad_output_tile,
                grad_output,
                &q_view,
                first_query,
                tiling.columns,
                tiling,
            );
            let mut column = UNIT_POS as usize;
            while column < tiling.columns {
                let softmax_row = problem.softmax_row(sequence, head, first_query + column);
                query_log_sum_exp[column] = log_sum_exp[softmax_row];
                query_deltas[column] = deltas[softmax_row];
                query_rows[column] =
                    problem.rows_seen(sequence, first_query + column, first_key, tiling);
                column += comptime![tiling.units()];
            }
            sync_cube();

            multiply_tokens::<E>(&mut scores, &k_tile, &q_tile, tiling);
            multiply_tokens::<E>(&mut grad_probs, &v_tile, &grad_output_tile, tiling);
            sync_rows(tiling);
            #[unroll(tiling.unrolls)]
            for slot in 0..comptime![tiling.score_slots()] {
                let quad = own_quad(slot, tiling);
                let own_scores = scores[row * comptime![tiling.scores_stride()] + quad];
                let own_grad_probs = grad_probs[row * comptime![tiling.scores_stride()] + quad];
                let mut own_probs = Quad::<f32>::new(0.0f32);
                let mut own_grad_scores = Quad::<f32>::new(0.0f32);
                #[unroll]
                for lane in 0..4usize {
                    let column = 4 * quad + lane;
                    let query = first_query + column;
                    let mut kept = 1.0f32;
                    #[comptime]
                    if let ComptimeOption::Some(dropout) = dropout {
                        kept = dropout.factor(problem.softmax_row(sequence, head, query), key);
                    }
                    let is_seen = is_among(row, query_rows[column]);
                    let product = own_scores.extract(lane);
                    let score = problem.score(product, head, query, key, bias, is_capped);
                    let prob = (score - query_log_sum_exp[column]).exp();
                    let grad_prob = own_grad_probs.extract(lane) * kept;
                    let grad_score = problem.through_cap(
                        prob * (grad_prob - query_deltas[column]),
                        product,
                        is_capped,
                    );
                    own_probs.insert(lane, select(is_seen, prob * kept, 0.0f32));
                    own_grad_scores.insert(lane, select(is_seen, grad_score, 0.0f32));
                }
                probs[row * comptime![tiling.probs_stride()] + quad] =
                    Quad::<E>::cast_from(own_probs);
                grad_scores[row * comptime![tiling.probs_stride()] + quad] =
                    Quad::<E>::cast_from(own_grad_scores);
            }
            sync_rows(tiling);

            grad_v_sum.add_product::<E>(&probs, &grad_output_tile);
            grad_k_sum.add_product::<E>(&grad_scores, &q_tile);
            sync_cube();
        }
    }
    grad_k_sum.store::<F>(grad_k, &kv_view, key, problem.scale);
    grad_v_sum.store::<F>(grad_v, &kv_view, key, 1.0f32);
}
