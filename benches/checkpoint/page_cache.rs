//! How much of a folder's files the page cache holds.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

fn files_in(folder: &Path) -> Vec<File> {
    let paths = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files_in(&path)
            } else {
                File::open(path).into_iter().collect()
            }
        })
        .collect()
}

/// In MiB, by `mincore`.
pub fn resident(folder: &Path) -> f64 {
    // SAFETY: it takes and returns plain integers.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let pages_of = |file: &File| {
        let len = file.metadata().map_or(0, |file| file.len()) as usize;
        let mut flags = vec![0u8; len.div_ceil(page)];
        if len > 0 {
            // SAFETY: the mapping is never read, `flags` has a byte for each of its pages, and it is unmapped here.
            unsafe {
                let mapping = libc::mmap(
                    std::ptr::null_mut(),
                    len,
                    libc::PROT_READ,
                    libc::MAP_SHARED,
                    file.as_raw_fd(),
                    0,
                );
                assert!(
                    mapping != libc::MAP_FAILED
                        && libc::mincore(mapping, len, flags.as_mut_ptr().cast()) == 0
                );
                libc::munmap(mapping, len);
            }
        }
        flags.iter().filter(|&&flag| flag & 1 == 1).count()
    };
    (files_in(folder).iter().map(pages_of).sum::<usize>() * page) as f64 / f64::from(1 << 20)
}
