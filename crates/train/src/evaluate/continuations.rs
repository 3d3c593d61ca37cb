//! The log-probability of each choice of each question, with the context read once for all its choices.
//!
//! Questions whose contexts are about equally long form a *group*. One pass reads the start that all choices of a
//! question share, for the whole group, into a KV cache. Further passes read the rest, in *rows* of about equal length.
//!
//! Data-parallel ranks take a group each. ZeRO 3 and experts need every rank in every pass, so a rank whose group has
//! fewer passes than another's makes up for them with passes of one token.

use std::cell::RefCell;
use std::cmp::Reverse;

use ashloom_core::engine::{Guess, KvCache};
use ashloom_core::{Batch, Sample, host};
use ashloom_parallel::Engine;

use crate::Result;
use crate::data::{Continuation, Question};

/// The tokens in a pass: enough for full speed, and few enough for little padding.
const CPU_PASS_TOKENS: usize = 512;
const GPU_PASS_TOKENS: usize = 8192;
/// The most rows in a group, so that progress shows and all ranks get work.
const MAX_GROUP_ROWS: usize = 128;

/// A choice's log-probability, by its question and its index there. The bits of the float travel, since JSON has no NaN.
type Found = (usize, usize, u64);

/// A text to read, which gives the log-probabilities of one or more choices of a question.
struct Row<'a> {
    /// The question's place in its group.
    member: usize,
    inputs: &'a [u32],
    choices: Vec<usize>,
}

#[derive(Default)]
struct Group<'a> {
    /// Indices of questions.
    members: Vec<usize>,
    /// How many tokens all rows of any one member have in common, before the first position with a target.
    shared_len: usize,
    /// The rows of each pass after the first.
    passes: Vec<Vec<Row<'a>>>,
}

impl Group<'_> {
    fn pass_count(&self) -> usize {
        usize::from(self.shared_len > 0) + self.passes.len()
    }
}

/// The log-probabilities of each question's choices. Collective. `on_progress` gets the number of questions done.
pub(super) fn log_probs(
    engine: &Engine,
    questions: &[&Question],
    max_rows: Option<usize>,
    mut on_progress: impl FnMut(usize),
) -> Result<Vec<Vec<f64>>> {
    let limits = Limits {
        tokens: if host::is_cpu(&engine.device()) {
            CPU_PASS_TOKENS
        } else {
            GPU_PASS_TOKENS
        },
        rows: max_rows.unwrap_or(usize::MAX),
        // A program's own model may let a token see later ones.
        is_causal: !engine.model().has_own_code(),
    };
    let dp = engine.layout().dp;
    let dp_rank = engine.rows(dp).start;

    let mut log_probs: Vec<Vec<f64>> = questions
        .iter()
        .map(|question| vec![0.0; question.choices.len()])
        .collect();
    let mut done = 0;
    for round in limits.groups(questions).chunks(dp) {
        let no_group = Group::default();
        let own = round.get(dp_rank).unwrap_or(&no_group);
        let found = run_group(engine, questions, own)?;

        let most_passes = round.iter().map(Group::pass_count).max().unwrap_or(0);
        for _ in own.pass_count()..most_passes {
            engine.log_probs(&Batch::of_tokens(&[0])?, &[], None)?;
        }

        let of_all_ranks = engine.exchange("sharing scores", found)?;
        for (question, choice, bits) in of_all_ranks.into_iter().flatten() {
            log_probs[question][choice] = f64::from_bits(bits);
        }
        done += round.iter().map(|group| group.members.len()).sum::<usize>();
        on_progress(done);
    }
    Ok(log_probs)
}

/// Only the last stage of a pipeline finds anything.
fn run_group(engine: &Engine, questions: &[&Question], group: &Group) -> Result<Vec<Found>> {
    let shared_len = group.shared_len;
    let shared = RefCell::new(KvCache::default());
    if shared_len > 0 {
        let start_of = |&question: &usize| {
            let tokens = &questions[question].choices[0].tokens[..shared_len];
            Sample::new(tokens.to_vec(), vec![None; shared_len])
        };
        let batch = Batch::new(group.members.iter().map(start_of).collect(), 0)?;
        engine.log_probs(&batch, &[], Some(&shared))?;
    }

    let mut found = Vec::new();
    for rows in &group.passes {
        let len = rows[0].inputs.len() - shared_len;
        let mut samples = Vec::new();
        let mut guesses = Vec::new();
        // For each choice in the order of its guesses: its question, its index and its number of tokens.
        let mut asked = Vec::new();
        for (row_index, row) in rows.iter().enumerate() {
            let mut sample = Sample::new(row.inputs[shared_len..].to_vec(), vec![None; len]);
            sample.inputs.resize(len, 0);

            let question = group.members[row.member];
            for &choice in &row.choices {
                let continuation = &questions[question].choices[choice];
                let first_position = continuation.context_len - 1 - shared_len;
                for (position, &token) in (first_position..).zip(continuation.targets()) {
                    // Attention over a prefix tells where the context ends by the first target.
                    sample.targets[position] = Some(token);
                    guesses.push(Guess {
                        position: row_index * len + position,
                        token,
                    });
                }
                asked.push((question, choice, continuation.targets().len()));
            }
            samples.push(sample);
        }

        let members: Vec<usize> = rows.iter().map(|row| row.member).collect();
        let cache = (shared_len > 0)
            .then(|| RefCell::new(shared.borrow().select(group.members.len(), &members)));
        let Some(values) = engine.log_probs(&Batch::new(samples, 0)?, &guesses, cache.as_ref())?
        else {
            continue;
        };
        let mut values = values.into_iter().map(f64::from);
        for (question, choice, tokens) in asked {
            let sum: f64 = values.by_ref().take(tokens).sum();
            found.push((question, choice, sum.to_bits()));
        }
    }
    Ok(found)
}

