//! Which parts of a model form which chunk of the pipeline.
//!
//! A model is a row of *parts*: the embedding, each block, and the head. A *chunk* is a run of
//! neighbouring parts, and chunk `c` runs on stage `c % pp`. Only the interleaved schedule gives a
//! stage more than one chunk.

use std::ops::Range;

use ashloom_core::{Model, Param};

use crate::error::{Error, Result};
use crate::layout::Layout;

pub(crate) struct Stages {
    pp: usize,
    /// The parts of each chunk. The embedding is in the first, the head in the last.
    chunks: Vec<Range<usize>>,
    /// For each parameter, the stages that use it, ascending.
    users: Vec<Vec<usize>>,
}

impl Stages {
    pub(crate) fn new(layout: &Layout, model: &Model) -> Result<Self> {
        let block_counts = blocks_per_chunk(layout, model)?;
        let last_chunk = block_counts.len() - 1;

        let mut chunks = Vec::new();
        let mut start = 0;
        for (chunk, blocks) in block_counts.into_iter().enumerate() {
            let embedding = usize::from(chunk == 0);
            let head = usize::from(chunk == last_chunk);
            let end = start + embedding + blocks + head;
            chunks.push(start..end);
            start = end;
        }

        let mut stages = Self {
            pp: layout.pp,
            chunks,
            users: Vec::new(),
        };
        stages.users = stages.find_users(model);
        Ok(stages)
    }

    pub(crate) fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub(crate) fn parts_of(&self, chunk: usize) -> Range<usize> {
        self.chunks[chunk].clone()
    }

    pub(crate) fn parts_on(&self, stage: usize) -> impl Iterator<Item = usize> {
        let own_chunks = self.chunks.iter().skip(stage).step_by(self.pp);
        own_chunks.flat_map(Range::clone)
    }

    /// The stages that use `param`, ascending.
    pub(crate) fn using(&self, param: &Param) -> &[usize] {
        &self.users[param.index()]
    }

    fn find_users(&self, model: &Model) -> Vec<Vec<usize>> {
        let mut users = vec![Vec::new(); model.params().len()];
        for stage in 0..self.pp {
            for part in self.parts_on(stage) {
                for &param in model.parts()[part].params() {
                    if users[param].last() != Some(&stage) {
                        users[param].push(stage);
                    }
                }
            }
        }
        users
    }
}

/// The number of blocks in each chunk: the layout's own, checked, or else a balanced choice.
fn blocks_per_chunk(layout: &Layout, model: &Model) -> Result<Vec<usize>> {
    let pp = layout.pp;
    let chunks = layout.chunks();
    let blocks = model.block_count();
    if chunks > blocks {
        let problem = format!("makes {chunks} chunks of the model's {blocks} blocks");
        return Err(Error::Layout(if chunks > pp {
            format!(
                "pp {pp} interleaved {problem}; lower pp or interleave, or use another schedule"
            )
        } else {
            format!("pp {pp} {problem}; use pp {blocks} or less")
        }));
    }

    let Some(sizes) = &layout.blocks_per_chunk else {
        return Ok(balance(&part_costs(model), chunks));
    };
    let total = sizes.iter().copied().fold(0, usize::saturating_add);
    // The first chunk has the embedding and the last has the head, so only the others can be idle.
    let mut inner_chunks = sizes.iter().take(chunks - 1).skip(1);
    if sizes.len() != chunks || total != blocks || inner_chunks.any(|&size| size == 0) {
        return Err(Error::Layout(format!(
            "blocks_per_chunk is {sizes:?}; give {chunks} numbers that add up to {blocks}, with 0 only first or last"
        )));
    }
    Ok(sizes.clone())
}

/// Multiply-adds per token of each part: one per weight that it uses, except that the embedding reads one row
/// of each table.
fn part_costs(model: &Model) -> Vec<f64> {
    let mut costs = Vec::new();
    for (index, part) in model.parts().iter().enumerate() {
        // A part without parameters is not free.
        let mut cost = 1;
        for &param in part.params() {
            let param = &model.params()[param];
            cost += match index {
                0 => param.shape().last().copied().unwrap_or(1),
                _ => param.active_count(),
            };
        }
        costs.push(cost as f64);
    }
    costs
}

/// The number of blocks in each chunk, given the cost of each part.
///
/// From the head backwards, each chunk takes the nearest it can to an equal share of what is left.
fn balance(part_costs: &[f64], chunks: usize) -> Vec<usize> {
    let head = part_costs.len() - 1;
    let mut sizes = vec![0; chunks];
    let mut cost_left: f64 = part_costs.iter().sum();
    // The embedding is part 0, so this is also the index of the last block that has no chunk yet.
    let mut blocks_left = head - 1;

    for chunk in (1..chunks).rev() {
        let fair_share = cost_left / (chunk + 1) as f64;
        let mut cost = if chunk == chunks - 1 {
            part_costs[head]
        } else {
            0.0
        };
        // Each earlier chunk must be left a block.
        while blocks_left > chunk {
            let block_cost = part_costs[blocks_left];
            let comes_nearer = cost + block_cost / 2.0 < fair_share;
            if cost > 0.0 && !comes_nearer {
                break;
            }
            cost += block_cost;
            sizes[chunk] += 1;
            blocks_left -= 1;
        }
        cost_left -= cost;
    }
    sizes[0] = blocks_left;
    sizes
}

#[cfg(test)]
mod tests {
    use super::balance;

    #[test]
    fn stages_are_balanced_by_cost() {
        let costs = |blocks, head| [vec![0.01], vec![1.0; blocks], vec![head]].concat();
        assert_eq!(balance(&costs(8, 0.1), 4), [2, 2, 2, 2]);
        assert_eq!(balance(&costs(5, 0.1), 2), [3, 2]);
        assert_eq!(balance(&costs(10, 2.0), 4), [3, 3, 3, 1]);
        assert_eq!(balance(&costs(6, 50.0), 4), [2, 2, 2, 0]);
        assert_eq!(balance(&costs(4, 0.1), 4), [1, 1, 1, 1]);
    }
}
