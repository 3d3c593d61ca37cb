//! A model as a list of *parts*: one embedding, the blocks, and one head.
//!
//! The part is the engine's unit of work. A pipeline stage is a run of parts, ZeRO gathers one
//! part's parameters at a time, and recomputation runs one part again. So each part lists the
//! parameters that it declared, and may use no others.

use std::any::{TypeId, type_name};
use std::cell::RefCell;
use std::collections::BTreeMap;

use burn::Tensor;
use burn::tensor::Int;

use crate::part::{Part, PartKind};
use crate::published_forms::PublishedForms;
use crate::scope::Declarations;
use crate::{Batch, Context, Error, Logits, Param, Result, Scope};

/// The first part of a model.
pub trait Embed: Send + Sync + 'static {
    /// Turns token ids into the first hidden state.
    ///
    /// # Shapes
    /// `[batch, seq]` to `[batch, seq, embed]`.
    fn forward(&self, tokens: Tensor<2, Int>, ctx: &Context) -> Result<Tensor<3>>;

    /// See [`Block::is_tokenwise`].
    fn is_tokenwise(&self) -> bool {
        false
    }
}

/// One of the repeated parts of a model. Blocks of one model may differ in type.
#[doc(alias = "layer", alias = "DecoderLayer")]
pub trait Block: Send + Sync + 'static {
    /// Turns one hidden state into the next.
    ///
    /// # Shapes
    /// `[batch, seq, embed]` to `[batch, seq, embed]`.
    fn forward(&self, x: Tensor<3>, ctx: &Context) -> Result<Tensor<3>>;

    /// Return true if tokens meet only in [`Attention`](crate::nn::Attention), [`ShortConv`](crate::nn::ShortConv) and
    /// [`DeltaRule`](crate::nn::DeltaRule), so that the rest of the block works on any run of
    /// positions. That lets the block use sequence parallelism, context parallelism and the generation cache. The
    /// engine tests the claim where it relies on it.
    fn is_tokenwise(&self) -> bool {
        false
    }
}

/// The last part of a model.
pub trait Head: Send + Sync + 'static {
    /// Turns the last hidden state into logits.
    ///
    /// # Shapes
    /// `[batch, seq, embed]` to logits over the vocabulary.
    fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits>;

    /// Each token's loss, `[batch, seq]`. The run's loss is the mean of these losses over the unmasked targets of the global batch.
    fn loss(&self, logits: Logits, ctx: &Context) -> Result<Tensor<2>> {
        // Another head may wrap this head and change its loss. Only the outermost head knows that
        // cross-entropy is the whole loss.
        let is_outermost = ctx.part.kind == PartKind::Head(TypeId::of::<Self>());
        Ok(logits.against_targets(ctx, 0, is_outermost)?.loss)
    }

    /// See [`Block::is_tokenwise`].
    fn is_tokenwise(&self) -> bool {
        false
    }
}

/// A part's own code.
pub(crate) enum Code {
    Embed(Box<dyn Embed>),
    Block(Box<dyn Block>),
    Head(Box<dyn Head>),
}

impl Code {
    fn is_tokenwise(&self) -> bool {
        match self {
            Self::Embed(embed) => embed.is_tokenwise(),
            Self::Block(block) => block.is_tokenwise(),
            Self::Head(head) => head.is_tokenwise(),
        }
    }
}

/// A model's code and declarations. It holds no tensors, so it is cheap at any size and all ranks share one.
pub struct Model {
    vocab_size: usize,
    max_positions: usize,
    pub(crate) params: Vec<Param>,
    pub(crate) parts: Vec<Part>,
    /// By parameter; empty for a model without adapters.
    pub(crate) frozen_by_adapters: Vec<bool>,
    /// By part.
    pub(crate) code: Vec<Code>,
    published: PublishedForms,
}

impl Model {
    /// The most blocks that a model can have.
    pub const MOST_BLOCKS: usize = 4096;

    /// Starts a model with its embedding. The model will take token ids below `vocab_size`, up to `max_positions` at a time.
    pub fn builder<E: Embed>(
        vocab_size: usize,
        max_positions: usize,
        embed: impl FnOnce(&Scope) -> E,
    ) -> ModelBuilder {
        let model = Self {
            vocab_size,
            max_positions,
            params: Vec::new(),
            parts: Vec::new(),
            frozen_by_adapters: Vec::new(),
            code: Vec::new(),
            published: PublishedForms::default(),
        };
        let builder = ModelBuilder {
            model,
            declarations: RefCell::default(),
        };
        builder.part::<E>(PartKind::Embed, |scope| Code::Embed(Box::new(embed(scope))))
    }

