//! Each instruction set against the portable vector, on drawn shapes.
//!
//! `ashloom-core` compares the kernels with their definitions in Burn. These tests need no Burn, so they also run for
//! other processors, under emulation.

use crate::simd::dispatch::Isa;
use crate::*;

struct Case(Key);

impl Case {
    fn size(&self, name: &str, most: usize) -> usize {
        1 + (self.0.named(name).bits() % most as u64) as usize
    }

    fn normal(&self, name: &str, len: usize) -> Vec<f32> {
        (0..len as u64)
            .map(|at| self.0.named(name).at(at).normal())
            .collect()
    }
}

/// The norm of the difference, over that of `expected`.
fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let error: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = expected.iter().map(|x| x * x).sum();
    (error / size.max(f32::MIN_POSITIVE)).sqrt()
}

/// `results` gives each of some kernels' results under its name.
fn assert_all_agree(results: impl Fn(&Case, Cpu) -> Vec<(&'static str, Vec<f32>)>) {
    for number in 0..8 {
        let case = Case(Key::new(number));
        let expected = results(&case, Cpu(Isa::Portable));
        for cpu in Cpu::available() {
            for ((name, got), (_, expected)) in results(&case, cpu).iter().zip(&expected) {
                assert!(
                    relative_error(got, expected) <= 1e-5,
                    "{name} with {}, case {number}",
                    cpu.name()
                );
            }
        }
    }
}

#[test]
fn kernels_on_rows_agree() {
    assert_all_agree(|case, cpu| {
        let width = 2 * (1 + case.size("width", 90));
        let rows = case.size("rows", 40);
        let [x, y, grad] = ["x", "y", "grad"].map(|name| case.normal(name, rows * width));
        let norm = Norm {
            weight: &y[..width],
            eps: 1e-5,
            centered: rows % 2 == 0,
        };
        let norm_gradients = cpu.norm_backward(norm, &x, &grad, Some(&y));
        let rope = RopeLayout {
            head_dim: width,
            start: 0,
            pairs: width / 2,
            is_interleaved: rows % 3 == 0,
        };

        let [mut grad_gate, mut grad_up] = [x.clone(), y.clone()];
        cpu.swiglu_backward(&mut grad_gate, &mut grad_up, &grad);
        let log_sum_exp = cpu.log_sum_exp(&x, width);
        let mut softmax = x.clone();
        cpu.scaled_softmax(&mut softmax, &log_sum_exp, &y[..rows]);

        let step = AdamWStep {
            grad_scale: 0.5,
            betas: [0.9, 0.95],
            eps: 1e-8,
            decay: 0.9,
            step_size: 0.1,
            root_correction: 2.0,
        };
        let [mut weight, mut first, mut second] = [x.clone(), y.clone(), vec![0.5; x.len()]];
        cpu.adamw(step, &mut weight, &grad, &mut first, &mut second);
        vec![
            ("norm", cpu.norm(norm, &x)),
            ("the norm's input gradient", norm_gradients.input),
            ("the norm's weight gradient", norm_gradients.weight),
            ("rope", cpu.rope(&x, &y, rope, false)),
            ("swiglu", cpu.swiglu(&x, &y)),
            ("the gate's gradient", grad_gate),
            ("the gated values' gradient", grad_up),
            ("gelu", cpu.gelu(&x)),
            ("gelu's gradient", cpu.gelu_backward(&x, &grad)),
            ("exact gelu", cpu.exact_gelu(&x)),
            ("log-sum-exp", log_sum_exp),
            ("softmax", softmax),
            ("the sum of rows", cpu.sum_rows(&x, width)),
            ("the sum of squares", vec![cpu.sum_of_squares(&x) as f32]),
            ("AdamW", [weight, first, second].concat()),
        ]
    });
}

#[test]
fn kernels_on_rows_give_the_same_bits_on_any_number_of_threads() {
    for number in 0..6 {
        let case = Case(Key::new(number));
        let width = 2 * (3 + case.size("width", 90));
        let rows = (20_000 + case.size("values", 100_000)) / width;
        let [x, y, grad] = ["x", "y", "grad"].map(|name| case.normal(name, rows * width));
        let norm = Norm {
            weight: &y[..width],
            eps: 1e-5,
            centered: number % 2 == 0,
        };

        let cpu = Cpu::best();
        let results = || {
            let norm_gradients = cpu.norm_backward(norm, &x, &grad, Some(&y));
            let [mut grad_gate, mut grad_up] = [x.clone(), y.clone()];
            cpu.swiglu_backward(&mut grad_gate, &mut grad_up, &grad);
            [
                cpu.norm(norm, &x),
                norm_gradients.input,
                norm_gradients.weight,
                cpu.swiglu(&x, &y),
                grad_gate,
                grad_up,
                cpu.sum_rows(&x, width),
                cpu.widen(&cpu.narrow(&x)),
            ]
        };
        let [expected, others @ ..] = [1, 2, 7].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
            pool.unwrap().install(results)
        });
        assert!(others.iter().all(|got| *got == expected), "case {number}");
    }
}

