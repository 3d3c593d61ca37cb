//! Modules from `burn::nn`, with parameters that Ashloom declares, initializes and stores.
//!
//! Burn walks a module's parameters in a fixed order. One walk declares them while the model is
//! built, and another walk in each forward pass fills in their values. The order pairs the two.

use burn::Tensor;
use burn::module::{self, Flag, Module, ModuleMapper, ModuleVisitor};
use burn::tensor::Device;

use crate::{Axis, Context, Error, Init, Param, Result, Scope};

/// A Burn module whose parameters belong to the model: they are sharded, saved, and initialized
/// from the run's seed instead of from Burn's generator.
///
/// The formula and the shapes are those of the module. Tensor parallelism does not cut its
/// parameters. A module with dropout or running statistics is refused, since its result would
/// depend on the layout.
///
/// # Example
/// ```
/// # use ashloom_core::{Context, Result, nn};
/// # use burn::Tensor;
/// # ashloom_core::doctest::run(|scope| {
/// use burn::nn::LinearConfig;
///
/// let adapter = nn::Stock::new(&scope.at("adapter"), |device| {
///     LinearConfig::new(16, 8).init(device)
/// });
///
/// // In the forward pass:
/// # move |ctx: &Context| -> Result<()> {
/// let x = Tensor::<3>::ones([2, 4, 16], &ctx.device());
/// let y = adapter.bind(ctx)?.forward(x);
/// assert_eq!(y.dims(), [2, 4, 8]);
/// # Ok(()) }}).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Stock<M> {
    /// Burn initializes parameters lazily, so the template has shapes and settings but no values.
    template: M,
    /// The module's parameters, in the order in which Burn visits them.
    params: Vec<Param>,
}

impl<M: Module> Stock<M> {
    /// Declares the module's parameters under their Burn names.
    ///
    /// `gamma` starts as ones, `alpha` as 0.25, and other vectors as zeros. All other parameters
    /// start uniform within `±1 / sqrt(fan_in)`.
    pub fn new(scope: &Scope, module: impl FnOnce(&Device) -> M) -> Self {
        Self::with_init(scope, module, default_init)
    }

    /// [`Stock::new`], with each parameter's initializer chosen from its path within the module and
    /// from its shape.
    pub fn with_init(
        scope: &Scope,
        module: impl FnOnce(&Device) -> M,
        init: impl Fn(&str, &[usize]) -> Init,
    ) -> Self {
        let template = module(&Device::flex());
        let mut declarer = Declarer {
            scope,
            init: &init,
            path: Vec::new(),
            params: Vec::new(),
        };
        template.visit(&mut declarer);

        Self {
            params: declarer.params,
            template,
        }
    }

    /// The module with its current values, for one forward pass.
    pub fn bind(&self, ctx: &Context) -> Result<M> {
        let mut binder = Binder {
            ctx,
            params: self.params.iter(),
            error: None,
        };
        let module = self.template.clone().map(&mut binder);

        match binder.error {
            Some(error) => Err(error),
            None => Ok(module),
        }
    }
}

fn default_init(path: &str, shape: &[usize]) -> Init {
    let uniform = |fan_in: usize| Init::Uniform((fan_in as f32).sqrt().recip());
    match shape {
        [_] if path.ends_with("gamma") => Init::Constant(1.0),
        [_] if path.ends_with("alpha") => Init::Constant(0.25),
        [] | [_] => Init::Constant(0.0),
        // Burn's linear layers are `[input, output]`, and its convolutions start with the output.
        [input, _output] => uniform(*input),
        [_output, rest @ ..] => uniform(rest.iter().product()),
    }
}

/// Declares a parameter for each float tensor of a module.
struct Declarer<'a> {
    scope: &'a Scope<'a>,
    init: &'a dyn Fn(&str, &[usize]) -> Init,
    path: Vec<String>,
    params: Vec<Param>,
}

impl ModuleVisitor for Declarer<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &module::Param<Tensor<D>>) {
        let path = self.path.join(".");
        let shape = param.lazy_shape().dims::<D>();
        let axes = shape.map(|len| Axis::new("stock", len));
        let init = (self.init)(&path, &shape);
        self.params.push(self.scope.param(&path, &axes, init));
    }

    /// Burn's modules have a flag exactly when they behave differently in training.
    fn visit_flag(&mut self, _: &module::Param<Flag>) {
        let path = self.scope.path_of(self.path.join("."));
        self.scope.refuse(format!(
            "`{path}` belongs to a Burn module with dropout or running statistics; \
             use Ashloom's own layers for those"
        ));
    }
}

/// Replaces each float tensor of a module with the value of its parameter.
struct Binder<'a> {
    ctx: &'a Context<'a>,
    params: std::slice::Iter<'a, Param>,
    /// Burn's mapper cannot return an error, so the error waits here.
    error: Option<Error>,
}

impl ModuleMapper for Binder<'_> {
    fn map_float<const D: usize>(
        &mut self,
        lazy: module::Param<Tensor<D>>,
    ) -> module::Param<Tensor<D>> {
        let Some(param) = self.params.next() else {
            let message = "a Burn module has other parameters than it declared";
            self.error = Some(self.ctx.model_error(message.into()));
            return lazy;
        };
        match param.value(self.ctx) {
            Ok(value) => module::Param::initialized(lazy.id, value),
            Err(error) => {
                self.error = Some(error);
                lazy
            }
        }
    }
}
