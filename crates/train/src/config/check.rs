//! The limits of each setting.

use std::collections::BTreeSet;

use ashloom_core::Model;
use ashloom_parallel::{Job, threads_per_rank};

use super::RunConfig;
use crate::{Error, Result};

/// A rank holds its samples of a step in memory.
const MOST_TOKENS_PER_STEP: usize = 1 << 28;

fn require(holds: bool, key: &str, value: impl std::fmt::Debug, wanted: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::Input(format!("{key} is {value:?}; give {wanted}")))
    }
}

fn not_negative(key: &str, value: Option<f64>) -> Result<()> {
    value.map_or(Ok(()), |value| {
        require(
            value >= 0.0 && value.is_finite(),
            key,
            value,
            "a number of at least 0",
        )
    })
}

fn below_one(key: &str, value: Option<f64>) -> Result<()> {
    value.map_or(Ok(()), |value| {
        require(
            (0.0..1.0).contains(&value),
            key,
            value,
            "a number of at least 0 and below 1",
        )
    })
}

impl RunConfig {
    /// The sequence length that the run uses with `model`.
    pub(crate) fn seq_len(&self, model: &Model) -> usize {
        self.run.seq_len.unwrap_or(model.max_positions().min(256))
    }

    pub(crate) fn check_machine(&self) -> Result<()> {
        let seconds = self.run.deadline_seconds;
        require(
            (1.0..=1e9).contains(&seconds),
            "run.deadline_seconds",
            seconds,
            "at least 1",
        )
    }

    pub(crate) fn check_seq_len(&self, model: &Model) -> Result<usize> {
        let (seq_len, positions) = (self.seq_len(model), model.max_positions());
        let wanted = format!("1 to {positions}, the model's positions");
        require(
            (1..=positions).contains(&seq_len),
            "run.seq_len (--seq-len)",
            seq_len,
            &wanted,
        )
        .map(|()| seq_len)
    }

    fn check_sources(&self) -> Result<()> {
        let (sources, sets) = (&self.data.source, &self.eval.set);
        if !sources.is_empty() && !self.data.paths.is_empty() {
            return Err(Error::Input(
                "both data.paths and [[data.source]] are given; make those paths a source".into(),
            ));
        }
        let mut names = BTreeSet::new();
        for (name, paths) in sources
            .iter()
            .map(|one| (&one.name, &one.paths))
            .chain(sets.iter().map(|one| (&one.name, &one.paths)))
        {
            require(
                !name.is_empty() && names.insert(name),
                "the name of a source or validation set",
                name,
                "each its own",
            )?;
            require(
                !paths.is_empty(),
                &format!("`paths` of `{name}`"),
                paths,
                "at least one file or folder",
            )?;
        }
        sources.iter().try_for_each(|one| {
            not_negative(&format!("the weight of `{}`", one.name), Some(one.weight))
        })?;
        let total: f64 = sources.iter().map(|one| one.weight).sum();
        require(
            sources.is_empty() || total.is_normal(),
            "the sum of the sources' weights",
            total,
            "a positive, finite one",
        )
    }

    /// Checks all that evaluation needs, and returns the size of a micro-batch.
    pub(crate) fn check_shape(&self, model: &Model) -> Result<usize> {
        self.check_machine()?;
        self.check_sources()?;
        let (run, seq_len) = (&self.run, self.check_seq_len(model)?);
        let most = MOST_TOKENS_PER_STEP / seq_len;
        require(
            (1..=most).contains(&run.batch),
            "run.batch (--batch)",
            run.batch,
            &format!("1 to {most} at this sequence length"),
        )?;
        if let Some(token) = self.data.document_end {
            require(
                (token as usize) < model.vocab_size(),
                "data.document_end",
                token,
                &format!("an id below {}", model.vocab_size()),
            )?;
        }
        self.parallel.check(model)?;
        threads_per_rank(
            self.parallel.ranks().div_ceil(Job::current()?.processes()),
            run.threads,
        )?;
        Ok(self
            .parallel
            .micro_batch_size(run.batch, seq_len, run.micro_batch)?)
    }

    /// Checks the settings that only training reads.
    pub(crate) fn check_training(&self) -> Result<()> {
        let Self {
            run,
            optim,
            eval,
            checkpoint,
            ..
        } = self;
        require(
            (1..=1 << 40).contains(&run.steps),
            "run.steps (--steps)",
            run.steps,
            "1 to 2^40",
        )?;
        require(
            i64::try_from(run.seed).is_ok(),
            "run.seed (--seed)",
            run.seed,
            "one below 2^63, which TOML can hold",
        )?;
        below_one("data.validation", Some(self.data.validation))?;
        not_negative("optim.lr (--lr)", Some(optim.lr))?;
        not_negative("optim.min_lr", optim.min_lr)?;
        if let Some(min_lr) = optim.min_lr {
            require(
                min_lr <= optim.lr,
                "optim.min_lr",
                min_lr,
                &format!("at most the learning rate, {}", optim.lr),
            )?;
        }
        if let Some(steps) = optim.decay_steps {
            require(
                (1..=run.steps).contains(&steps),
                "optim.decay_steps",
                steps,
                &format!("1 to {}, the run's steps", run.steps),
            )?;
        }
        optim
            .betas
            .iter()
            .try_for_each(|&beta| below_one("a value of optim.betas", Some(beta)))?;
        below_one("optim.momentum", optim.momentum)?;
        require(
            (optim.eps as f32).is_normal() && optim.eps > 0.0,
            "optim.eps",
            optim.eps,
            "a small positive number, such as 1e-8",
        )?;
        not_negative("optim.weight_decay", Some(optim.weight_decay))?;
        not_negative("optim.clip", Some(optim.clip))?;
        require(optim.max_skips > 0, "optim.max_skips", 0, "at least 1")?;
        for group in &optim.group {
            not_negative("a group's lr_scale", group.lr_scale)?;
            not_negative("a group's weight_decay", group.weight_decay)?;
        }
        require(
            eval.batches > 0,
            "eval.batches",
            0,
            "at least 1, or set eval.every to 0",
        )?;
        not_negative("checkpoint.every_minutes", Some(checkpoint.every_minutes))?;
        if let Some(url) = &checkpoint.url {
            require(
                url.contains("://") && !url.starts_with("file:"),
                "checkpoint.url",
                url,
                "an object store, such as s3://bucket/run",
            )?;
        }
        require(
            checkpoint.keep > 0,
            "checkpoint.keep",
            0,
            "at least 1, or the run could not resume",
        )
    }
}
