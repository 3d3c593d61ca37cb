//! The tensors of a save that is under way.
//!
//! A snapshot shares the engine's buffers, so taking it copies nothing. An update copies a tensor only if the writer
//! still holds it, and first waits until what the writer holds fits the budget.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use ashloom_core::host::{self, Values};
use ashloom_store::Region;
use burn::Tensor;

use crate::{Error, Result};

pub(super) struct Held {
    pub values: Tensor<1>,
    /// Where they start among the values of the box that this rank computes with.
    pub start: usize,
    pub is_trained: bool,
}

pub(super) struct Snapshot {
    /// By name, which is the order of writing.
    unwritten: Mutex<BTreeMap<String, Held>>,
    shrunk: Condvar,
}

impl Snapshot {
    pub(super) fn new(tensors: BTreeMap<String, Held>) -> Self {
        Self {
            unwritten: Mutex::new(tensors),
            shrunk: Condvar::new(),
        }
    }

    /// Copies out part of a tensor, and lets go of those before it.
    pub(super) fn read(&self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let mut unwritten = self.lock();
        while unwritten
            .first_key_value()
            .is_some_and(|(first, _)| first.as_str() < name)
        {
            unwritten.pop_first();
            self.shrunk.notify_all();
        }
        let held = unwritten
            .get(name)
            .ok_or_else(|| Error::Misuse(format!("this rank does not hold `{name}`")))?;
        let start = region.window().start - held.start;
        // On the CPU this is a view, and from a GPU it reads no more than the window.
        let values = Values::of(host::window(&held.values, start..start + out.len()));
        // Or retention would in time replace every good checkpoint by a useless one.
        let mut is_finite = true;
        for (out, &value) in out.iter_mut().zip(&*values) {
            (*out, is_finite) = (value, is_finite & value.is_finite());
        }
        if is_finite {
            Ok(())
        } else {
            Err(Error::NotFinite(name.to_owned()))
        }
    }

    pub(super) fn release(&self) {
        self.lock().clear();
        self.shrunk.notify_all();
    }

    /// Waits until updating every tensor would copy at most `allowed` bytes, and returns how many it would.
    pub(super) fn wait_until_within(&self, allowed: u64) -> u64 {
        let copied = |unwritten: &BTreeMap<String, Held>| -> u64 {
            unwritten
                .values()
                .filter(|held| held.is_trained)
                .map(|held| 4 * held.values.dims()[0] as u64)
                .sum()
        };
        let unwritten = self
            .shrunk
            .wait_while(self.lock(), |unwritten| copied(unwritten) > allowed);
        copied(&unwritten.unwrap_or_else(PoisonError::into_inner))
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Held>> {
        self.unwritten
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
