//! The limits of each setting.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use ashloom_core::Model;
use ashloom_parallel::{Job, threads_per_rank};

use super::optim::OptimSection;
use super::post_training::MOST_LORA_RANK;
use super::sections::{CheckpointSection, RunConfig};
use crate::error::{Error, Result};

/// A rank holds its samples of a step in memory.
const MOST_TOKENS_PER_STEP: usize = 1 << 28;
const MOST_STEPS: u64 = 1 << 40;
const DEFAULT_SEQ_LEN: usize = 256;

/// The error for a `key` whose `value` is not what is `wanted`.
fn refuse<T>(key: &str, value: impl Debug, wanted: &str) -> Result<T> {
    Err(Error::Input(format!("{key} is {value:?}; give {wanted}")))
}

/// An optional setting that is not given passes.
fn not_negative(key: &str, value: impl Into<Option<f64>>) -> Result<()> {
    match value.into() {
        Some(value) if !(value >= 0.0 && value.is_finite()) => {
            refuse(key, value, "a number of at least 0")
        }
        _ => Ok(()),
    }
}

pub(crate) fn positive(key: &str, value: f64) -> Result<()> {
    if value > 0.0 && (value as f32).is_normal() {
        return Ok(());
    }
    refuse(key, value, "a positive number")
}

pub(crate) fn below_one(key: &str, value: impl Into<Option<f64>>) -> Result<()> {
    match value.into() {
        Some(value) if !(0.0..1.0).contains(&value) => {
            refuse(key, value, "a number of at least 0 and below 1")
        }
        _ => Ok(()),
    }
}

pub(crate) fn at_most_one(key: &str, value: f64) -> Result<()> {
    if (0.0..=1.0).contains(&value) {
        return Ok(());
    }
    refuse(key, value, "a number from 0 to 1")
}

impl RunConfig {
    /// Joins the other processes of a launcher, if any, and fits the layout to them. Returns a
    /// warning if it fits badly.
    pub(crate) fn join_job(&mut self) -> Result<(&'static Job, Option<String>)> {
        self.check_machine()?;
        let job = Job::current()?;
        job.set_deadline(Duration::from_secs_f64(self.run.deadline_seconds));
        let warning = job.fit(&mut self.parallel)?;
        Ok((job, warning))
    }

    /// The sequence length that the run uses with `model`.
    pub(crate) fn seq_len(&self, model: &Model) -> usize {
        self.run
            .seq_len
            .unwrap_or(model.max_positions().min(DEFAULT_SEQ_LEN))
    }

    pub(crate) fn check_machine(&self) -> Result<()> {
        let seconds = self.run.deadline_seconds;
        if !(1.0..=1e9).contains(&seconds) {
            return refuse("run.deadline_seconds", seconds, "at least 1");
        }
        Ok(())
    }

    /// Returns the sequence length.
    pub(crate) fn check_seq_len(&self, model: &Model) -> Result<usize> {
        let seq_len = self.seq_len(model);
        let positions = model.max_positions();
        if !(1..=positions).contains(&seq_len) {
            return refuse(
                "run.seq_len (--seq-len)",
                seq_len,
                &format!("1 to {positions}, the model's positions"),
            );
        }
        Ok(seq_len)
    }

    /// Checks all that evaluation needs, and returns the size of a micro-batch.
    pub(crate) fn check_shape(&self, model: &Model) -> Result<usize> {
        self.check_machine()?;
        self.check_sources()?;
        self.check_objectives()?;
        let seq_len = self.check_seq_len(model)?;

        let run = &self.run;
        let most_rows = MOST_TOKENS_PER_STEP / seq_len;
        if !(1..=most_rows).contains(&run.batch) {
            return refuse(
                "run.batch (--batch)",
                run.batch,
                &format!("1 to {most_rows} at this sequence length"),
            );
        }
        if let Some(token) = self.data.document_end
            && token as usize >= model.vocab_size()
        {
            return refuse(
                "data.document_end",
                token,
                &format!("an id below {}", model.vocab_size()),
            );
        }

        let layout = &self.parallel;
        layout.check(model)?;
        let ranks_per_process = layout.ranks().div_ceil(Job::current()?.processes());
        threads_per_rank(ranks_per_process, run.threads)?;
        self.micro_batch_size(seq_len)
    }

    /// The samples of this length in a micro-batch. An exact run has one.
    pub(crate) fn micro_batch_size(&self, seq_len: usize) -> Result<usize> {
        let size = self
            .parallel
            .micro_batch_size(self.run.batch, seq_len, self.run.micro_batch)?;
        Ok(if self.run.exact { 1 } else { size })
    }

    pub(crate) fn check_lora(&self) -> Result<()> {
        if let Some(rank) = self.lora.rank
            && !(1..=MOST_LORA_RANK).contains(&rank)
        {
            return refuse(
                "lora.rank (--lora-rank)",
                rank,
                &format!("1 to {MOST_LORA_RANK}"),
            );
        }
        if let Some(alpha) = self.lora.alpha {
            positive("lora.alpha", alpha)?;
        }
        below_one("lora.dropout", self.lora.dropout)
    }

    fn check_objectives(&self) -> Result<()> {
        positive("dpo.beta", self.dpo.beta)?;
        positive("distill.temperature", self.distill.temperature)?;
        at_most_one("distill.hard_weight", self.distill.hard_weight)?;
        Ok(())
    }