    /// The model's embedding and blocks, for another [head](ModelBuilder::head) such as a classifier.
    ///
    /// A parameter that the new head declares under an old path, such as the final norm, still gets its
    /// stored values. The old head's other tensors are skipped in files.
    ///
    /// # Example
    /// ```
    /// # use ashloom_core::{Axis, Context, Head, Init, Logits, Model, Result, nn};
    /// # use burn::Tensor;
    /// struct Classifier(nn::Linear);
    ///
    /// impl Head for Classifier {
    ///     fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
    ///         Ok(self.0.expand(x, ctx)?.into())
    ///     }
    /// }
    ///
    /// # fn example(model: Model, embed: Axis) -> Result<()> {
    /// let labels = Axis::new("labels", 3);
    /// let linear = nn::LinearConfig::new(Init::Constant(0.0));
    /// let classifier = model
    ///     .without_head()
    ///     .head(|scope| Classifier(linear.init(&scope.at("score"), embed, labels)))?;
    /// # Ok(()) }
    /// ```
    pub fn without_head(self) -> ModelBuilder {
        let (mut builder, _) = self.take_head();
        let in_body = builder.model.parts.iter().flat_map(|part| &part.params);
        let body_len = in_body.max().map_or(0, |last| last + 1);

        let prefix = builder
            .model
            .published
            .optional_prefix
            .clone()
            .unwrap_or_default();
        for param in builder.declarations.get_mut().split_off(body_len) {
            let (name, _) = param.published_as();
            for spelling in [
                param.path(),
                name,
                name.strip_prefix(&prefix).unwrap_or(name),
            ] {
                builder = builder.published_buffer(spelling);
            }
        }
        builder
    }

    /// The same model with a head of your own around its head, such as one that adds a loss. `wrap` is
    /// given the old head, and may declare further parameters.
    ///
    /// # Errors
    /// The first mistake in the declarations of `wrap`, as [`ModelBuilder::head`] reports it.
    ///
    /// # Example
    /// A z-loss on any model:
    ///
    /// ```
    /// # use ashloom_core::{Context, Head, Logits, Model, Result};
    /// # use burn::Tensor;
    /// struct WithZLoss(Box<dyn Head>);
    ///
    /// impl Head for WithZLoss {
    ///     fn logits(&self, x: Tensor<3>, ctx: &Context) -> Result<Logits> {
    ///         self.0.logits(x, ctx)
    ///     }
    ///
    ///     fn loss(&self, logits: Logits, ctx: &Context) -> Result<Tensor<2>> {
    ///         let terms = logits.cross_entropy(ctx)?;
    ///         Ok(terms.loss + terms.log_sum_exp.square() * 1e-4)
    ///     }
    ///
    ///     fn is_tokenwise(&self) -> bool {
    ///         self.0.is_tokenwise()
    ///     }
    /// }
    ///
    /// # fn example(model: Model) -> Result<()> {
    /// let model = model.wrap_head(|_, head| WithZLoss(head))?;
    /// # Ok(()) }
    /// ```
    pub fn wrap_head<H: Head>(
        self,
        wrap: impl FnOnce(&Scope, Box<dyn Head>) -> H,
    ) -> Result<Model> {
        let (builder, head) = self.take_head();
        builder.head(|scope| wrap(scope, head))
    }

    /// A builder that is in the middle of declaring the head, and that head's code.
    fn take_head(mut self) -> (ModelBuilder, Box<dyn Head>) {
        let Some(part) = self.parts.pop() else {
            unreachable!("a finished model has parts");
        };
        let Some(Code::Head(head)) = self.code.pop() else {
            unreachable!("a finished model ends with its head");
        };
        let mut declarations = Declarations::of(std::mem::take(&mut self.params));
        declarations.in_part.extend(part.params);
        let builder = ModelBuilder {
            model: self,
            declarations: RefCell::new(declarations),
        };
        (builder, head)
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The longest sequence that the model takes.
    pub fn max_positions(&self) -> usize {
        self.max_positions
    }

    /// The parameters, in the order of declaration. A shared parameter appears once.
    pub fn params(&self) -> &[Param] {
        &self.params
    }

    /// The number of values in all parameters.
    pub fn param_count(&self) -> u64 {
        self.params.iter().map(|param| param.count() as u64).sum()
    }

    /// The fewest experts in any expert layer; `None` for a dense model.
    pub fn experts(&self) -> Option<usize> {
        self.params.iter().filter_map(Param::experts).min()
    }

    /// Whether any part is of a program's own making.
    #[doc(hidden)]
    pub fn has_own_code(&self) -> bool {
        !self.parts.iter().all(Part::is_built_in)
    }

    /// The number of blocks.
    pub fn block_count(&self) -> usize {
        self.parts.len() - 2
    }

    /// Checks that the model has the tokens and positions of `batch`.
    #[doc(hidden)]
    pub fn check_batch(&self, batch: &Batch) -> Result<()> {
        let positions = self.max_positions;
        // Positions start anew in each document.
        if batch.seq_len() > positions
            && let Some(last) = batch.positions(0).into_iter().max()
            && last as usize >= positions
        {
            return Err(Error::Data(format!(
                "a sequence of {} tokens is longer than the model's {positions} positions; \
                 use a shorter one",
                last + 1
            )));
        }

        let vocab = self.vocab_size;
        for sample in batch.samples() {
            let mut tokens = sample.inputs.iter().chain(sample.targets.iter().flatten());
            if let Some(token) = tokens.find(|&&token| token as usize >= vocab) {
                return Err(Error::Data(format!(
                    "the data holds token id {token}, outside the model's vocabulary of {vocab}; \
                     use data made with this model's tokenizer"
                )));
            }
        }
        Ok(())
    }

    /// The embedding, the blocks and the head.
    #[doc(hidden)]
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    #[doc(hidden)]
    pub fn published_forms(&self) -> &PublishedForms {
        &self.published
    }
}

/// A model that still lacks its head. Each part may use the parameters declared in its own closure.
#[must_use]
pub struct ModelBuilder {
    model: Model,
    declarations: RefCell<Declarations>,
}

impl ModelBuilder {
    fn part<T>(mut self, kind: PartKind, declare: impl FnOnce(&Scope) -> Code) -> Self {
        let code = declare(&Scope::root(&self.declarations));
        let declared = std::mem::take(&mut self.declarations.get_mut().in_part);

        self.model.parts.push(Part {
            kind,
            index: self.model.parts.len(),
            params: declared.into_iter().collect(),
            adapters: BTreeMap::new(),
            is_tokenwise: code.is_tokenwise(),
            type_name: type_name::<T>(),
            sparse_parts: 0,
        });
        self.model.code.push(code);
        self
    }

