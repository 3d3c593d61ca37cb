//! An attention call as its kernels see it: its sizes, which query sees which key, and with which score.

use burn::cubecl;
use cubecl::prelude::*;

use super::tiles::{HeadView, own_row};
use super::tiling::Tiling;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Problem {
    /// The first key that each query sees, and then the last, `[2, batch, queries]`.
    pub visible_keys: Box<[u32]>,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub scale: f32,
    /// Read only by kernels that were compiled with `is_capped`.
    pub soft_cap: f32,
    /// `-2 * scale / soft_cap`.
    pub cap_exponent: f32,
}

/// A row of values for each head: the bias of its scores, or its one sink.
#[derive(CubeLaunch, CubeType)]
pub(super) struct ByHead {
    pub values: Box<[f32]>,
}

#[cube]
impl Problem {
    /// The first key that `query` sees; beyond all keys if there is no such query.
    pub(super) fn first_key(&self, sequence: usize, query: usize) -> usize {
        let mut first = self.keys + self.queries;
        if query < self.queries {
            first = self.visible_keys[sequence * self.queries + query] as usize;
        }
        first
    }

    /// The last key that `query` sees; that of the last query if there is no such query.
    pub(super) fn last_key(&self, sequence: usize, query: usize) -> usize {
        self.visible_keys[(self.batch + sequence) * self.queries + query.min(self.queries - 1)]
            as usize
    }

    /// Which rows of the tile that starts at `first_key` the `query` sees: the first of them, plus
    /// their number times 2¹⁶. The kernel that asks has no registers for two values.
    pub(super) fn rows_seen(
        &self,
        sequence: usize,
        query: usize,
        first_key: usize,
        #[comptime] tiling: Tiling,
    ) -> u32 {
        let end_key = first_key + tiling.rows;
        let start = self.first_key(sequence, query).max(first_key).min(end_key);
        let end = (self.last_key(sequence, query) + 1).max(start).min(end_key);
        ((start - first_key) | ((end - start) << 16)) as u32
    }

    /// `tanh(score / soft_cap)` for a product of a query and a key.
    fn squashed(&self, product: f32) -> f32 {
        // Shading languages leave an overflow undefined.
        let exponent = (product * self.cap_exponent).min(80.0f32);
        2.0f32 / (1.0f32 + exponent.exp()) - 1.0f32
    }

    /// What enters the softmax, given the `product` of a query and a key.
    pub(super) fn score(
        &self,
        product: f32,
        head: usize,
        query: usize,
        key: usize,
        bias: ComptimeOption<&ByHead>,
        #[comptime] is_capped: bool,
    ) -> f32 {
        let mut score = product * self.scale;
        if is_capped {
            score = self.squashed(product) * self.soft_cap;
        }
        #[comptime]
        if let ComptimeOption::Some(bias) = bias {
            let last_query = self.queries - 1;
            let entry = key.min(self.keys - 1) + last_query - query.min(last_query);
            score += bias.values[head * (self.keys + last_query) + entry];
        }
        score
    }

    /// The gradient of a scaled `product`, given that of its score.
    pub(super) fn through_cap(
        &self,
        grad_score: f32,
        product: f32,
        #[comptime] is_capped: bool,
    ) -> f32 {
        let mut grad = grad_score;
        if is_capped {
            let tanh = self.squashed(product);
            grad *= 1.0f32 - tanh * tanh;
        }
        grad
    }

    /// The place of a query among the rows `[batch, heads, queries]` of the softmax.
    pub(super) fn softmax_row(&self, sequence: usize, head: usize, query: usize) -> usize {
        (sequence * self.heads + head) * self.queries + query.min(self.queries - 1)
    }
}

/// Whether `row` is among the `rows` of [`Problem::rows_seen`].
#[cube]
pub(super) fn is_among(row: usize, rows: u32) -> bool {
    // An earlier row wraps around to a large number.
    row as u32 - (rows & 0xffffu32) < (rows >> 16)
}

/// The work of a cube that owns a tile of queries, and this unit's query in it.
#[derive(CubeType)]
pub(super) struct QueryTile {
    pub q_view: HeadView,
    pub kv_view: HeadView,
    pub first_query: usize,
    /// The tiles of keys that any of the queries sees. The others are skipped.
    pub first_key_tile: usize,
    pub end_key_tile: usize,
    pub head: usize,
    pub query: usize,
    pub softmax_row: usize,
    pub first_key: usize,
    pub last_key: usize,
}

#[cube]
impl QueryTile {
    /// The last queries see the most keys, so their cubes come first and the short ones fill the gaps at the end.
    pub(super) fn of_cube(
        problem: &Problem,
        #[comptime] is_causal: bool,
        #[comptime] tiling: Tiling,
    ) -> Self {
        let tiles = (problem.queries + tiling.rows - 1) / tiling.rows;
        let all_heads = problem.batch * problem.heads;
        // Spare cubes of the grid repeat the first tile, and write the same values.
        let first_query = (tiles - 1 - (CUBE_POS / all_heads).min(tiles - 1)) * tiling.rows;
        let last_query = (first_query + tiling.rows).min(problem.queries) - 1;
        let sequence = CUBE_POS % all_heads / problem.heads;
        let head = CUBE_POS % problem.heads;
        let kv_head = head / (problem.heads / problem.kv_heads);
        let query = first_query + own_row(tiling);
        // A causal query's last key needs no load, and no register of its own.
        let mut last_key = problem.keys - problem.queries + query;
        let mut last_key_of_tile = problem.keys - problem.queries + last_query;
        if !is_causal {
            last_key = problem.last_key(sequence, query);
            last_key_of_tile = problem.last_key(sequence, last_query);
        }
        QueryTile {
            q_view: HeadView::new(sequence, head, problem.queries, problem.heads, tiling),
            kv_view: HeadView::new(sequence, kv_head, problem.keys, problem.kv_heads, tiling),
            first_query,
            first_key_tile: problem.first_key(sequence, first_query) / tiling.columns,
            end_key_tile: last_key_of_tile / tiling.columns + 1,
            head,
            query,
            softmax_row: problem.softmax_row(sequence, head, query),
            first_key: problem.first_key(sequence, query),
            last_key,
        }
    }

    /// Whether this unit's query sees `key`.
    pub(super) fn sees(&self, key: usize) -> bool {
        key >= self.first_key && key <= self.last_key
    }
}
