//! An attention call as its kernels see it: its sizes, and which query sees which key.

use burn::cubecl;
use cubecl::prelude::*;

use super::tiles::{HeadView, own_row};
use super::tiling::Tiling;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Problem {
    /// The first key that each query sees, `[batch, queries]`.
    pub first_keys: Box<[u32]>,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub scale: f32,
}

#[cube]
impl Problem {
    /// The first key that `query` sees; beyond all keys if there is no such query.
    pub(super) fn first_key(&self, sequence: usize, query: usize) -> usize {
        let mut first = self.keys + self.queries;
        if query < self.queries {
            first = self.first_keys[sequence * self.queries + query] as usize;
        }
        first
    }

    /// The last key that `query` sees, which is its own token's.
    pub(super) fn last_key(&self, query: usize) -> usize {
        self.keys - self.queries + query
    }

    /// The place of a query among the rows `[batch, heads, queries]` of the softmax.
    pub(super) fn softmax_row(&self, sequence: usize, head: usize, query: usize) -> usize {
        (sequence * self.heads + head) * self.queries + query.min(self.queries - 1)
    }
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
    pub query: usize,
    pub softmax_row: usize,
    pub first_key: usize,
    pub last_key: usize,
}

#[cube]
impl QueryTile {
    /// The last queries see the most keys, so their cubes come first and the short ones fill the gaps at the end.
    pub(super) fn of_cube(problem: &Problem, #[comptime] tiling: Tiling) -> Self {
        let tiles = (problem.queries + tiling.rows - 1) / tiling.rows;
        let all_heads = problem.batch * problem.heads;
        // Spare cubes of the grid repeat the first tile, and write the same values.
        let first_query = (tiles - 1 - (CUBE_POS / all_heads).min(tiles - 1)) * tiling.rows;
        let last_query = (first_query + tiling.rows).min(problem.queries) - 1;
        let sequence = CUBE_POS % all_heads / problem.heads;
        let head = CUBE_POS % problem.heads;
        let kv_head = head / (problem.heads / problem.kv_heads);
        let query = first_query + own_row(tiling);
        QueryTile {
            q_view: HeadView::new(sequence, head, problem.queries, problem.heads, tiling),
            kv_view: HeadView::new(sequence, kv_head, problem.keys, problem.kv_heads, tiling),
            first_query,
            first_key_tile: problem.first_key(sequence, first_query) / tiling.columns,
            end_key_tile: problem.last_key(last_query) / tiling.columns + 1,
            query,
            softmax_row: problem.softmax_row(sequence, head, query),
            first_key: problem.first_key(sequence, query),
            last_key: problem.last_key(query),
        }
    }

    /// Whether this unit's query sees `key`.
    pub(super) fn sees(&self, key: usize) -> bool {
        key >= self.first_key && key <= self.last_key
    }
}
