//! Turns stored shards into the weights that layers compute with.

use crate::comm::{Collective, Started};
use crate::{Engine, Result};

/// Makes each part's weights usable in time, fetching the next part's while this one runs.
pub(crate) struct Gatherer<'a> {
    engine: &'a Engine,
    /// The part that was fetched ahead, with the parameters asked for.
    ahead: Option<(usize, Vec<usize>, Started)>,
}

impl<'a> Gatherer<'a> {
    pub(crate) fn new(engine: &'a Engine) -> Self {
        Self { engine, ahead: None }
    }

    /// Runs `work` with the weights of `part`; `next` is the part that will run after it.
    pub(crate) fn with<R>(&mut self, part: usize, next: Option<usize>, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let Engine { runtime, layout, .. } = self.engine;
        let (_, params, started) = match self.ahead.take() {
            Some(ahead) if ahead.0 == part => ahead,
            _ => self.start(part)?,
        };
        self.ahead = next.map(|next| self.start(next)).transpose()?;
        params.into_iter().zip(started.finish()?).for_each(|(param, value)| runtime.set_value(param, Some(value)));
        let result = work();
        self.engine.note_progress();
        if layout.zero == 3 {
            self.engine.model.parts()[part].params().iter().for_each(|&param| runtime.set_value(param, None));
        }
        result
    }

    /// Below ZeRO 3 gathered weights stay until the next update, so each is fetched once a step.
    fn start(&self, part: usize) -> Result<(usize, Vec<usize>, Started)> {
        let Engine { model, runtime, shards, mesh, .. } = self.engine;
        let missing: Vec<_> =
            model.parts()[part].params().iter().copied().filter(|&param| !runtime.has_value(param)).collect();
        let (lens, windows) =
            missing.iter().map(|param| (shards[param].held.len(), shards[param].weight.clone())).unzip();
        Ok((part, missing, mesh.shards.start(Collective::AllGather(lens), windows)?))
    }
}
