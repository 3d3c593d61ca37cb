//! Every check that a run must pass before any work.
//!
//! Cheap checks come first, so that a wrong setting is reported before a corpus is tokenized. The
//! run folder is created and locked last, so that a refused run leaves no folder behind.

use std::path::{Path, PathBuf};

use ashloom_parallel::estimate::flops_per_token;
use ashloom_parallel::{Job, LoadRules, Training, Weights};
use ashloom_store::{Budget, Checkpoint, Location, Series};
use serde_json::json;

use super::options::Options;
use super::resolve::resolve;
use super::{hooks, length};
use crate::data::{Data, Watch};
use crate::generate::Decoder;
use crate::objective::Choice;
use crate::outputs::Guard;
use crate::reading::Reading;
use crate::run::{self, Exactness, RunFolder, RunState};
use crate::{Error, ModelSource, Result, RunConfig, agreement, memory, optim};

/// A run that has passed every check.
pub(super) struct Plan<'a> {
    pub options: &'a Options,
    pub job: &'a Job,
    /// The configuration as it was given, except that the layout is fitted to the job.
    pub config: RunConfig,
    pub source: ModelSource,
    pub data: Data,
    pub choice: Choice,
    /// What continues the prompts in `eval.sample`, if there are any.
    pub sampler: Option<Decoder>,
    /// The digest of the frozen model's weights, if that is another model.
    pub frozen_digest: Option<String>,
    /// What an exact run's bits depend on.
    pub exactness: Option<Exactness>,
    /// How each parameter is trained, by its index; `None` for a frozen parameter.
    pub training: Vec<Option<Training>>,
    /// Sequences per forward pass.
    pub micro_batch: usize,
    pub flops_per_token: f64,
    pub folder: RunFolder,
    /// The run's checkpoints.
    pub series: Series,
}

impl<'a> Plan<'a> {
    pub(super) fn new(
        source: &ModelSource,
        mut config: RunConfig,
        options: &'a Options,
        job: &'a Job,
    ) -> Result<Self> {
        let out = &run_folder_path(&config)?.to_owned();
        check_options(options, out)?;
        // A run stays in its object store, unless it is being moved out with `--resume-from`.
        if config.checkpoint.url.is_none() && options.resume_from.is_none() {
            config.checkpoint.url = run::checkpoint_url_of(&out.into());
        }

        let source = source.configured(&config)?;
        check_outputs(&source, &config, options, job, out)?;
        let model = source.model();
        let mut micro_batch = config.check_shape(model)?;
        config.check_training()?;
        options.lr_schedule(&config)?;
        let training = optim::assign(model, &config.optim, &options.optimizers)?;
        // The run folder will hold the configuration as TOML, which cannot express every value.
        resolve(&config, &source)?.to_toml()?;
        hooks::check_names(&options.hooks)?;
        let mut sampler = Decoder::for_samples(&source, &config)?;
        let mut memory_note =
            memory::check_training(job, &source, &config, &training, micro_batch)?;

        let series = checkpoint_series(&config, options, out)?;
        let mut data = open_data(&source, &config, options, job, &series)?;
        let seq_len = config.seq_len(model);
        if data.holds_pairs {
            micro_batch = config.micro_batch_size(2 * seq_len)?;
        }
        length::derive_steps(&mut config, seq_len, &data, &RunState::default())?;
        data.notes.extend(check_best_is_measured(&config, &data)?);
        if let Some(sampler) = &mut sampler {
            sampler.stop_tokens.extend(&data.end_tokens);
        }

        let choice = Choice::new(
            &source,
            &config,
            data.holds_pairs,
            options.objective.clone(),
            options.frozen_model.clone(),
        )?;
        let budget = config.checkpoint.memory_budget;
        budget.check_for(series.root())?;
        check_engine(&source, &config, options, &choice, &series)?;

        if choice.objective.is_some() {
            memory_note = memory::check_objective(
                job,
                &source,
                &config,
                &training,
                micro_batch,
                &choice,
                data.holds_pairs,
            )?;
        }
        data.notes.extend(memory_note);

        let exactness = Exactness::of(&config)?;
        let other_settings =
            json!({"step to stop after": options.stop_after, "conditions of --exact": exactness});
        agreement::check(job, &config, &source, &data, other_settings)?;

        let other_model = choice.other_model.as_ref();
        let frozen_digest = other_model
            .map(|other| other.digest(budget, config.run.seed, job))
            .transpose()?;

        let (folder, series) = open_run_folder(job, out, series)?;
        let flops_per_token = flops_per_token(model, seq_len);
        Ok(Self {
            options,
            job,
            config,
            source,
            data,
            choice,
            sampler,
            frozen_digest,
            exactness,
            training,
            micro_batch,
            flops_per_token,
            folder,
            series,
        })
    }

