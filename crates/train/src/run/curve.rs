//! The loss over a run, drawn in text.

const COLUMNS: usize = 64;
const ROWS: usize = 10;
/// The bit of each dot of a Braille character, which has two columns of four.
const DOTS: [[u32; 4]; 2] = [[0x01, 0x02, 0x04, 0x40], [0x08, 0x10, 0x20, 0x80]];

/// The mean loss of equal stretches of steps, of which there are never more than twice the dots across.
#[derive(Default)]
pub(super) struct Curve {
    /// Each stretch's sum and count.
    stretches: Vec<(f64, u64)>,
    /// A stretch is two to this power long.
    doublings: u32,
    steps: Option<(u64, u64)>,
}

impl Curve {
    pub(super) fn add(&mut self, step: u64, loss: f64) {
        if !loss.is_finite() {
            return;
        }
        self.steps = Some((self.steps.map_or(step, |steps| steps.0), step));
        if self.stretches.len() == 4 * COLUMNS
            && self.stretches[4 * COLUMNS - 1].1 == 1 << self.doublings
        {
            self.stretches = self
                .stretches
                .as_chunks()
                .0
                .iter()
                .map(|[a, b]| (a.0 + b.0, a.1 + b.1))
                .collect();
            self.doublings += 1;
        }
        match self.stretches.last_mut() {
            Some((sum, count)) if *count < 1 << self.doublings => {
                (*sum, *count) = (*sum + loss, *count + 1)
            }
            _ => self.stretches.push((loss, 1)),
        }
    }

    /// `None` with fewer than two steps.
    pub(super) fn drawn(&self) -> Option<String> {
        let means: Vec<_> = self
            .stretches
            .iter()
            .map(|(sum, count)| sum / *count as f64)
            .collect();
        let (first, last) = self.steps.filter(|_| means.len() > 1)?;
        let (low, high) = means
            .iter()
            .fold((f64::MAX, f64::MIN), |(low, high), &mean| {
                (low.min(mean), high.max(mean))
            });
        let depth_at = |x: usize| {
            let place = x as f64 * (means.len() - 1) as f64 / (2 * COLUMNS - 1) as f64;
            let (before, after) = (
                means[place as usize],
                means[(place.ceil() as usize).min(means.len() - 1)],
            );
            ((high - before - (after - before) * place.fract()) / (high - low).max(1e-12)
                * (4 * ROWS - 1) as f64)
                .round() as usize
        };
        let mut cells = [[0x2800; COLUMNS]; ROWS];
        for x in 0..2 * COLUMNS {
            let (from, to) = (depth_at(x.saturating_sub(1)), depth_at(x));
            (from.min(to)..=from.max(to).min(4 * ROWS - 1))
                .for_each(|y| cells[y / 4][x / 2] |= DOTS[x % 2][y % 4]);
        }
        let line = |(row, cells): (usize, &[u32; COLUMNS])| {
            let label = [(0, high), (ROWS - 1, low)]
                .iter()
                .find(|label| label.0 == row)
                .map(|label| format!("{:.3}", label.1));
            format!(
                "{:>8} |{}\n",
                label.unwrap_or_default(),
                cells
                    .iter()
                    .filter_map(|&cell| char::from_u32(cell))
                    .collect::<String>()
            )
        };
        let (first, plot) = (
            format!("step {first}"),
            cells.iter().enumerate().map(line).collect::<String>(),
        );
        Some(format!(
            "{plot}    loss  {first}{last:>width$}",
            width = COLUMNS - first.len()
        ))
    }
}

#[test]
fn a_falling_loss_runs_from_the_top_left_to_the_bottom_right_in_bounded_memory() {
    let mut curve = Curve::default();
    curve.add(1, f64::NAN);
    assert!(curve.drawn().is_none());
    (2..=100_001).for_each(|step| curve.add(step, if step < 50_000 { 4.0 } else { 2.0 }));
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
