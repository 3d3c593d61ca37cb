//! Products against their definition, in every form and on every instruction set.

use super::*;
use crate::Key;

fn operand<T: Copy>(values: &[T], rows: usize, cols: usize, transposed: bool) -> Matrix<'_, T> {
    if transposed {
        Matrix::new(values, cols, rows).transposed()
    } else {
        Matrix::new(values, rows, cols)
    }
}

#[test]
fn an_operand_in_bf16_gives_the_bits_that_its_widened_values_give() {
    for case in 0..48 {
        let key = Key::new(case);
        let size = |name, most| 2 + (key.named(name).bits() % most) as usize;
        let [m, n, k] = [size("m", 70), size("n", 140), size("k", 600)];
        let cpu = Cpu::best();
        let [left_bits, right_bits] = [("a", m * k), ("b", k * n)].map(|(name, len)| {
            let values = (0..len as u64).map(|i| key.named(name).at(i).normal());
            cpu.narrow(&Vec::from_iter(values))
        });
        let [left, right] = [&left_bits, &right_bits].map(|bits| cpu.widen(bits));
        let a = operand(&left, m, k, case % 2 == 0);
        let b = operand(&right, k, n, case % 4 < 2);
        let a_bits = operand(&left_bits, m, k, case % 2 == 0);
        let b_bits = operand(&right_bits, k, n, case % 4 < 2);

        let form = [Form::Exact, Form::Rounded, Form::Paired][case as usize % 3];
        for cpu in Cpu::available() {
            let products = Products { cpu, form };
            let expected = products.matmul(a, b);
            assert!(
                products.matmul(a_bits, b) == expected && products.matmul(a, b_bits) == expected,
                "{} {form:?} on {m}x{n}x{k}",
                cpu.name()
            );
        }
    }
}

#[test]
fn products_match_the_definition_and_ignore_the_thread_count() {
    let pools = [1, 3].map(|threads| {
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap()
    });
    for case in 0..120 {
        let key = Key::new(case);
        let size = |name, most| 1 + (key.named(name).bits() % most) as usize;
        let m = size("m", if case % 7 == 0 { 1 } else { 110 });
        let n = size("n", if case % 4 == 0 { 700 } else { 70 });
        let k = size("k", if case % 6 == 1 { 3 } else { 1100 });
        let random = |name, len| -> Vec<f32> {
            (0..len as u64)
                .map(|i| key.named(name).at(i).normal())
                .collect()
        };
        let left = random("a", m * k);
        let right = random("b", k * n);
        let start = random("c", m * n);
        let a = operand(&left, m, k, case % 3 == 0);
        let b = operand(&right, k, n, case % 5 < 2);
        let form = [Form::Exact, Form::Rounded, Form::Paired][(case / 20) as usize % 3];
        let narrow = Cpu::best();
        let [left_taken, right_taken] = [&left, &right].map(|x| {
            if form == Form::Exact {
                x.clone()
            } else {
                narrow.widen(&narrow.narrow(x))
            }
        });
        let at =
            |x: Matrix, taken: &[f32], i, j| f64::from(taken[i * x.row_stride + j * x.col_stride]);
        let term = |i: usize, p| at(a, &left_taken, i / n, p) * at(b, &right_taken, p, i % n);
        let expected: Vec<f64> = (0..m * n)
            .map(|i| (0..k).map(|p| term(i, p)).sum())
            .collect();
        for cpu in Cpu::available() {
            let products = Products { cpu, form };
            let product = pools[0].install(|| products.matmul(a, b));
            assert_eq!(product, pools[1].install(|| products.matmul(a, b)));
            let mut sum = start.clone();
            pools[1].install(|| products.matmul_add(a, b, &mut sum));
            for (i, expected) in expected.iter().enumerate() {
                for got in [product[i], sum[i] - start[i]] {
                    assert!(
                        (f64::from(got) - expected).abs() < 2e-4,
                        "{} {form:?} on {m}x{n}x{k}",
                        cpu.name()
                    );
                }
            }
        }
    }
}