    /// The configuration as the run records it; see [`resolve`].
    pub(super) fn resolved_config(&self) -> Result<RunConfig> {
        resolve(&self.config, &self.source)
    }
}

/// The checkpoint that `--resume-from` names: a checkpoint's folder, or the newest of a run.
pub(super) fn named_checkpoint(named: &Location) -> Result<Location> {
    match run::checkpoint_at(named)? {
        Some(checkpoint) => Ok(checkpoint),
        None => Err(Error::Input(format!(
            "{named} is no checkpoint; give a folder such as RUN/checkpoints/step-00000100"
        ))),
    }
}

fn run_folder_path(config: &RunConfig) -> Result<&Path> {
    match &config.run.out {
        Some(out) if !out.as_os_str().is_empty() => Ok(out),
        _ => Err(Error::Input(
            "there is no run folder; name one with --out".into(),
        )),
    }
}

fn check_options(options: &Options, out: &Path) -> Result<()> {
    if options.stop_after == Some(0) {
        return Err(Error::Input(
            "--stop-after is 0, and steps count from 1; give at least 1".into(),
        ));
    }

    if let Some(folder) = options.trace.as_deref().and_then(Path::parent) {
        // The run folder and its parents need not exist yet: they are created before the trace.
        let will_be_created = out.starts_with(folder);
        let is_working_directory = folder.as_os_str().is_empty();
        if !(will_be_created || is_working_directory || folder.is_dir()) {
            return Err(Error::Input(format!(
                "cannot write the trace into {}, which is no folder; choose another path",
                folder.display()
            )));
        }
    }
    Ok(())
}

/// Refuses to keep a best step that nothing measures. Returns a warning if only the last step is measured.
fn check_best_is_measured(config: &RunConfig, data: &Data) -> Result<Option<String>> {
    if !config.checkpoint.keep_best && config.eval.patience.is_none() {
        return Ok(None);
    }
    if data.validation.is_empty() {
        return Err(Error::Input(
            "--keep-best and --patience go by val_loss, and the run has no validation data; add --val-data PATH, or hold \
             some out with --set data.validation=0.05"
                .into(),
        ));
    }

    let validates_earlier = (1..config.run.steps).contains(&config.eval.every);
    let warning =
        "warning: only the last step is validated, so it will be the best; lower --eval-every";
    Ok((!validates_earlier).then(|| warning.into()))
}

/// Refuses a run folder or a trace that would replace an input, or a file of someone else's.
fn check_outputs(
    source: &ModelSource,
    config: &RunConfig,
    options: &Options,
    job: &Job,
    out: &Path,
) -> Result<()> {
    let tokenizer_path = config.data.tokenizer.as_ref().map(PathBuf::from);
    let mut data_paths = config.data_paths();
    data_paths.extend(&tokenizer_path);
    let mut inputs = source.inputs();
    inputs.extend(options.frozen_model.iter().flat_map(ModelSource::inputs));
    inputs.extend(data_paths.iter().map(|&path| Location::from(path)));

    let guard = Guard::new(inputs);
    guard.check_run_folder(out, &data_paths)?;
    match options.trace_of_process(job.index()) {
        Some(trace) => guard.check_trace(&trace, out),
        None => Ok(()),
    }
}

