use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::writer::write_files;
use crate::*;

#[path = "../../../../fuzz/checkpoint.rs"]
mod harness;
mod many_files;

/// The row-major index of each value of `region`, by the definition.
fn indices(shape: &[usize], region: &Region) -> Vec<f32> {
    let mut all = vec![0];
    for (len, range) in shape.iter().zip(region.ranges()) {
        all = all
            .iter()
            .flat_map(|outer| range.clone().map(move |at| outer * len + at))
            .collect();
    }
    all[region.window()]
        .iter()
        .map(|&index| index as f32)
        .collect()
}

/// Saves one tensor whose values are their own indices, with blocks, entries and files so small that all are many.
fn save(folder: &Path, shape: &[usize], dtype: Dtype, split: SplitRule) {
    let folder = &Location::from(folder);
    let mut manifest = Manifest::default();
    manifest.block_bytes = 16;
    manifest.entry_values = 11;
    manifest
        .tensors
        .insert("w".into(), TensorRecord::new(dtype, shape.to_vec(), split));
    for writer in 0..16 {
        let files = write_files::<Error>(
            folder,
            &manifest,
            writer,
            Budget::default(),
            100,
            |_, region, out| {
                out.copy_from_slice(&indices(shape, region));
                Ok(())
            },
        );
        manifest.files.extend(files.unwrap().files);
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
        let a = a.min(2 * half);
        let b = b.min(2 * half);
        (
            2 * half,
            if a == b {
                0..2 * half
            } else {
                a.min(b)..a.max(b)
            },
        )
    });
    (prop::collection::vec(dim, 1..4), 0..4usize, 0..4usize).prop_map(|(dims, skip, drop)| {
        let (shape, ranges): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
        let region = Region::new(ranges);
        let start = region.len() * skip / 7;
        (
            shape,
            region.narrow(start..region.len() - region.len() * drop / 7),
        )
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
        let folder = tempfile::tempdir().unwrap();
        let dim = dim % shape.len();
        let parts = parts.min(shape[dim] / unit);
        save(folder.path(), &shape, dtype, SplitRule::whole(1).in_parts(dim, unit, parts, 1).in_shares(shares, 3));
        let mut checkpoint = Checkpoint::open(folder.path(), Budget::default()).unwrap();
        let mut values = vec![f32::NAN; region.len()];
        checkpoint.read("w", &region, &mut values).unwrap();
        prop_assert_eq!(&values, &indices(&shape, &region));
        prop_assert!((0..region.len()).map(region.indices_in(&shape)).map(|index| index as f32).eq(values));
        checkpoint.verify(|_| ()).unwrap();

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
    fn any_region_is_read_from_slabs(
        (shape, region) in shape_and_region().prop_filter("slabs need two dimensions", |(shape, _)| shape.len() > 1),
        (dim, slabs, parts, shares) in (0..2usize, 1..4usize, 1..3usize, 1..3usize),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let dim = 1 + dim % (shape.len() - 1);
        let slabs = slabs.min(shape[0]);
        let rule = SplitRule::whole(1).in_parts(dim, 1, parts, 1).in_slabs(slabs, 2).in_shares(shares, 6);
        save(folder.path(), &shape, Dtype::F32, rule);

        let mut checkpoint = Checkpoint::open(folder.path(), Budget::default()).unwrap();
        let mut values = vec![f32::NAN; region.len()];
        checkpoint.read("w", &region, &mut values).unwrap();
        prop_assert_eq!(&values, &indices(&shape, &region));
        checkpoint.verify(|_| ()).unwrap();
        // Only two cuts at once need the newer version.
        prop_assert_eq!(checkpoint.manifest().version(), if slabs > 1 && parts > 1 { 2 } else { 1 });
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
    save(
        folder.path(),
        &[4, 6],
        Dtype::F32,
        SplitRule::whole(0).in_parts(1, 1, 2, 1),
    );
    for entry in fs::read_dir(folder.path()).unwrap() {
        let path = entry.unwrap().path();
        let sound = fs::read(&path).unwrap();
        let verify = || Checkpoint::open(folder.path(), Budget::default())?.verify(|_| ());
        let assert_named = |what: &str| {
            for result in [read_all(folder.path()).map(drop), verify()] {
                match result {
                    Err(
                        Error::Damaged { path: named, .. } | Error::Unsupported { path: named, .. },
                    ) => {
                        assert_eq!(named, path)
                    }
                    other => panic!("{what} in {} gave {other:?}", path.display()),
                }
            }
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
    fs::write(
        folder.path().join(MANIFEST),
        r#"{"checksum":"","format":"ashloom-checkpoint","version":1000}"#,
    )
    .unwrap();
    assert!(
        read_all(folder.path())
            .unwrap_err()
            .to_string()
            .contains("upgrade Ashloom")
    );
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("model.safetensors.index.json"),
        r#"{"weight_map": {"w": "../x"}}"#,
    )
    .unwrap();
    let error = Published::open(folder.path(), Budget::default())
        .err()
        .unwrap();
    assert!(error.to_string().contains("leaves the folder"));
}

#[test]
fn budgets_parse_and_print() {
    for (text, printed) in [
        ("64MiB", "64MiB"),
        (" 1.5 gib ", "1536MiB"),
        ("10MB", "10MB"),
    ] {
        assert_eq!(text.parse::<Budget>().unwrap().to_string(), printed);
    }
    for bad in ["64", "MiB", "-1GiB", "1KiB", "64 parsecs"] {
        assert!(bad.parse::<Budget>().is_err(), "{bad}");
    }
}

#[test]
fn of_the_fuzzers_inputs_only_the_good_ones_verify() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/inputs/checkpoint");
    for entry in fs::read_dir(folder).unwrap() {
        let entry = entry.unwrap();
        let is_good = entry.file_name().to_string_lossy().starts_with("good-");
        let is_verified = harness::exercise_joined(&fs::read(entry.path()).unwrap());
        assert_eq!(is_verified, is_good, "{entry:?}");
    }
}

/// Changes numbers and names in a sound checkpoint, and mends its checksums, so that only the checks of sense are left.
#[test]
fn hostile_manifests_and_headers_never_panic_or_allocate_on_their_word() {
    let folder = tempfile::tempdir().unwrap();
    save(
        folder.path(),
        &[2, 6],
        Dtype::F32,
        SplitRule::whole(0).in_parts(1, 3, 2, 0),
    );
    let sound = [MANIFEST, "shard-00000-000.safetensors"]
        .map(|name| fs::read(folder.path().join(name)).unwrap());
    assert!(harness::exercise(&sound[0], &sound[1]));

    let words = [
        "0",
        "1",
        "2",
        "3",
        "7",
        "48",
        "1048576",
        "4294967296",
        "9223372036854775807",
        "18446744073709551615",
        "-1",
        "../x",
        "F16",
        "bf16",
        "",
    ];
    let config = ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(edits in prop::collection::vec((0..2usize, any::<prop::sample::Index>(), prop::sample::select(words.to_vec())), 1..4))| {
        let header_end = 8 + u64::from_le_bytes(*sound[1].first_chunk().unwrap()) as usize;
        let mut texts = [&sound[0], &sound[1][8..header_end]].map(|bytes| String::from_utf8(bytes.into()).unwrap());
        for (which, position, word) in edits {
            let mut tokens: Vec<_> = texts[which].split_inclusive(|c| "[]{},:\"".contains(c)).map(String::from).collect();
            let values: Vec<_> = (0..tokens.len()).filter(|&at| tokens[at].starts_with(|c: char| c.is_ascii_digit() || "Ffs".contains(c))).collect();
            let token = &mut tokens[*position.get(&values)];
            token.replace_range(..token.len() - 1, word);
            texts[which] = tokens.concat();
        }
        let shard = [&(texts[1].len() as u64).to_le_bytes(), texts[1].as_bytes(), &sound[1][header_end..]].concat();
        harness::exercise(texts[0].as_bytes(), &shard);
    });
}

#[test]
fn large_tensors_stream_through_small_buffers_in_any_order() {
    let folder = tempfile::tempdir().unwrap();
    let budget = "4MiB".parse().unwrap();
    let shape = [1000, 3001];
    let location = Location::from(folder.path());
    let mut manifest = Manifest::default();
    let source = |_: &str, region: &Region, out: &mut [f32]| {
        region
            .window()
            .zip(out)
            .for_each(|(at, out)| *out = at as f32);
        Ok::<_, Error>(())
    };
    manifest.tensors.insert(
        "w".into(),
        TensorRecord::new(Dtype::F32, shape.into(), SplitRule::whole(0)),
    );
    let written = write_shard(&location, &manifest, 0, budget, source).unwrap();
    assert!(written.peak_memory < 2 << 20);
    manifest.files = written.files;
    manifest.clone().commit(&location).unwrap();
    assert!(matches!(manifest.commit(&location), Err(Error::Exists(_))));
    write_published(
        &location,
        &[("w".into(), (Dtype::F32, shape.into()))].into(),
        1 << 20,
        budget,
        source,
    )
    .unwrap();

    let mut checkpoint = Checkpoint::open(location.clone(), budget).unwrap();
    let mut published = Published::open(location, budget).unwrap();
    for ranges in [
        [0..1000, 0..3001],
        [500..1000, 7..9],
        [100..600, 1000..3001],
        [0..1, 0..1],
        [999..1000, 3000..3001],
    ] {
        let region = Region::new(ranges);
        let mut from_checkpoint = vec![0.0; region.len()];
        let mut from_published = vec![0.0; region.len()];
        checkpoint.read("w", &region, &mut from_checkpoint).unwrap();
        published.read("w", &region, &mut from_published).unwrap();
        assert!(from_checkpoint == indices(&shape, &region) && from_published == from_checkpoint);
    }
}
