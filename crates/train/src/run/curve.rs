//! The loss over a run, drawn in text.

const COLUMNS: usize = 64;
const ROWS: usize = 10;
/// The bit of each dot of a Braille character, which has two columns of four.
const DOTS: [[u32; 4]; 2] = [[0x01, 0x02, 0x04, 0x40], [0x08, 0x10, 0x20, 0x80]];
/// The Braille character without dots.
const BLANK: u32 = 0x2800;
const DOTS_ACROSS: usize = 2 * COLUMNS;
const DOTS_DOWN: usize = 4 * ROWS;
const MOST_STRETCHES: usize = 2 * DOTS_ACROSS;

/// The losses of consecutive steps.
#[derive(Clone, Copy)]
struct Stretch {
    sum: f64,
    steps: u64,
}

/// The mean loss of equal stretches of steps. When there are too many, neighbours are merged, so a
/// run of any length takes the same memory.
#[derive(Default)]
pub(super) struct Curve {
    stretches: Vec<Stretch>,
    /// How often stretches have been merged.
    doublings: u32,
    first_step: u64,
    last_step: u64,
}

impl Curve {
    pub(super) fn add(&mut self, step: u64, loss: f64) {
        if !loss.is_finite() {
            return;
        }
        if self.stretches.is_empty() {
            self.first_step = step;
        }
        self.last_step = step;

        if let Some(last) = self.stretches.last_mut()
            && last.steps < 1 << self.doublings
        {
            last.sum += loss;
            last.steps += 1;
            return;
        }
        if self.stretches.len() == MOST_STRETCHES {
            let (pairs, _) = self.stretches.as_chunks();
            let merge = |[a, b]: &[Stretch; 2]| Stretch {
                sum: a.sum + b.sum,
                steps: a.steps + b.steps,
            };
            self.stretches = pairs.iter().map(merge).collect();
            self.doublings += 1;
        }
        self.stretches.push(Stretch {
            sum: loss,
            steps: 1,
        });
    }

    /// `None` with fewer than two steps.
    pub(super) fn drawn(&self) -> Option<String> {
        if self.stretches.len() < 2 {
            return None;
        }
        let means: Vec<_> = self
            .stretches
            .iter()
            .map(|stretch| stretch.sum / stretch.steps as f64)
            .collect();
        let low = means.iter().copied().fold(f64::MAX, f64::min);
        let high = means.iter().copied().fold(f64::MIN, f64::max);

        let mut text = String::new();
        for (row, cells) in plot(&means, low, high).iter().enumerate() {
            let label = match row {
                0 => format!("{high:.3}"),
                _ if row == ROWS - 1 => format!("{low:.3}"),
                _ => String::new(),
            };
            let cells: String = cells
                .iter()
                .filter_map(|&cell| char::from_u32(cell))
                .collect();
            text += &format!("{label:>8} |{cells}\n");
        }

        let first = format!("step {}", self.first_step);
        let width = COLUMNS - first.len();
        text += &format!("    loss  {first}{:>width$}", self.last_step);
        Some(text)
    }
}

/// A line through `means`, with `high` at the top and `low` at the bottom.
fn plot(means: &[f64], low: f64, high: f64) -> [[u32; COLUMNS]; ROWS] {
    let last = means.len() - 1;
    let dots_from_top = |x: usize| {
        let place = x as f64 * last as f64 / (DOTS_ACROSS - 1) as f64;
        let before = means[place as usize];
        let after = means[last.min(place.ceil() as usize)];
        let below_high = high - before - (after - before) * place.fract();
        let share = below_high / (high - low).max(1e-12);
        ((share * (DOTS_DOWN - 1) as f64).round() as usize).min(DOTS_DOWN - 1)
    };

    let mut cells = [[BLANK; COLUMNS]; ROWS];
    for x in 0..DOTS_ACROSS {
        // Filling in from the previous dot leaves no gaps where the line is steep.
        let from = dots_from_top(x.saturating_sub(1));
        let to = dots_from_top(x);
        for y in from.min(to)..=from.max(to) {
            cells[y / 4][x / 2] |= DOTS[x % 2][y % 4];
        }
    }
    cells
}

#[test]
fn a_falling_loss_runs_from_the_top_left_to_the_bottom_right_in_bounded_memory() {
    let mut curve = Curve::default();
    curve.add(1, f64::NAN);
    assert!(curve.drawn().is_none());
    for step in 2..=100_001 {
        curve.add(step, if step < 50_000 { 4.0 } else { 2.0 });
    }
    let drawn = curve.drawn().unwrap();
    let lines: Vec<_> = drawn.lines().collect();
    assert!(
        lines[0].starts_with("   4.000 |⠉⠉⠉") && lines[0].ends_with('⠀'),
        "{drawn}"
    );
    assert!(
        lines[9].starts_with("   2.000 |⠀") && lines[9].ends_with("⣀⣀⣀"),
        "{drawn}"
    );
    assert!(
        lines[10].starts_with("    loss  step 2 ")
            && lines[10].ends_with(" 100001")
            && curve.stretches.len() <= 256
    );
}
