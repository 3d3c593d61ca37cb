//! `ashloom report`: one page, with nothing to fetch, that compares runs.
//!
//! This side reads each run's metrics, log and configuration, and writes them into the page as JSON. `page.js` draws them
//! with uPlot (MIT, in `uplot/`), and puts every name and sample into the page as text, never as markup.
//!
//! A run's files are only read, and a last line that is not whole is ignored, so the run may be under way.

mod events;
mod history;
mod series;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ashloom_store::Location;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};

use events::Event;
use history::History;

use crate::config::diff::{Settings, flatten};
use crate::data::PartialFile;
use crate::outputs::{Guard, real_path, run_folder, starts_with};
use crate::text::shortened;
use crate::{Error, Result};

/// How every report starts.
const START: &str = "<!DOCTYPE html>\n<!-- ashloom report -->\n";
const MAX_RUNS: usize = 64;
/// The runs' data takes about this much at most, whatever their number and length.
const DATA_BYTES: usize = 4_000_000;
/// A longer setting, such as a list of thousands of files, is cut short.
const MAX_SETTING_CHARACTERS: usize = 300;

#[derive(Serialize)]
struct Run {
    name: String,
    /// The steps that the run is to take.
    planned_steps: Option<u64>,
    #[serde(flatten)]
    history: History,
    events: Vec<Event>,
    #[serde(skip)]
    settings: Settings,
}

/// Writes the report on the `runs`, each a run folder, to the file `to`.
pub fn report(runs: &[PathBuf], to: &Path) -> Result<()> {
    if !(1..=MAX_RUNS).contains(&runs.len()) {
        return Err(Error::Input(format!(
            "a report shows 1 to {MAX_RUNS} runs, and {} are given; choose among them",
            runs.len()
        )));
    }
    Guard::default().check_file(to, "--to", starts_with(to, START))?;
    if let Some(run) = runs
        .iter()
        .find(|run| run_folder::is_own_path(&real_path(to), &real_path(run)))
    {
        return Err(Error::Input(format!(
            "{} belongs to the run in {}; choose another --to",
            to.display(),
            run.display()
        )));
    }

    let bytes_per_run = DATA_BYTES / runs.len();
    let read: Vec<Result<Run>> = runs
        .par_iter()
        .map(|folder| Run::read(folder, bytes_per_run))
        .collect();
    let runs = read.into_iter().collect::<Result<Vec<Run>>>()?;

    let mut file = PartialFile::create(to.into())?;
    file.write(page(&json!({"settings": settings_table(&runs), "runs": runs})).as_bytes())?;
    file.commit()
}

impl Run {
    fn read(folder: &Path, most_bytes: usize) -> Result<Self> {
        let config = run_folder::config_text(&Location::from(folder));
        let metrics = folder.join(run_folder::METRICS);
        if !metrics.is_file() && !run_folder::has_own_config(&folder.into()) {
            return Err(Error::Input(format!(
                "{} has no {}; name a run's folder, which was its --out",
                folder.display(),
                run_folder::METRICS
            )));
        }

        // The curves are worth showing even if the configuration cannot be read.
        let config = config.and_then(|text| text.parse::<toml::Table>().ok());
        let mut settings = flatten(&json!(config));
        settings.remove("run.out");

        let mut history = History::read(&metrics, most_bytes)?;
        let mut events = events::from_log(folder)?;
        events.append(&mut history.troubles);
        Ok(Self {
            name: folder.display().to_string(),
            planned_steps: settings.get("run.steps").and_then(Value::as_u64),
            history,
            events: events::in_order(events),
            settings,
        })
    }
}

/// A row for each key: its value in each run, or one value if all runs agree.
fn settings_table(runs: &[Run]) -> Vec<(&str, Vec<String>)> {
    let keys: BTreeSet<&String> = runs.iter().flat_map(|run| run.settings.keys()).collect();
    let mut rows = Vec::new();
    for key in keys {
        let mut values: Vec<Option<&Value>> =
            runs.iter().map(|run| run.settings.get(key)).collect();
        if values.iter().all(|value| *value == values[0]) {
            values.truncate(1);
        }
        let show = |value: Option<&Value>| match value {
            None => "unset".to_owned(),
            Some(Value::String(text)) => shortened(text, MAX_SETTING_CHARACTERS),
            Some(other) => shortened(&other.to_string(), MAX_SETTING_CHARACTERS),
        };
        rows.push((key.as_str(), values.into_iter().map(show).collect()));
    }
    rows
}

fn page(data: &Value) -> String {
    // Only a `<` can end the element that holds the data. In JSON one stands only in strings, where it can be escaped.
    let data = data.to_string().replace('<', "\\u003c");
    format!(
        include_str!("page.html"),
        start = START,
        style = concat!(
            include_str!("uplot/uPlot.min.css"),
            include_str!("page.css")
        ),
        library = concat!(
            "/*\n",
            include_str!("uplot/LICENSE"),
            "*/\n",
            include_str!("uplot/uPlot.iife.min.js")
        ),
        script = include_str!("page.js"),
        data = data,
    )
}
