use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::writer::write_files;
use crate::*;

/// The row-major index of each value of `region`, by the definition.
fn indices(shape: &[usize], region: &Region) -> Vec<f32> {
    let mut all = vec![0];
    for (len, range) in shape.iter().zip(region.ranges()) {
        all = all.iter().flat_map(|outer| range.clone().map(move |at| outer * len + at)).collect();
    }
    all[region.window()].iter().map(|&index| index as f32).collect()
}

/// Saves one tensor whose values are their own indices, with blocks, entries and files so small that all are many.
fn save(folder: &Path, shape: &[usize], dtype: Dtype, split: SplitRule) {
    let mut manifest = Manifest::default();
    (manifest.block_bytes, manifest.entry_values) = (16, 11);
    manifest.tensors.insert("w".into(), TensorRecord::new(dtype, shape.to_vec(), split));
    for writer in 0..16 {
        let files = write_files::<Error>(folder, &manifest, writer, Budget::default(), 100, |_, region, out| {
            out.copy_from_slice(&indices(shape, region));
            Ok(())
        });
        manifest.files.extend(files.unwrap());
    }
    manifest.attach(folder, "note.txt", b"hello").unwrap();
    manifest.commit(folder).unwrap();
}

fn read_all(folder: &Path) -> Result<Vec<f32>> {
    let mut checkpoint = Checkpoint::open(folder, Budget::default())?;
    let region = Region::whole(&checkpoint.manifest().tensors["w"].shape);
    let mut values = vec![0.0; region.len()];
    checkpoint.read("w", &region, &mut values)?;
    checkpoint.attachment("note.txt")?;
    Ok(values)
}

fn shape_and_region() -> impl Strategy<Value = (Vec<usize>, Region)> {
    let dim = (1..4usize, 0..7usize, 0..7usize).prop_map(|(half, a, b)| {
        let (a, b) = (a.min(2 * half), b.min(2 * half));
        (2 * half, if a == b { 0..2 * half } else { a.min(b)..a.max(b) })
    });
    (prop::collection::vec(dim, 1..4), 0..4usize, 0..4usize).prop_map(|(dims, skip, drop)| {
        let (shape, ranges): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
        let region = Region::new(ranges);
        let start = region.len() * skip / 7;
        (shape, region.narrow(start..region.len() - region.len() * drop / 7))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_region_is_read_from_any_split(
        (shape, region) in shape_and_region(),
        (dim, unit, parts, shares) in (0..3usize, 1..3usize, 1..4usize, 1..5usize),
        dtype in prop::sample::select(vec![Dtype::F32, Dtype::F16, Dtype::Bf16]),
    ) {
        let (folder, dim) = (tempfile::tempdir().unwrap(), dim % shape.len());
        let parts = parts.min(shape[dim] / unit);
        save(folder.path(), &shape, dtype, SplitRule::whole(1).in_parts(dim, unit, parts, 1).in_shares(shares, 3));
        let mut checkpoint = Checkpoint::open(folder.path(), Budget::default()).unwrap();
        let mut values = vec![f32::NAN; region.len()];
        checkpoint.read("w", &region, &mut values).unwrap();
        prop_assert_eq!(values, indices(&shape, &region));

        // The safetensors crate accepts every file, and together they hold each value once.
        let mut stored = 0;
        for file in &checkpoint.manifest().files {
            let bytes = fs::read(folder.path().join(&file.name)).unwrap();
            let tensors = SafeTensors::deserialize(&bytes).unwrap();
            stored += tensors.iter().filter(|(name, _)| name.starts_with('w')).map(|(_, t)| t.data().len()).sum::<usize>();
        }
        prop_assert_eq!(stored, shape.iter().product::<usize>() * dtype.size());
    }

    #[test]
    fn any_region_is_read_from_a_published_file((shape, region) in shape_and_region()) {
        let folder = tempfile::tempdir().unwrap();
        let bytes: Vec<u8> = indices(&shape, &Region::whole(&shape)).iter().flat_map(|&x| half::bf16::from_f32(x).to_le_bytes()).collect();
        let view = TensorView::new(safetensors::Dtype::BF16, shape.clone(), &bytes).unwrap();
        safetensors::serialize_to_file([("w", view)], None, &folder.path().join("part.safetensors")).unwrap();
        fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map": {"w": "part.safetensors"}}"#).unwrap();
        let mut values = vec![f32::NAN; region.len()];
        Published::open(folder.path(), Budget::default()).unwrap().read("w", &region, &mut values).unwrap();
        prop_assert_eq!(values, indices(&shape, &region));
    }
}

#[test]
fn every_flipped_byte_truncation_and_missing_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), &[4, 6], Dtype::F32, SplitRule::whole(0).in_parts(1, 1, 2, 1));
    for entry in fs::read_dir(folder.path()).unwrap() {
        let path = entry.unwrap().path();
        let sound = fs::read(&path).unwrap();
        let assert_named = |what: &str| match read_all(folder.path()) {
            Err(Error::Damaged { path: named, .. } | Error::Unsupported { path: named, .. }) => assert_eq!(named, path),
            other => panic!("{what} in {} gave {other:?}", path.display()),
        };
        for at in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[at] ^= 1 << (at % 8);
            fs::write(&path, flipped).unwrap();
            assert_named(&format!("a flip at {at}"));
            fs::write(&path, &sound[..at]).unwrap();
            assert_named(&format!("a cut at {at}"));
        }
        fs::remove_file(&path).unwrap();
        assert_named("removal");
        fs::write(&path, sound).unwrap();
    }
    assert_eq!(read_all(folder.path()).unwrap().len(), 24);
}

#[test]
fn a_newer_version_is_refused_as_such() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(MANIFEST), r#"{"checksum":"","format":"ashloom-checkpoint","version":2}"#).unwrap();
    assert!(read_all(folder.path()).unwrap_err().to_string().contains("upgrade Ashloom"));
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map": {"w": "../x"}}"#).unwrap();
    let error = Published::open(folder.path(), Budget::default()).err().unwrap();
    assert!(error.to_string().contains("leaves the folder"));
}

#[test]
fn budgets_parse_and_print() {
    for (text, printed) in [("64MiB", "64MiB"), (" 1.5 gib ", "1536MiB"), ("10MB", "10MB")] {
        assert_eq!(text.parse::<Budget>().unwrap().to_string(), printed);
    }
    for bad in ["64", "MiB", "-1GiB", "1KiB", "64 parsecs"] {
        assert!(bad.parse::<Budget>().is_err(), "{bad}");
    }
}
