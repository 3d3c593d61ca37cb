//! Modules from `burn::nn`, with parameters that Ashloom declares, draws and keeps.

use burn::Tensor;
use burn::module::{self, Flag, Module, ModuleMapper, ModuleVisitor};
use burn::tensor::Device;

use crate::{Axis, Context, Error, Init, Param, Result, Scope};

/// A Burn module whose parameters are the model's: sharded, saved, and drawn by key instead of from Burn's generator.
///
/// Tensor parallelism does not cut them. A module with dropout or running statistics is refused, since its result
/// would depend on the layout.
#[derive(Clone, Debug)]
pub struct Stock<M> {
    /// Burn initializes parameters lazily, so this holds shapes and settings but no values.
    template: M,
    /// In the order in which Burn visits them.
    params: Vec<Param>,
}

impl<M: Module> Stock<M> {
    /// Declares the module's parameters under their Burn names.
    ///
    /// `gamma` starts as ones, `alpha` as 0.25, other vectors as zeros, and the rest uniform within one over the root
    /// of their fan-in.
    pub fn new(scope: &Scope, module: impl FnOnce(&Device) -> M) -> Self {
        Self::with_init(scope, module, |path, shape| match shape {
            [_] if path.ends_with("gamma") => Init::Constant(1.0),
            [_] if path.ends_with("alpha") => Init::Constant(0.25),
            [] | [_] => Init::Constant(0.0),
            // Burn's linear layers are `[input, output]`, and its convolutions start with the output.
            &[fan_in, _] => Init::Uniform((fan_in as f32).sqrt().recip()),
            [_, rest @ ..] => Init::Uniform((rest.iter().product::<usize>() as f32).sqrt().recip()),
        })
    }

    /// [`Stock::new`], with each parameter's initializer chosen from its path within the module and its shape.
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
        binder.error.map_or(Ok(module), Err)
    }
}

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
        let (path, shape) = (self.path.join("."), param.lazy_shape().dims::<D>());
        self.params.push(self.scope.param(
            &path,
            &shape.map(|len| Axis::new("stock", len)),
            (self.init)(&path, &shape),
        ));
    }

    /// Burn's modules have a flag exactly when they behave differently in training.
    fn visit_flag(&mut self, _: &module::Param<Flag>) {
        let path = self.scope.path_of(self.path.join("."));
        self.scope.refuse(format!(
            "`{path}` belongs to a Burn module with dropout or running statistics; use Ashloom's own layers for those"
        ));
    }
}

struct Binder<'a> {
    ctx: &'a Context<'a>,
    params: std::slice::Iter<'a, Param>,
    error: Option<Error>,
}

impl ModuleMapper for Binder<'_> {
    fn map_float<const D: usize>(
        &mut self,
        lazy: module::Param<Tensor<D>>,
    ) -> module::Param<Tensor<D>> {
        match self.params.next().map(|param| param.value(self.ctx)) {
            Some(Ok(value)) => return module::Param::initialized(lazy.id, value),
            Some(Err(error)) => self.error = Some(error),
            None => {
                self.error = Some(
                    self.ctx
                        .mistake("a Burn module has other parameters than it declared".into()),
                )
            }
        }
        lazy
    }
}
