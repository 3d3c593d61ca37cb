//! From some tokens' logits to their log-sum-exp and their target's logit, and back.

use std::ops::Range;

use ashloom_kernels::Cpu;
use burn::Tensor;
use burn::tensor::{IndexingUpdateOp, Int};

use crate::engine::host::{self, Values};

pub(super) struct Softmax {
    pub cpu: Option<Cpu>,
    /// Each token's target among the held logits, or -1.
    pub columns: Tensor<1, Int>,
}

impl Softmax {
    fn columns_of(&self, rows: &Range<usize>) -> Tensor<2, Int> {
        self.columns.clone().narrow(0, rows.start, rows.len()).unsqueeze_dim(1)
    }

    fn listed(columns: Tensor<2, Int>) -> Vec<Option<usize>> {
        columns.into_data().iter::<i32>().map(|column| column.try_into().ok()).collect()
    }

    /// `[2, 1, rows]`: the log-sum-exp of the logits of some tokens, then their targets' logits or zero.
    pub(super) fn forward(&self, logits: Tensor<2>, rows: &Range<usize>) -> Tensor<3> {
        let (columns, width) = (self.columns_of(rows), logits.dims()[1]);
        let Some(cpu) = self.cpu else {
            let max = logits.clone().max_dim(1);
            let target = logits.clone().gather(1, columns.clone().clamp_min(0)) * columns.greater_equal_elem(0).float();
            let log_sum_exp = (logits - max.clone()).exp().sum_dim(1).log() + max;
            return Tensor::cat(vec![log_sum_exp, target], 0).reshape([2, 1, rows.len()]);
        };
        let logits = Values::of(logits);
        let mut both = cpu.log_sum_exp(&logits, width);
        both.extend(
            Self::listed(columns)
                .iter()
                .zip(logits.chunks_exact(width))
                .map(|(column, row)| column.map_or(0.0, |at| row[at])),
        );
        host::tensor(both, [2, 1, rows.len()])
    }

    /// The gradient of those logits, from `both` that they gave and its `gradient`.
    pub(super) fn backward(
        &self,
        logits: Tensor<2>,
        rows: &Range<usize>,
        both: &Tensor<3>,
        gradient: &Tensor<3>,
    ) -> Tensor<2> {
        let part = |x: &Tensor<3>, which| x.clone().narrow(0, which, 1).reshape([rows.len(), 1]);
        let (log_sum_exp, of_log_sum_exp, of_target) = (part(both, 0), part(gradient, 0), part(gradient, 1));
        let (columns, width) = (self.columns_of(rows), logits.dims()[1]);
        let Some(cpu) = self.cpu else {
            let of_target = of_target * columns.clone().greater_equal_elem(0).float();
            return ((logits - log_sum_exp).exp() * of_log_sum_exp).scatter(
                1,
                columns.clamp_min(0),
                of_target,
                IndexingUpdateOp::Add,
            );
        };
        let mut logits = Values::of(logits);
        let values = logits.make_mut();
        cpu.scaled_softmax(values, &Values::of(log_sum_exp), &Values::of(of_log_sum_exp));
        for ((column, row), of_target) in
            Self::listed(columns).iter().zip(values.chunks_exact_mut(width)).zip(&*Values::of(of_target))
        {
            if let Some(at) = *column {
                row[at] += of_target;
            }
        }
        logits.into_tensor()
    }
}