/// What a pass may hold.
struct Limits {
    tokens: usize,
    rows: usize,
    /// Whether choices may share what the model has read.
    is_causal: bool,
}

impl Limits {
    fn groups<'a>(&self, questions: &[&'a Question]) -> Vec<Group<'a>> {
        let mut pending = Vec::new();
        for (index, question) in questions.iter().enumerate() {
            let rows = self.rows_of(question);
            pending.push((self.shared_len(question, &rows), index, rows));
        }
        // The longest come first, so that a lack of memory shows at once.
        pending.sort_by_key(|(shared_len, _, rows)| Reverse((*shared_len, rows[0].inputs.len())));

        let mut groups = Vec::new();
        let mut pending = pending.into_iter().peekable();
        while let Some(&(longest, ..)) = pending.peek() {
            let most_members = (self.tokens / longest.max(1)).clamp(1, self.rows);
            // What a member shares beyond the group's least is read again for each of its rows.
            let is_alike =
                |&(shared_len, ..): &(usize, _, _)| longest - shared_len <= 2 + longest / 5;

            let mut group = Group::default();
            let mut rows = Vec::new();
            while group.members.len() < most_members
                && rows.len() < MAX_GROUP_ROWS
                && let Some((shared_len, index, of_question)) = pending.next_if(is_alike)
            {
                let member = group.members.len();
                rows.extend(of_question.into_iter().map(|row| Row { member, ..row }));
                group.members.push(index);
                group.shared_len = shared_len;
            }
            group.passes = self.passes(rows, group.shared_len);
            groups.push(group);
        }
        groups
    }

    /// A question's rows, longest first. Choices of one token, such as A to D, all have the same row.
    fn rows_of<'a>(&self, question: &'a Question) -> Vec<Row<'a>> {
        let mut by_length: Vec<(usize, &Continuation)> =
            question.choices.iter().enumerate().collect();
        by_length.sort_by_key(|(_, continuation)| Reverse(continuation.tokens.len()));

        let mut rows: Vec<Row> = Vec::new();
        for (choice, Continuation { tokens, .. }) in by_length {
            let inputs = &tokens[..tokens.len() - 1];
            match rows.last_mut() {
                Some(row) if self.is_causal && row.inputs.starts_with(inputs) => {
                    row.choices.push(choice)
                }
                _ => rows.push(Row {
                    member: 0,
                    inputs,
                    choices: vec![choice],
                }),
            }
        }
        rows
    }

    fn shared_len(&self, question: &Question, rows: &[Row]) -> usize {
        if !self.is_causal || rows.len() == 1 {
            return 0;
        }
        // Contexts that were cut to fit may start at different tokens.
        let first = &question.choices[0].tokens;
        let in_common = |choice: &Continuation| {
            let before_targets = &choice.tokens[..choice.context_len - 1];
            before_targets
                .iter()
                .zip(first)
                .take_while(|(a, b)| a == b)
                .count()
        };
        question.choices.iter().map(in_common).min().unwrap_or(0)
    }

    /// Each pass starts with its longest row.
    fn passes<'a>(&self, mut rows: Vec<Row<'a>>, shared_len: usize) -> Vec<Vec<Row<'a>>> {
        rows.sort_by_key(|row| Reverse(row.inputs.len()));
        let mut passes = Vec::new();
        let mut rows = rows.into_iter().peekable();
        while let Some(longest) = rows.peek() {
            let len = longest.inputs.len() - shared_len;
            // Each row also has a copy of its member's cache, which is small beside a pass's activations.
            let most_rows = (self.tokens / len.max(shared_len / 16)).clamp(1, self.rows);
            passes.push(rows.by_ref().take(most_rows).collect());
        }
        passes
    }
}
