//! Identities for the calls of layers that have no parameter to be known by.

use ashloom_kernels::Key;

use super::input_cache::StepInputs;

/// One call of dropout or attention within one part. A site selects the call's random numbers, or
/// its entry in the KV cache.
///
/// Calls are numbered in the order in which the part makes them, which is the same under every
/// layout and in a recomputation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    pub part: usize,
    pub call: u64,
}

impl Site {
    /// The site of the adapter with this first `factor`. It is apart from the numbered calls, so that adapters
    /// change none of the model's own random numbers.
    pub(crate) fn of_adapter(part: usize, factor: usize) -> Self {
        Self {
            part,
            call: u64::MAX - factor as u64,
        }
    }

    /// A dropout key for each sample. The key depends on the sample's place in the global batch,
    /// and not on the layout.
    pub(crate) fn sample_keys(self, inputs: StepInputs) -> impl Iterator<Item = Key> + use<> {
        let site_key = Key::new(inputs.seed)
            .named("dropout")
            .at(inputs.step)
            .at(self.part as u64)
            .at(self.call);
        inputs.batch.rows().map(move |row| site_key.at(row as u64))
    }
}