    /// Adds a block.
    pub fn block<B: Block>(self, block: impl FnOnce(&Scope) -> B) -> Self {
        self.part::<B>(PartKind::Block, |scope| Code::Block(Box::new(block(scope))))
    }

    /// Adds `count` blocks of one type. The closure is given each block's number.
    pub fn blocks<B: Block>(
        mut self,
        count: usize,
        mut block: impl FnMut(&Scope, usize) -> B,
    ) -> Self {
        // One block too many is enough for `head` to refuse the model, however large `count` is.
        for index in 0..count.min(Model::MOST_BLOCKS + 1) {
            self = self.block(|scope| block(scope, index));
        }
        self
    }

    /// Lets published files leave `prefix` off their tensors' names.
    pub fn optional_prefix(mut self, prefix: &str) -> Self {
        self.model.published.optional_prefix = Some(prefix.to_owned());
        self
    }

    /// Lets published files hold tensors that match `pattern` and are not weights.
    pub fn published_buffer(mut self, pattern: &str) -> Self {
        self.model.published.buffers.push(pattern.into());
        self
    }

    /// Lets published files hold `name` as a copy of the parameter at `path`, unless `name` is a parameter itself.
    pub fn published_copy(mut self, name: &str, path: &str) -> Self {
        let copy = (name.to_owned(), path.to_owned());
        self.model.published.copies.push(copy);
        self
    }

    /// Says that published files with a tensor for each expert write `theirs` wherever a path has
    /// `ours`, as Mixtral's write `.block_sparse_moe.` for `.mlp.`.
    pub fn published_spelling(mut self, ours: &str, theirs: &str) -> Self {
        let spelling = (ours.to_owned(), theirs.to_owned());
        self.model.published.spellings.push(spelling);
        self
    }

    /// Lets published files start a name with `theirs` where its path starts with `ours`, as those of a
    /// multimodal model put `model.language_model.` for `model.`. An export has the paths.
    pub fn published_prefix(mut self, ours: &str, theirs: &str) -> Self {
        let prefix = (ours.to_owned(), theirs.to_owned());
        self.model.published.prefixes.push(prefix);
        self
    }

    /// Makes every export stack the experts, for a model that other programs read in no other form.
    pub fn published_stacked(mut self) -> Self {
        self.model.published.are_experts_stacked = true;
        self
    }

    /// Finishes the model with its head, and reports the first mistake in any declaration.
    pub fn head<H: Head>(self, head: impl FnOnce(&Scope) -> H) -> Result<Model> {
        let kind = PartKind::Head(TypeId::of::<H>());
        let builder = self.part::<H>(kind, |scope| Code::Head(Box::new(head(scope))));
        let declarations = builder.declarations.into_inner();
        if let Some(mistake) = declarations.mistake {
            return Err(mistake);
        }

        let mut model = builder.model;
        model.params = declarations.params;
        let has_experts = |&param: &usize| model.params[param].experts().is_some();
        let is_sparse = |part: &&Part| part.params.iter().any(has_experts);
        let sparse_parts = model.parts.iter().filter(is_sparse).count();
        for part in &mut model.parts {
            part.sparse_parts = sparse_parts;
        }
        check_limits(&model)?;
        Ok(model)
    }
}

fn check_limits(model: &Model) -> Result<()> {
    if !(1..=Model::MOST_BLOCKS).contains(&model.block_count()) {
        return Err(Error::Config(format!(
            "a model must have 1 to {} blocks",
            Model::MOST_BLOCKS
        )));
    }

    let allowed = 1..=1 << 24;
    if !allowed.contains(&model.vocab_size) || !allowed.contains(&model.max_positions) {
        return Err(Error::Config(
            "a model's vocabulary and its positions must each number 1 to 2^24".into(),
        ));
    }
    Ok(())
}