    fn check_sources(&self) -> Result<()> {
        let sources = &self.data.source;
        if !sources.is_empty() && !self.data.paths.is_empty() {
            return Err(Error::Input(
                "both data.paths and [[data.source]] are given; make those paths a source".into(),
            ));
        }

        let of_sources = sources.iter().map(|source| (&source.name, &source.paths));
        let of_sets = self.eval.set.iter().map(|set| (&set.name, &set.paths));
        let mut names = BTreeSet::new();
        for (name, paths) in of_sources.chain(of_sets) {
            if name.is_empty() || !names.insert(name) {
                return refuse(
                    "the name of a source or validation set",
                    name,
                    "each its own",
                );
            }
            if paths.is_empty() {
                return refuse(
                    &format!("`paths` of `{name}`"),
                    paths,
                    "at least one file or folder",
                );
            }
        }

        for source in sources {
            not_negative(&format!("the weight of `{}`", source.name), source.weight)?;
        }
        let total_weight: f64 = sources.iter().map(|source| source.weight).sum();
        if !sources.is_empty() && !total_weight.is_normal() {
            return refuse(
                "the sum of the sources' weights",
                total_weight,
                "a positive, finite one",
            );
        }
        Ok(())
    }

    /// Checks the settings that only training reads.
    pub(crate) fn check_training(&self) -> Result<()> {
        let run = &self.run;
        self.check_length()?;
        if i64::try_from(run.seed).is_err() {
            return refuse(
                "run.seed (--seed)",
                run.seed,
                "one below 2^63, which TOML can hold",
            );
        }
        below_one("data.validation", self.data.validation)?;
        check_optim(&self.optim)?;
        self.check_validation()?;
        check_checkpoint(&self.checkpoint)
    }

    fn check_length(&self) -> Result<()> {
        match (self.run.epochs, self.run.tokens) {
            (Some(_), Some(_)) => Err(Error::Input(
                "both run.epochs and run.tokens give the run's length; remove one".into(),
            )),
            (Some(epochs), None) => positive("run.epochs (--epochs)", epochs),
            (None, Some(0)) => refuse("run.tokens (--tokens)", 0, "at least 1"),
            (None, Some(_)) => Ok(()),
            (None, None) => self.check_steps(),
        }
    }

    /// For a length in epochs or tokens, this check waits until the steps are worked out.
    pub(crate) fn check_steps(&self) -> Result<()> {
        let steps = self.run.steps;
        if !(1..=MOST_STEPS).contains(&steps) {
            return match self.run.derives_steps() {
                true => refuse(
                    "the number of steps",
                    steps,
                    "fewer --epochs or --tokens, for at most 2^40",
                ),
                false => refuse("run.steps (--steps)", steps, "1 to 2^40"),
            };
        }
        if let Some(decay_steps) = self.optim.decay_steps
            && !(1..=steps).contains(&decay_steps)
        {
            return refuse(
                "optim.decay_steps",
                decay_steps,
                &format!("1 to {steps}, the run's steps"),
            );
        }

        Ok(())
    }

    fn check_validation(&self) -> Result<()> {
        let eval = &self.eval;
        if self.eval.batches == 0 {
            return refuse("eval.batches", 0, "at least 1, or set eval.every to 0");
        }
        if eval.patience == Some(0) {
            return refuse("eval.patience (--patience)", 0, "at least 1");
        }
        if eval.sample_tokens == Some(0) {
            return refuse("eval.sample_tokens", 0, "at least 1");
        }
        if !eval.paths.is_empty() && self.data.validation > 0.0 {
            return Err(Error::Input(
                "both eval.paths (--val-data) and data.validation say what val_loss is measured on; remove one, or make \
                 those files an [[eval.set]]"
                    .into(),
            ));
        }
        Ok(())
    }
}

fn check_optim(optim: &OptimSection) -> Result<()> {
    not_negative("optim.lr (--lr)", optim.lr)?;
    not_negative("optim.min_lr", optim.min_lr)?;
    if let Some(min_lr) = optim.min_lr
        && min_lr > optim.lr
    {
        return refuse(
            "optim.min_lr",
            min_lr,
            &format!("at most the learning rate, {}", optim.lr),
        );
    }
    for beta in optim.betas {
        below_one("a value of optim.betas", beta)?;
    }
    below_one("optim.momentum", optim.momentum)?;
    below_one("optim.ema_decay", optim.ema_decay)?;
    if !(optim.eps > 0.0 && (optim.eps as f32).is_normal()) {
        return refuse(
            "optim.eps",
            optim.eps,
            "a small positive number, such as 1e-8",
        );
    }
    not_negative("optim.weight_decay", optim.weight_decay)?;
    not_negative("optim.clip", optim.clip)?;
    if optim.max_skips == 0 {
        return refuse("optim.max_skips", 0, "at least 1");
    }

    for group in &optim.group {
        not_negative("a group's lr_scale", group.lr_scale)?;
        not_negative("a group's weight_decay", group.weight_decay)?;
    }
    Ok(())
}

fn check_checkpoint(checkpoint: &CheckpointSection) -> Result<()> {
    not_negative("checkpoint.every_minutes", checkpoint.every_minutes)?;
    if let Some(url) = &checkpoint.url
        && (!url.contains("://") || url.starts_with("file:"))
    {
        return refuse(
            "checkpoint.url",
            url,
            "an object store, such as s3://bucket/run",
        );
    }
    if checkpoint.keep == 0 {
        return refuse(
            "checkpoint.keep",
            0,
            "at least 1, or the run could not resume",
        );
    }
    Ok(())
}
