//! Which parts of a model form which chunk.

use std::ops::Range;

use ashloom_core::{Model, Param};

use crate::{Error, Layout, Result};

pub(crate) struct Stages {
    pp: usize,
    /// The parts of each chunk. The embedding is in the first, the head in the last.
    chunks: Vec<Range<usize>>,
    /// For each parameter, the stages that use it, ascending.
    holders: Vec<Vec<usize>>,
}

impl Stages {
    pub(crate) fn new(layout: &Layout, model: &Model) -> Result<Self> {
        let (count, blocks) = (layout.chunks(), model.block_count());
        if count > blocks {
            let how = if count > layout.pp {
                " interleaved"
            } else {
                ""
            };
            let remedy = if count > layout.pp {
                "lower pp or interleave, or use another schedule".into()
            } else {
                format!("use pp {blocks} or less")
            };
            return Err(Error::Layout(format!(
                "pp {}{how} makes {count} chunks of the model's {blocks} blocks; {remedy}",
                layout.pp
            )));
        }
        let sizes = layout
            .blocks_per_chunk
            .clone()
            .unwrap_or_else(|| balance(&costs(model), count));
        let total = sizes
            .iter()
            .fold(0usize, |total, &size| total.saturating_add(size));
        let is_idle =
            |(chunk, &size): (usize, &usize)| size == 0 && chunk != 0 && chunk != count - 1;
        if sizes.len() != count || total != blocks || sizes.iter().enumerate().any(is_idle) {
            return Err(Error::Layout(format!(
                "blocks_per_chunk is {sizes:?}; give {count} numbers that add up to {blocks}, with 0 only first or last"
            )));
        }
        let mut chunks = Vec::<Range<usize>>::new();
        for (chunk, size) in sizes.into_iter().enumerate() {
            let start = chunks.last().map_or(0, |previous| previous.end);
            chunks.push(
                start..start + size + usize::from(chunk == 0) + usize::from(chunk == count - 1),
            );
        }
        let mut stages = Self {
            pp: layout.pp,
            chunks,
            holders: Vec::new(),
        };
        let mut holders = vec![Vec::new(); model.params().len()];
        for stage in 0..layout.pp {
            for &param in stages
                .parts_on(stage)
                .flat_map(|part| model.parts()[part].params())
            {
                if holders[param].last() != Some(&stage) {
                    holders[param].push(stage);
                }
            }
        }
        stages.holders = holders;
        Ok(stages)
    }

    pub(crate) fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub(crate) fn parts_of(&self, chunk: usize) -> Range<usize> {
        self.chunks[chunk].clone()
    }

    pub(crate) fn parts_on(&self, stage: usize) -> impl Iterator<Item = usize> {
        self.chunks
            .iter()
            .skip(stage)
            .step_by(self.pp)
            .flat_map(Range::clone)
    }

    pub(crate) fn holders(&self, param: &Param) -> &[usize] {
        &self.holders[param.index()]
    }
}

/// Multiply-adds per token of each part: one per weight, except that the embedding reads one row of each table.
fn costs(model: &Model) -> Vec<f64> {
    let cost = |index, param: &Param| {
        if index == 0 {
            param.shape().last().copied().unwrap_or(1)
        } else {
            param.count()
        }
    };
    let of_part = |(index, part): (usize, &ashloom_core::engine::Part)| {
        1.0 + part
            .params()
            .iter()
            .map(|&param| cost(index, &model.params()[param]) as f64)
            .sum::<f64>()
    };
    model.parts().iter().enumerate().map(of_part).collect()
}

/// The blocks in each chunk. From the head backwards, each chunk takes the nearest to an equal share of what is left.
pub(super) fn balance(costs: &[f64], chunks: usize) -> Vec<usize> {
    let (mut sizes, mut blocks_left) = (vec![0; chunks], costs.len() - 2);
    let (mut cost_left, mut taken) = (costs.iter().sum::<f64>(), costs[costs.len() - 1]);
    for chunk in (1..chunks).rev() {
        let fair = cost_left / (chunk + 1) as f64;
        while blocks_left > chunk && (taken == 0.0 || taken + costs[blocks_left] / 2.0 < fair) {
            taken += costs[blocks_left];
            (sizes[chunk], blocks_left) = (sizes[chunk] + 1, blocks_left - 1);
        }
        (cost_left, taken) = (cost_left - taken, 0.0);
    }
    sizes[0] = blocks_left;
    sizes
}
