//! An exponential moving average of the weights, kept as further state of any optimizer.

use std::sync::Arc;

use ashloom_core::{Optimizer, Param, Result, StateSpec, Update, Updated};
use ashloom_parallel::AVERAGE;

use crate::config::check::below_one;

/// Another optimizer, and an average of the weights after each of its updates.
///
/// At step `t` the average gives the weights of step `s` a share in proportion to `decay^(t - s)`, so
/// it owes nothing to the initial weights. [`LoadRules::ema`](ashloom_parallel::LoadRules::ema)
/// reads it from a checkpoint in place of the weights.
///
/// # Example
/// For a training loop of your own. A run sets `optim.ema_decay` instead.
///
/// ```
/// # use std::sync::Arc;
/// # use ashloom_parallel::Training;
/// # use ashloom_train::optim::{AdamW, Ema};
/// let optimizer = Ema::new(Arc::new(AdamW::default()), 0.999)?;
/// let training = Training::new(Arc::new(optimizer), 0.0);
/// # Ok::<(), ashloom_train::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "AveragedModel", alias = "Polyak")]
pub struct Ema {
    inner: Arc<dyn Optimizer>,
    decay: f64,
}

impl Ema {
    /// `inner`, with an average over about the last `1 / (1 - decay)` steps.
    ///
    /// # Errors
    /// [`Error::Input`](crate::Error::Input) unless `decay` is from 0 to under 1.
    pub fn new(inner: Arc<dyn Optimizer>, decay: f64) -> crate::Result<Self> {
        below_one("the average's decay", decay)?;
        Ok(Self { inner, decay })
    }
}

impl Optimizer for Ema {
    fn state(&self, param: &Param) -> Vec<StateSpec> {
        let mut state = vec![StateSpec::per_value(AVERAGE)];
        state.extend(self.inner.state(param));
        state
    }

    fn needs_whole(&self, param: &Param) -> bool {
        self.inner.needs_whole(param)
    }

    fn update(&self, mut update: Update) -> Result<Updated> {
        let average = update.state.remove(0);
        let share = (1.0 - self.decay) / (1.0 - self.decay.powf(update.count as f64));

        let (weight, mut state) = self.inner.update(update)?;
        state.insert(0, (weight.clone() - average.clone()) * share + average);
        Ok((weight, state))
    }
}