#[test]
fn attention_agrees() {
    assert_all_agree(|case, cpu| {
        let seq = 1 + case.size("seq", 110);
        let kv_heads = case.size("kv_heads", 2);
        let heads = kv_heads * case.size("group", 3);
        let head_dim = case.size("head_dim", 70);
        let call = Attention {
            batch: 1,
            queries: seq,
            keys: seq,
            key_capacity: seq,
            heads,
            kv_heads,
            head_dim,
            scale: 0.2,
            first_key: None,
            last_key: None,
            soft_cap: (seq % 2 == 0).then_some(5.0),
            bias: None,
            sinks: None,
            dropout: None,
            is_bf16: false,
        };
        let [q, grad] = ["q", "grad"].map(|name| case.normal(name, seq * heads * head_dim));
        let [k, v] = ["k", "v"].map(|name| case.normal(name, seq * kv_heads * head_dim));
        vec![
            ("attention", cpu.attention(call, [&q, &k, &v])),
            (
                "its gradients",
                cpu.attention_backward(call, [&q, &k, &v], &grad)
                    .qkv
                    .concat(),
            ),
        ]
    });
}

#[test]
fn attention_in_bf16_differs_only_by_the_rounding_of_its_weights_and_their_gradients() {
    for number in 0..12 {
        let case = Case(Key::new(number));
        let queries = 8 + case.size("queries", 110);
        let keys = queries + (number % 2) as usize * case.size("earlier", 90);
        let heads = case.size("heads", 2);
        let head_dim = 3 + case.size("head_dim", 70);
        let window = 4 + case.size("window", keys);
        let first_keys: Vec<u32> = (keys - queries..keys)
            .map(|token| (token + 1).saturating_sub(window) as u32)
            .collect();
        let exact = Attention {
            batch: 1,
            queries,
            keys,
            key_capacity: keys,
            heads,
            kv_heads: 1,
            head_dim,
            scale: 0.2,
            first_key: Some(&first_keys),
            last_key: None,
            soft_cap: None,
            bias: None,
            sinks: None,
            dropout: None,
            is_bf16: false,
        };

        for cpu in Cpu::available() {
            let rounded = |name, len| cpu.widen(&cpu.narrow(&case.normal(name, len)));
            let [q, grad] = ["q", "grad"].map(|name| rounded(name, queries * heads * head_dim));
            let [k, v] = ["k", "v"].map(|name| rounded(name, keys * head_dim));
            let results = |call| {
                let [grad_q, grad_k, grad_v] =
                    cpu.attention_backward(call, [&q, &k, &v], &grad).qkv;
                [cpu.attention(call, [&q, &k, &v]), grad_q, grad_k, grad_v]
            };
            let in_bf16 = results(Attention {
                is_bf16: true,
                ..exact
            });
            for (got, expected) in in_bf16.iter().zip(results(exact)) {
                // Each product has one operand that is rounded, by at most 2⁻⁸ of each value.
                let error = relative_error(got, &expected);
                assert!(
                    0.0 < error && error < 1.0 / 256.0,
                    "{error} with {}, case {number}",
                    cpu.name()
                );
            }
        }
    }
}

#[test]
fn one_query_in_a_cache_with_spare_room_attends_like_the_last_of_all() {
    for number in 0..12 {
        let case = Case(Key::new(number));
        let batch = case.size("batch", 3);
        let seq = 1 + case.size("seq", 70);
        let kv_heads = case.size("kv_heads", 2);
        let heads = kv_heads * case.size("group", 3);
        let head_dim = case.size("head_dim", 70);
        let width = heads * head_dim;
        let kv_width = kv_heads * head_dim;
        let q = case.normal("q", batch * seq * width);
        let [k, v] = ["k", "v"].map(|name| case.normal(name, batch * seq * kv_width));
        let window = case.size("window", 2 * seq);
        let first_keys: Vec<u32> = (0..batch * seq)
            .map(|token| (token % seq + 1).saturating_sub(window) as u32)
            .collect();
        let sinks = case.normal("sinks", heads);
        let all = Attention {
            batch,
            queries: seq,
            keys: seq,
            key_capacity: seq,
            heads,
            kv_heads,
            head_dim,
            scale: 0.2,
            first_key: Some(&first_keys),
            last_key: None,
            soft_cap: (number % 2 == 0).then_some(5.0),
            bias: None,
            sinks: (number % 3 == 0).then_some(&sinks),
            dropout: None,
            is_bf16: false,
        };

        let last_tokens = |x: &[f32]| -> Vec<f32> {
            let sequences = x.chunks(seq * width);
            sequences
                .flat_map(|x| &x[(seq - 1) * width..])
                .copied()
                .collect()
        };
        let spare_room = vec![f32::NAN; 5 * kv_width];
        let [cached_k, cached_v] =
            [&k, &v].map(|x| Vec::from_iter(x.chunks(seq * kv_width)).join(&spare_room[..]));
        let one = Attention {
            queries: 1,
            key_capacity: seq + 5,
            first_key: Some(&vec![first_keys[seq - 1]; batch]),
            ..all
        };
        for cpu in Cpu::available() {
            let expected = last_tokens(&cpu.attention(all, [&q, &k, &v]));
            let got = cpu.attention(one, [&last_tokens(&q), &cached_k, &cached_v]);
            let is_close = |(got, expected): (&f32, &f32)| (got - expected).abs() < 1e-5;
            assert!(
                got.iter().zip(&expected).all(is_close),
                "case {number} with {}",
                cpu.name()
            );
        }
    }
}
