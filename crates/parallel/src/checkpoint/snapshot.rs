//! The tensors of a save that is under way.
//!
//! A snapshot shares the engine's buffers, so taking it copies nothing. An update copies a tensor only
//! if the snapshot still holds it, and first waits until all that it holds fits the budget.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, PoisonError};

use ashloom_core::host::{self, Values};
use ashloom_store::Region;
use burn::Tensor;

use crate::error::{Error, Result};
use crate::lock::lock;

/// This rank's window of one tensor.
pub(super) struct Held {
    pub values: Tensor<1>,
    /// Where the window starts among the values of the box that this rank computes with.
    pub start: usize,
    pub is_trained: bool,
}

impl Held {
    /// The bytes that an update would copy.
    fn bytes_to_copy(&self) -> u64 {
        if self.is_trained {
            (size_of::<f32>() * self.values.dims()[0]) as u64
        } else {
            0
        }
    }
}

#[derive(Default)]
struct Unwritten {
    /// By name, which is the order of writing.
    tensors: BTreeMap<String, Held>,
    /// The sum over those tensors.
    bytes_to_copy: u64,
}

pub(super) struct Snapshot {
    unwritten: Mutex<Unwritten>,
    shrunk: Condvar,
}

impl Snapshot {
    pub(super) fn new(tensors: BTreeMap<String, Held>) -> Self {
        let bytes_to_copy = tensors.values().map(Held::bytes_to_copy).sum();
        Self {
            unwritten: Mutex::new(Unwritten {
                tensors,
                bytes_to_copy,
            }),
            shrunk: Condvar::new(),
        }
    }

    /// Copies out a region of the tensor `name`, and lets go of the tensors before it.
    pub(super) fn read(&self, name: &str, region: &Region, out: &mut [f32]) -> Result<()> {
        let mut unwritten = lock(&self.unwritten);
        while let Some(first) = unwritten.tensors.first_entry()
            && first.key().as_str() < name
        {
            let written = first.remove();
            unwritten.bytes_to_copy -= written.bytes_to_copy();
            self.shrunk.notify_all();
        }

        let Some(held) = unwritten.tensors.get(name) else {
            return Err(Error::Misuse(format!("this rank does not hold `{name}`")));
        };
        let start = region.window().start - held.start;
        // On the CPU this is a view, and from a GPU it reads no more than the window.
        let values = Values::of(host::window(&held.values, start..start + out.len()));

        // Refuse values that are not finite: retention would otherwise delete the last good checkpoint.
        let mut is_finite = true;
        for (out, &value) in out.iter_mut().zip(&*values) {
            *out = value;
            is_finite &= value.is_finite();
        }
        if is_finite {
            Ok(())
        } else {
            Err(Error::NotFinite(name.to_owned()))
        }
    }

    /// Lets go of all tensors.
    pub(super) fn release(&self) {
        *lock(&self.unwritten) = Unwritten::default();
        self.shrunk.notify_all();
    }

    /// Waits until updating every tensor would copy at most `allowed` bytes, and returns how many it would.
    pub(super) fn wait_until_within(&self, allowed: u64) -> u64 {
        let is_too_much = |unwritten: &mut Unwritten| unwritten.bytes_to_copy > allowed;
        let unwritten = self.shrunk.wait_while(lock(&self.unwritten), is_too_much);
        unwritten
            .unwrap_or_else(PoisonError::into_inner)
            .bytes_to_copy
    }
}
