//! The calls that test each fast path, and the results that are kept for comparing.

use ashloom_kernels::{AdamWStep, Key, Quantization};
use burn::Tensor;
use burn::tensor::DType;

use super::trial::{Sizes, Trial};
use crate::kernels::expert_spec::{RowGroups, RowSources};
use crate::kernels::fast_path::FastPath;
use crate::kernels::fixed_point::FixedSum;
use crate::kernels::spec::*;
use crate::{Result, host};

impl Trial<'_> {
    pub(super) fn run(&mut self, path: FastPath) -> Result<()> {
        let narrow = self.kernels.compute_dtype();
        // Whole tensors are `f32` in any precision, so some kernels meet both types.
        let both = if narrow == DType::F32 {
            &[DType::F32][..]
        } else {
            &[DType::F32, narrow]
        };
        match path {
            FastPath::Cublaslt | FastPath::Matmul => self.matmul(narrow),
            FastPath::TensorCoreAttention | FastPath::Attention => self.attention(narrow),
            FastPath::Norm => both.iter().try_for_each(|&dtype| self.norm(dtype)),
            FastPath::Bias => both.iter().try_for_each(|&dtype| self.bias(dtype)),
            FastPath::Dropout => both.iter().try_for_each(|&dtype| self.dropout(dtype)),
            FastPath::Rope => self.rope(narrow),
            FastPath::Activation => self.activations(narrow),
            FastPath::Embedding => self.embedding(narrow),
            FastPath::Loss => self.loss(narrow),
            FastPath::Cast => self.cast(),
            FastPath::GradNorm => self.grad_norm(),
            FastPath::Adamw => self.adamw(),
            FastPath::Routing => self.routing(narrow),
            FastPath::GroupedMatmul => self.grouped_matmul(narrow),
            FastPath::FixedPoint => self.fixed_point(),
            FastPath::Nccl => Ok(()),
        }
    }

    /// The three products of a linear layer.
    fn matmul(&mut self, dtype: DType) -> Result<()> {
        let Sizes { width, vocab, .. } = self.sizes;
        let x = Matrix::rows_of(self.hidden("x", dtype));
        let weight = Matrix::rows_of(self.normal("weight", [vocab, width], dtype));
        let grad_y = Matrix::rows_of(self.normal("grad_y", [self.sizes.tokens(), vocab], dtype));
        let sum = Destination::AddTo(self.normal("sum", [vocab * width], DType::F32));
        self.keep(
            "y",
            self.kernels.matmul(
                x.clone(),
                weight.clone().transposed(),
                Destination::New(dtype),
            )?,
        );
        self.keep(
            "grad_x",
            self.kernels
                .matmul(grad_y.clone(), weight, Destination::New(DType::F32))?,
        );
        self.keep(
            "grad_weight",
            self.kernels.matmul(grad_y.transposed(), x, sum)?,
        );
        Ok(())
    }

    /// The three products of an expert layer, with an empty group, a large one and a row in none.
    fn grouped_matmul(&mut self, dtype: DType) -> Result<()> {
        let Sizes { width, vocab, .. } = self.sizes;
        let tokens = self.sizes.tokens();
        let small = tokens / 16;
        let groups = RowGroups::of_sizes([small, 0, tokens - small - 1]);
        let x = Matrix::rows_of(self.hidden("x", dtype));
        let weights = Matrix::rows_of(self.normal("weights", [3, vocab, width], dtype));
        let grad_y = Matrix::rows_of(self.normal("grad_y", [tokens, vocab], dtype));
        let sum = |name, len, dtype| Destination::AddTo(self.normal(name, [len], dtype));

        let kernels = self.kernels;
        let y = kernels.grouped_matmul(
            x.clone(),
            weights.clone().transposed(),
            &groups,
            Destination::New(dtype),
        )?;
        let grad_x = kernels.grouped_matmul(
            grad_y.clone(),
            weights,
            &groups,
            sum("grad_x", tokens * width, dtype),
        )?;
        let first = kernels.grouped_weight_gradient(
            grad_y.clone(),
            x.clone(),
            &groups,
            Destination::New(DType::F32),
        )?;
        let later = kernels.grouped_weight_gradient(
            grad_y,
            x,
            &groups,
            sum("grad_weights", 3 * vocab * width, DType::F32),
        )?;
        self.keep("y", y);
        self.keep("grad_x", grad_x);
        self.keep("grad_weights", first);
        self.keep("summed grad_weights", later);
        Ok(())
    }

    fn routing(&mut self, dtype: DType) -> Result<()> {
        let tokens = self.sizes.tokens();
        // Whole numbers, so that many scores are equal.
        let scores = self.tensor([tokens, 11], DType::F32, |at| {
            (Key::new(at as u64).bits() % 7) as f32 - 3.0
        });
        let chosen = self.kernels.top_k(scores, 3)?;
        self.keep("chosen", chosen.float());

        let source = |slot: usize| (Key::new(slot as u64).bits() % (tokens as u64 + 1)) as i32 - 1;
        let sources = RowSources {
            rows: self.ints(3 * tokens, source),
            per_row: 3,
        };
        let weights = self.normal("weights", [3 * tokens], DType::F32);
        let wide: Tensor<2> = self.hidden("wide", DType::F32).flatten(0, 1);
        let narrow: Tensor<2> = self.hidden("narrow", dtype).flatten(0, 1);
        self.keep(
            "dispatched",
            self.kernels
                .gather_rows(wide.clone(), &sources, None, dtype)?,
        );
        self.keep(
            "combined",
            self.kernels
                .gather_rows(narrow.clone(), &sources, Some(weights), DType::F32)?,
        );
        self.keep("dots", self.kernels.dot_rows(wide, narrow, &sources)?);
        Ok(())
    }

    fn attention(&mut self, dtype: DType) -> Result<()> {
        let Sizes {
            batch,
            seq,
            kv_heads,
            group,
            head_dim,
            cached,
            window,
            document_len,
            ..
        } = self.sizes;
        let heads = kv_heads * group;
        let q_shape = [batch, seq, heads * head_dim];
        let kv_shape = [batch, cached + seq, kv_heads * head_dim];
        // Later keys are longer, so that the running softmax must rescale its sums.
        let growing_key = |at: usize| {
            let token = at / kv_shape[2] % kv_shape[1];
            Key::new(at as u64).normal() * (0.2 + 3.0 * (token as f32 / kv_shape[1] as f32).powi(4))
        };
        let qkv = Qkv {
            q: self.normal("q", q_shape, dtype),
            k: self.tensor(kv_shape, dtype, growing_key),
            v: self.normal("v", kv_shape, dtype),
        };
        let Sizes {
            has_score_terms,
            lookahead,
            ..
        } = self.sizes;
        let visible_keys = self.ints(2 * batch * seq, |at| {
            let own_key = cached + at % seq;
            if at >= batch * seq {
                return (own_key + lookahead).min(cached + seq - 1) as i32;
            }
            let document_start = if at / seq == 1 {
                own_key / document_len * document_len
            } else {
                0
            };
            document_start.max((own_key + 1).saturating_sub(window)) as i32
        });
        let dropout = self
            .sizes
            .attention_dropout
            .then(|| self.dropout_spec(batch * heads * seq, 0));
        let spec = AttentionSpec {
            head_dim,
            scale: (head_dim as f32).sqrt().recip(),
            visible_keys,
            is_causal: lookahead == 0,
            soft_cap: has_score_terms.then_some(3.0),
            bias: has_score_terms
                .then(|| self.normal("bias", [heads, cached + 2 * seq - 1], DType::F32)),
            is_bias_trained: false,
            sinks: has_score_terms.then(|| self.normal("sinks", [heads], DType::F32) + 3.0),
            dropout,
        };

        let forward = self.kernels.attention(&spec, qkv.clone())?;
        let mut grad_output = self.normal("grad_output", q_shape, dtype);
        if has_score_terms {
            // A sink's gradient is one sum over all queries, whose terms would otherwise cancel.
            grad_output = grad_output + forward.output.clone() * 4.0;
        }
        let gradients =
            self.kernels
                .attention_backward(&spec, qkv, Some(forward.clone()), grad_output)?;
        self.keep("output", forward.output);
        if let Some(log_sum_exp) = forward.log_sum_exp {
            self.keep("log_sum_exp", log_sum_exp);
        }
        self.keep("grad_q", gradients.qkv.q);
        self.keep("grad_k", gradients.qkv.k);
        self.keep("grad_v", gradients.qkv.v);
        if let Some(grad_sinks) = gradients.sinks {
            self.keep("grad_sinks", grad_sinks);
        }
        Ok(())
    }

    /// A plain RMS norm, and a layer norm with everything that can be fused into it.
    fn norm(&mut self, dtype: DType) -> Result<()> {
        for is_fused in [false, true] {
            let vector = |name| self.normal(name, [self.sizes.width], DType::F32);
            let optional = |name| is_fused.then(|| self.hidden(name, dtype));
            let spec = NormSpec {
                weight: vector("weight"),
                eps: 1e-2,
                centered: is_fused,
            };
            let bias = is_fused.then(|| vector("bias"));
            let normed = self.kernels.norm(
                spec.clone(),
                self.hidden("x", dtype),
                optional("branch"),
                bias,
            )?;
            let grad_output = self.hidden("grad_output", dtype);
            let gradients = self.kernels.norm_backward(
                spec,
                normed.input.clone(),
                grad_output,
                optional("residual"),
            )?;
            self.keep("input", normed.input);
            self.keep("output", normed.output);
            self.keep("grad_input", gradients.input);
            self.keep("grad_weight", host::fetch(gradients.weight_rows).sum_dim(0));
        }
        Ok(())
    }

    fn bias(&mut self, dtype: DType) -> Result<()> {
        let x = self.hidden("x", dtype);
        let bias = self.normal("bias", [self.sizes.width], DType::F32);
        self.keep("output", self.kernels.add_bias(x.clone(), bias.clone())?);
        self.keep("sum", self.kernels.sum_rows(x.clone().flatten(0, 1), None)?);
        self.keep(
            "running sum",
            self.kernels.sum_rows(x.flatten(0, 1), Some(bias))?,
        );
        Ok(())
    }

    fn dropout(&mut self, dtype: DType) -> Result<()> {
        let spec = self.dropout_spec(self.sizes.tokens(), 5);
        self.keep(
            "output",
            self.kernels.dropout(&spec, self.hidden("x", dtype))?,
        );
        Ok(())
    }

    fn rope(&mut self, dtype: DType) -> Result<()> {
        let Sizes {
            batch,
            seq,
            group,
            head_dim,
            ..
        } = self.sizes;
        let head_dim = head_dim.next_multiple_of(2);
        let x = self.normal("x", [batch, seq, group * head_dim], dtype);
        let whole = RopeLayout {
            head_dim,
            start: 0,
            pairs: head_dim / 2,
            is_interleaved: false,
        };
        let partial = RopeLayout {
            start: 1,
            pairs: head_dim / 4,
            ..whole
        };
        let interleaved = RopeLayout {
            is_interleaved: true,
            ..partial
        };
        for layout in [whole, partial, interleaved]
            .into_iter()
            .filter(|layout| layout.pairs > 0)
        {
            let angles = self.normal("angles", [batch, seq, 2 * layout.pairs], DType::F32);
            self.keep(
                "output",
                self.kernels
                    .rope(x.clone(), angles.clone(), layout, false)?,
            );
            self.keep(
                "grad_x",
                self.kernels.rope(x.clone(), angles, layout, true)?,
            );
        }
        Ok(())
    }

    fn activations(&mut self, dtype: DType) -> Result<()> {
        let [x, up, grad_output] = ["x", "up", "grad_output"].map(|name| self.hidden(name, dtype));
        let [grad_gate, grad_up] =
            self.kernels
                .swiglu_backward(x.clone(), up.clone(), grad_output.clone())?;
        self.keep("swiglu", self.kernels.swiglu(x.clone(), up)?);
        self.keep("grad_gate", grad_gate);
        self.keep("grad_up", grad_up);
        self.keep("gelu", self.kernels.gelu(x.clone())?);
        self.keep("grad_x", self.kernels.gelu_backward(x, grad_output)?);
        Ok(())
    }

    /// On the middle of a table, so that some ids belong to other ranks and some to no row at all.
    fn embedding(&mut self, dtype: DType) -> Result<()> {
        let Sizes { width, vocab, .. } = self.sizes;
        let rows = TableRows {
            held: 2..vocab + 2,
            total: vocab + 4,
            width,
        };
        let table = self.normal("table", [vocab * width], dtype);
        let ids = self.ids(rows.total);
        let embedded = self.kernels.embedding(&rows, table, ids.clone())?;
        self.keep("rows", embedded.rows);
        if let IdCheck::OnDevice(out_of_range) = embedded.ids {
            self.keep("out of range", host::fetch(out_of_range).clamp_max(1.0));
        }
        let grad_output = self.hidden("grad_output", DType::F32).flatten(0, 1);
        let sum = self
            .kernels
            .embedding_backward(&rows, ids.clone(), grad_output.clone(), None)?;
        self.keep(
            "grad_table",
            self.kernels
                .embedding_backward(&rows, ids, grad_output, Some(sum))?,
        );
        Ok(())
    }

    /// With three columns of padding.
    fn loss(&mut self, dtype: DType) -> Result<()> {
        let columns = self.sizes.vocab.max(4);
        let vocab = columns - 3;
        let tokens = self.sizes.tokens();
        let logits = TokenLogits {
            logits: self.normal("logits", [tokens, columns], dtype),
            vocab,
            targets: self.ids(vocab),
        };
        let terms = self.kernels.loss_terms(logits.clone())?;
        let grad_terms = self.normal("grad_terms", [2, tokens], DType::F32);
        self.keep(
            "grad_logits",
            self.kernels
                .loss_terms_backward(logits, terms.clone(), grad_terms)?,
        );
        self.keep("terms", terms);
        Ok(())
    }

    /// Flat tensors of very different lengths.
    fn several(&self, name: &str) -> Vec<Tensor<1>> {
        let Sizes {
            seq,
            width,
            vocab,
            group,
            ..
        } = self.sizes;
        let lens = [width * vocab, width, seq * width + 1]
            .into_iter()
            .cycle()
            .take(2 * group);
        lens.enumerate()
            .map(|(index, len)| self.normal(&format!("{name} {index}"), [len], DType::F32))
            .collect()
    }

    fn cast(&mut self) -> Result<()> {
        for weight in self.kernels.cast_weights(self.several("weight"))? {
            self.keep("weight", weight);
        }
        Ok(())
    }

    fn grad_norm(&mut self) -> Result<()> {
        let sums = self.kernels.sums_of_squares(self.several("grad"))?;
        let read = host::read_all(sums.unread().into_iter().collect())?;
        for sum in sums.finish(&read) {
            self.keep("sum of squares", host::flat(vec![sum as f32]));
        }
        Ok(())
    }

    /// Large values cancel, so the small ones that remain show every carry between the words.
    fn fixed_point(&mut self) -> Result<()> {
        let how = Quantization {
            scale: 2f32.powi(48),
            limit: 2f32.powi(60),
        };
        let len = 2 * self.sizes.tokens();
        let large = self.normal("large", [len], DType::F32);
        let small = self.normal("small", [len], DType::F32) * 1e-8;
        let sum_of = |addends: &[&Tensor<1>]| -> Result<FixedSum> {
            let mut sum = FixedSum {
                words: None,
                overflow: host::zeros(1, self.device),
            };
            for &addend in addends {
                sum = self.kernels.add_quantized(sum, addend.clone(), how)?;
            }
            Ok(sum)
        };
        let first = sum_of(&[&small, &large, &small])?;
        let second = sum_of(&[&large.clone().neg(), &small])?;
        let too_large = sum_of(&[&(large.clone() * 1e9)])?;

        if let (Some(first), Some(second)) = (first.words, second.words) {
            // Words are cut between ranks as floats are, and no bit may change on the way.
            let [first, second] = [first, second].map(|words| host::window(&words, 2..2 * len));
            self.keep("words", self.kernels.dequantize(first.clone(), how.scale)?);
            let words = self.kernels.add_integers(first, second)?;
            self.keep("sum", self.kernels.dequantize(words, how.scale)?);
        }
        self.keep("no overflow", first.overflow);
        self.keep("overflow", too_large.overflow);
        for values in [large, small] {
            let squares = self
                .kernels
                .integer_sum_of_squares(vec![values.clone(), values])?;
            self.keep("squares", host::flat(vec![squares.unwrap_or(-1) as f32]));
        }
        Ok(())
    }

    fn adamw(&mut self) -> Result<()> {
        let mut updates = Vec::new();
        for (index, grad) in self.several("grad").into_iter().enumerate() {
            let shape = grad.dims();
            let state = AdamWState {
                weight: self.normal("weight", shape, DType::F32),
                exp_avg: self.normal("exp_avg", shape, DType::F32),
                exp_avg_sq: self
                    .tensor(shape, DType::F32, |at| Key::new(at as u64).uniform() as f32),
            };
            let step_size = 0.2 + 0.1 * index as f32;
            let step = AdamWStep {
                grad_scale: 0.7,
                betas: [0.9, 0.95],
                eps: 1e-2,
                decay: 0.9,
                step_size,
                root_correction: 1.5,
            };
            updates.push(AdamWUpdate { step, grad, state });
        }
        for state in self.kernels.adamw(updates)? {
            self.keep("weight", state.weight);
            self.keep("exp_avg", state.exp_avg);
            self.keep("exp_avg_sq", state.exp_avg_sq);
        }
        Ok(())
    }
}
