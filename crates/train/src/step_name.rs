//! `RUN@100` and `RUN@best`, which name one checkpoint of a run.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StepName {
    Number(u64),
    Best,
}

impl StepName {
    /// The run and the step in `text`, if it ends in the name of a step.
    pub(crate) fn split(text: &str) -> Option<(&str, Self)> {
        let (run, name) = text.rsplit_once('@').filter(|(run, _)| !run.is_empty())?;
        let step = match name {
            "best" => Self::Best,
            number => Self::Number(number.parse().ok()?),
        };
        Some((run, step))
    }
}
