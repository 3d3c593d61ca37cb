//! The output layer and the softmax together, a block of tokens at a time, so that no whole logits exist.

use std::ops::Range;

use burn::Tensor;

use super::softmax::Softmax;
use crate::engine::host::Values;
use crate::engine::{Arithmetic, Extent};
use crate::logits::Projection;
use crate::ops::linear::{Operand, product};
use crate::ops::param::Handle;
use crate::{Context, Result};

/// The most logits that exist at a time.
const BLOCK_VALUES: usize = if cfg!(test) { 2500 } else { 16 << 20 };
/// Fewer tokens would make the products slow.
const LEAST_BLOCK_TOKENS: usize = if cfg!(test) { 1 } else { 256 };

/// The logits of a micro-batch on one rank.
#[derive(Clone, Copy)]
pub struct LogitsSize {
    /// Their rows.
    pub tokens: usize,
    /// Their columns.
    pub vocab: usize,
    /// The width of the output layer's input.
    pub width: usize,
}

impl LogitsSize {
    /// The tokens in a block.
    pub fn block(self) -> usize {
        let most = (BLOCK_VALUES / self.vocab.max(1)).max(LEAST_BLOCK_TOKENS);
        self.tokens.div_ceil(self.tokens.div_ceil(most).max(1))
    }

    /// Whether a CPU takes them in blocks. Computing them twice costs it more time than a moderate number of them costs
    /// memory. With their gradient known beforehand they are computed once, but need a second gradient of the table.
    pub fn is_cut_on_cpu(self, is_gradient_known: bool) -> bool {
        self.tokens * self.vocab > 4 * BLOCK_VALUES || (is_gradient_known && self.block() + self.width < self.tokens)
    }
}

struct Blocks {
    arithmetic: Arithmetic,
    softmax: Softmax,
    size: LogitsSize,
    input: Tensor<2>,
    cap: Option<f32>,
    /// Whether the input and the table need gradients.
    needs: [bool; 2],
}

#[derive(Default)]
struct Gradients {
    of_input: Vec<Tensor<1>>,
    of_table: Option<Tensor<1>>,
}

fn part(x: &Tensor<3>, rows: &Range<usize>) -> Tensor<3> {
    x.clone().narrow(2, rows.start, rows.len())
}

impl Blocks {
    fn all(&self) -> impl Iterator<Item = Range<usize>> {
        let (tokens, block) = (self.size.tokens, self.size.block());
        (0..tokens).step_by(block).map(move |start| start..tokens.min(start + block))
    }

    fn operands(&self, rows: &Range<usize>, table: &Tensor<1>) -> [Operand; 2] {
        let table = table.clone().reshape([self.size.vocab, self.size.width]);
        [self.input.clone().narrow(0, rows.start, rows.len()), table].map(Operand::rows_of)
    }

    fn logits(&self, [input, table]: [Operand; 2]) -> Tensor<2> {
        let logits = product(self.arithmetic, input, table.transposed(), None).reshape([-1, self.size.vocab as i32]);
        self.cap.into_iter().fold(logits, |logits: Tensor<2>, cap| (logits / cap).tanh() * cap)
    }

    /// Goes through the blocks for their results, unless those are `known`; and with `gradient`, backward too.
    fn run(
        &self,
        table: &Tensor<1>,
        known: Option<&Tensor<3>>,
        gradient: Option<&Tensor<3>>,
    ) -> (Tensor<3>, Gradients) {
        let (mut results, mut sums) = (Vec::new(), Gradients::default());
        for rows in self.all() {
            let [input, table] = self.operands(&rows, table);
            let logits = self.logits([input.clone(), table.clone()]);
            let both = known.map_or_else(|| self.softmax.forward(logits.clone(), &rows), |both| part(both, &rows));
            if let Some(gradient) = gradient {
                let slope = self.cap.map(|cap| 1.0 - (logits.clone() / cap).square());
                let of_logits = self.softmax.backward(logits, &rows, &both, &part(gradient, &rows));
                let of_logits = Operand::rows_of(slope.into_iter().fold(of_logits, Tensor::mul));
                sums.of_input.extend(self.needs[0].then(|| product(self.arithmetic, of_logits.clone(), table, None)));
                sums.of_table = self.needs[1]
                    .then(|| product(self.arithmetic, of_logits.transposed(), input, sums.of_table.take()));
            }
            results.push(both);
        }
        (Tensor::cat(results, 2), sums)
    }
}

/// What [`Softmax::forward`] gives for all tokens. If the result's gradient is `expected`, the backward pass is done at
/// once; should another gradient come after all, it is done again.
pub(super) fn in_blocks(
    ctx: &Context,
    Projection { input, table, cap }: Projection,
    softmax: Softmax,
    size: LogitsSize,
    expected: Option<Tensor<3>>,
) -> Result<Tensor<3>> {
    let (op, handle, input, table) = Handle::begin(ctx, input, &table, Extent::Partial)?;
    let (shape, needs) = (input.dims(), [op.tracks(0), handle.is_trained()]);
    let blocks = Blocks { arithmetic: ctx.arithmetic(), softmax, size, input: input.flatten(0, 1), cap, needs };
    let (both, ready) = blocks.run(&table, None, expected.as_ref());
    Ok(op.finish(both.clone(), move |gradient| {
        let is_ready = expected.is_some_and(|expected| *Values::of(expected) == *Values::of(gradient.clone()));
        let Gradients { of_input, of_table } = match is_ready.then_some(ready) {
            Some(ready) => ready,
            None => blocks.run(&handle.values()?, Some(&both), Some(&gradient)).1,
        };
        of_table.into_iter().for_each(|of_table| handle.add(move || of_table));
        Ok([needs[0].then(|| Tensor::cat(of_input, 0).reshape(shape))])
    }))
}
