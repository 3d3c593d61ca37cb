//! What reading a checkpoint of hundreds of files costs, counted at the storage.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::storage::{Buffer, Disk, Kind, PAGE, Sink, Source, Storage};
use crate::writer::write_files;
use crate::{
    Budget, Checkpoint, Dtype, Error, Location, Manifest, Region, SplitRule, TensorRecord,
};

#[derive(Default)]
struct Counts {
    opens: AtomicUsize,
    open_now: AtomicUsize,
    most_open: AtomicUsize,
    /// Reads of a file's first page. `long_name` makes sure that no values lie there.
    header_reads: AtomicUsize,
}

/// The disk, with counts of what is done to shard files.
struct CountingDisk(Arc<Counts>);

struct CountedFile {
    file: Box<dyn Source>,
    counts: Arc<Counts>,
}

impl Storage for CountingDisk {
    fn open(&self, path: &Path) -> io::Result<Box<dyn Source>> {
        let file = Disk.open(path)?;
        if path.ends_with(crate::MANIFEST) {
            return Ok(file);
        }
        let counts = self.0.clone();
        counts.opens.fetch_add(1, Relaxed);
        let open_now = counts.open_now.fetch_add(1, Relaxed) + 1;
        counts.most_open.fetch_max(open_now, Relaxed);
        Ok(Box::new(CountedFile { file, counts }))
    }

    fn create(&self, path: &Path, len: u64) -> io::Result<Box<dyn Sink>> {
        Disk.create(path, len)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        Disk.list(path)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        Disk.remove(path)
    }

    fn kind(&self) -> Kind<'_> {
        Kind::FileSystem(&Disk)
    }
}

impl Source for CountedFile {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut Buffer) -> io::Result<()> {
        if offset == 0 {
            self.counts.header_reads.fetch_add(1, Relaxed);
        }
        self.file.read_at(offset, buffer)
    }
}

impl Drop for CountedFile {
    fn drop(&mut self) {
        self.counts.open_now.fetch_sub(1, Relaxed);
    }
}

/// The name of tensor `number`, long enough for any header to fill its file's first page.
fn long_name(number: usize) -> String {
    format!("{number:03}{}", "x".repeat(PAGE))
}

/// Saves the manifest's tensors, in which each value is its own row-major index.
fn save(folder: &Path, mut manifest: Manifest, writers: usize, data_per_file: u64) {
    let folder = Location::from(folder);
    let budget = Budget::default();
    let mut files = Vec::new();
    for writer in 0..writers {
        let source = |name: &str, region: &Region, out: &mut [f32]| {
            out.copy_from_slice(&super::indices(&manifest.tensors[name].shape, region));
            Ok::<_, Error>(())
        };
        let written = write_files(&folder, &manifest, writer, budget, data_per_file, source);
        files.extend(written.unwrap().files);
    }
    manifest.files = files;
    manifest.commit(&folder).unwrap();
}

fn open_counted(folder: &Path, budget: Budget) -> (Checkpoint, Arc<Counts>) {
    let counts = Arc::<Counts>::default();
    let location = Location::new(Arc::new(CountingDisk(counts.clone())), folder);
    (Checkpoint::open(location, budget).unwrap(), counts)
}

fn assert_reads_whole(checkpoint: &mut Checkpoint, name: &str) {
    let shape = checkpoint.manifest().tensors[name].shape.clone();
    let region = Region::whole(&shape);
    let mut values = vec![f32::NAN; region.len()];
    checkpoint.read(name, &region, &mut values).unwrap();
    assert_eq!(values, super::indices(&shape, &region));
}

#[test]
fn hundreds_of_writers_cost_one_header_read_each_and_four_descriptors() {
    const WRITERS: usize = 300;
    const TENSORS: usize = 5;

    // Every file holds one row of every tensor.
    let mut manifest = Manifest::default();
    for number in 0..TENSORS {
        let split = SplitRule::whole(0).in_parts(0, 1, WRITERS, 1);
        let tensor = TensorRecord::new(Dtype::F32, vec![WRITERS, 2], split);
        manifest.tensors.insert(long_name(number), tensor);
    }
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), manifest, WRITERS, u64::MAX);

    let (mut checkpoint, counts) = open_counted(folder.path(), Budget::LEAST);
    for number in 0..TENSORS {
        assert_reads_whole(&mut checkpoint, &long_name(number));
    }
    assert!(counts.opens.load(Relaxed) <= WRITERS * TENSORS);

    checkpoint.verify(|_| ()).unwrap();
    assert_eq!(counts.header_reads.load(Relaxed), WRITERS);
    assert!(counts.most_open.load(Relaxed) <= 4);
}

#[test]
fn a_search_among_one_writers_files_does_not_read_evicted_headers_again() {
    const FILES: usize = 200;
    const VALUES: usize = 4096;

    // Each file holds one tensor. Blocks this small give it 8 KiB of checksums, so that only 32
    // headers fit into the budget.
    let mut manifest = Manifest::default();
    manifest.block_bytes = 16;
    for number in 0..FILES {
        let tensor = TensorRecord::new(Dtype::F32, vec![VALUES], SplitRule::whole(0));
        manifest.tensors.insert(long_name(number), tensor);
    }
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), manifest, 1, 4 * VALUES as u64);

    let (mut checkpoint, counts) = open_counted(folder.path(), Budget::LEAST);
    assert_eq!(checkpoint.manifest().files.len(), FILES);
    for turn in 0..FILES {
        // 77 and 200 have no common factor, so this visits every tensor once, out of order.
        assert_reads_whole(&mut checkpoint, &long_name(turn * 77 % FILES));
    }

    // A header is read when a search first reaches its file, and again only for that file's tensor.
    let header_reads = counts.header_reads.load(Relaxed);
    assert!(header_reads > FILES, "no header was evicted");
    assert!(header_reads <= 2 * FILES, "{header_reads} header reads");
    assert!(counts.most_open.load(Relaxed) <= 4);
}