/// Opens the data by the rules that the run began with, as long as it is still that run's data.
fn open_data(
    source: &ModelSource,
    config: &RunConfig,
    options: &Options,
    job: &Job,
    series: &Series,
) -> Result<Data> {
    let watch = Watch {
        is_shown: !options.is_quiet && job.index() == 0,
        stop_flag: options.stop_flag.clone(),
    };
    let open = |reading| Data::open(config, source, options.data.clone(), reading, &watch);

    if let Some(state) = stored_state(options, series)?
        && state.reading != Reading::Current
    {
        let known = state.position().by_source;
        match open(state.reading) {
            Ok(data)
                if data
                    .train
                    .sources()
                    .any(|source| known.contains_key(&source.fingerprint())) =>
            {
                return Ok(data);
            }
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            _ => {}
        }
    }
    open(Reading::Current)
}

/// The state in the run's newest checkpoint that can be opened, or else in the one to resume from.
/// Whatever is wrong with a checkpoint is reported later, when the run finds its start.
fn stored_state(options: &Options, series: &Series) -> Result<Option<RunState>> {
    let own = series
        .steps()?
        .into_iter()
        .rev()
        .map(|step| series.at(step));
    let named = options
        .resume_from
        .iter()
        .filter_map(|named| named_checkpoint(named).ok());
    for location in own.chain(named) {
        if let Ok(checkpoint) = Checkpoint::open(location, Budget::default())
            && let Ok(Some(state)) = RunState::of(&checkpoint)
        {
            return Ok(Some(state));
        }
    }
    Ok(None)
}

/// Checkpoints go to the storage given in code, or else to `checkpoint.url`, or else to `out`.
fn checkpoint_series(config: &RunConfig, options: &Options, out: &Path) -> Result<Series> {
    let configured = match &config.checkpoint.url {
        Some(url) => Location::parse(url)?,
        None => Location::from(out),
    };
    let root = options.storage.as_ref().unwrap_or(&configured);
    Ok(run::series_in(root))
}

/// Checks that the engine can be built, and that a new run's first weights exist.
///
/// A run under way needs neither its first weights nor the checkpoint that it branched from, and
/// both may be gone.
fn check_engine(
    source: &ModelSource,
    config: &RunConfig,
    options: &Options,
    choice: &Choice,
    series: &Series,
) -> Result<()> {
    let is_new = series.steps()?.is_empty();
    if is_new && let Some(named) = &options.resume_from {
        named_checkpoint(named)?;
    }

    let mut builder = choice.apply(options.engine_builder(source, config));
    let reads_first_weights = is_new && options.resume_from.is_none();
    if !reads_first_weights {
        builder = builder.weights(Weights::Fresh, LoadRules::default());
    }
    builder.check()?;
    Ok(())
}

/// The first process locks the run folder, and the other processes then join it. All processes
/// get back a `series` with the attempt id of the first.
fn open_run_folder(job: &Job, out: &Path, series: Series) -> Result<(RunFolder, Series)> {
    let mut locked_folder = None;
    if job.index() == 0 {
        locked_folder = Some(RunFolder::open(out)?);
        // The lock shows that no other writer is at work. An object store has no lock, and is
        // cleaned only once it has been taken over.
        if !series.root().is_in_object_store() {
            series.remove_unfinished()?;
        }
    }

    let mut attempt_ids = job.exchange("opening the run folder", series.attempt().to_owned())?;
    let folder = match locked_folder {
        Some(folder) => folder,
        None => RunFolder::join(out)?,
    };
    Ok((folder, series.for_attempt(attempt_ids.swap_remove(0))))
}
