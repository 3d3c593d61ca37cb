//! Page-aligned memory for transfers.

use std::ops::{Deref, DerefMut};

pub(crate) const PAGE: usize = 4096;

/// Bytes that start at a page, with room to the end of one, as direct I/O needs.
#[derive(Debug)]
pub struct Buffer {
    /// One page longer than the capacity, so that a page boundary lies within its first page.
    memory: Vec<u8>,
    /// The offset of that boundary.
    start: usize,
    len: usize,
}

impl Buffer {
    pub(crate) fn with_capacity(capacity: usize) -> Self {
        let memory = vec![0; capacity.next_multiple_of(PAGE) + PAGE];
        Self {
            start: memory.as_ptr().addr().wrapping_neg() % PAGE,
            memory,
            len: 0,
        }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.memory.len() - PAGE
    }

    /// Sets the length, keeping whatever bytes are there.
    pub(crate) fn resize(&mut self, len: usize) {
        assert!(len <= self.capacity());
        self.len = len;
    }

    pub(crate) fn extend(&mut self, bytes: &[u8]) {
        let old_len = self.len;
        self.resize(old_len + bytes.len());
        self[old_len..].copy_from_slice(bytes);
    }

    pub(crate) fn in_whole_pages(&self) -> &[u8] {
        &self.memory[self.start..][..self.len.next_multiple_of(PAGE)]
    }

    pub(crate) fn in_whole_pages_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len.next_multiple_of(PAGE)]
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }
}
