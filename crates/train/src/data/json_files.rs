//! Which of the `.json` files in a folder are data. The others are settings, statistics and the like.

use std::path::Path;

use super::files::{DataFile, Format, lower_case_name};
use super::meter::Meter;
use super::read_options::ReadOptions;
use super::{records, shapes};
use crate::Result;
use crate::reading::Reading;

/// Tells a `.json` of data from one of settings or statistics, which is one value of no known shape.
pub(super) fn holds_records(path: &Path, options: &ReadOptions) -> bool {
    let file = DataFile {
        path: path.into(),
        format: Format::Json,
    };
    let Ok(records) = records::open(&file, &[], options.reading, &Meter::default()) else {
        // A file that cannot be read may be data, so reading it must fail aloud.
        return options.reading == Reading::Current;
    };
    let first_two: Vec<_> = records.take(2).collect();
    let is_on_a_line = |record: &records::Record| record.unit == "line";
    match (options.reading, &first_two[..]) {
        (Reading::First, [Ok(first), Ok(_)]) => is_on_a_line(first),
        (Reading::First, _) | (_, []) => false,
        (_, [Ok(only)]) => shapes::is_known_shape(only, options),
        (_, [Ok(_), _]) => true,
        // A first record that is broken, as opposed to a list of names or a file with comments.
        _ => looks_like_broken_records(path),
    }
}

/// Whether the file is a `.json` that is data only among its like, and beside other records describes
/// them: one object, or an array of objects of no known shape.
pub(super) fn may_describe_others(file: &DataFile, options: &ReadOptions) -> bool {
    if file.format != Format::Json || !lower_case_name(&file.path).ends_with(".json") {
        return false;
    }
    let Ok(records) = records::open(file, &[], options.reading, &Meter::default()) else {
        return false;
    };
    let is_array = start_of(&file.path).is_ok_and(|start| start.trim_start().starts_with('['));
    match &records.take(2).collect::<Vec<_>>()[..] {
        [Ok(first), ..] if is_array => !shapes::is_known_shape(first, options),
        [Ok(_)] => true,
        _ => false,
    }
}

fn start_of(path: &Path) -> Result<String> {
    let mut start = String::new();
    Meter::default().open_text(path)?.read_into(&mut start)?;
    Ok(start)
}

/// Whether a known field's name stands near the start of the file.
fn looks_like_broken_records(path: &Path) -> bool {
    let Ok(start) = start_of(path) else {
        return true;
    };
    shapes::KNOWN_FIELDS
        .iter()
        .any(|field| start.contains(&format!("\"{field}\":")))
}
