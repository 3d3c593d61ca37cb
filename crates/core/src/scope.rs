//! Where parameters are declared.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::Arc;

use crate::param::{Declaration, Fused};
use crate::{Axis, Error, Init, Param};

/// More values than any tensor has; it keeps arithmetic on shapes from overflowing.
const MOST_VALUES: usize = 1 << 40;

/// The declarations of one model.
#[derive(Default)]
pub(crate) struct Declarations {
    pub params: Vec<Param>,
    by_path: HashMap<String, usize>,
    /// The parameters of the part that is being built.
    pub in_part: BTreeSet<usize>,
    /// The first mistake, reported when the model is finished so that declaring needs no `?`.
    pub mistake: Option<Error>,
}

/// A place in the tree of parameter paths, within one part of a model.
#[derive(Clone)]
pub struct Scope<'a> {
    declarations: &'a RefCell<Declarations>,
    path: String,
    shared: bool,
}

impl<'a> Scope<'a> {
    pub(crate) fn root(declarations: &'a RefCell<Declarations>) -> Self {
        Self {
            declarations,
            path: String::new(),
            shared: false,
        }
    }

    /// The scope `name` within this one; paths join with dots.
    #[must_use]
    pub fn at(&self, name: impl Display) -> Self {
        Self {
            path: self.path_of(name),
            ..self.clone()
        }
    }

    /// The same scope, in which declaring a path again gives the same parameter. This is how weights are tied.
    #[must_use]
    pub fn shared(&self) -> Self {
        Self {
            shared: true,
            ..self.clone()
        }
    }

    /// Declares a parameter. With no axes it is a scalar.
    pub fn param(&self, name: &str, axes: &[Axis], init: Init) -> Param {
        self.declare(name, axes, init, None)
    }

    /// Makes building the model fail with this explanation, if nothing failed before.
    pub fn refuse(&self, reason: impl Into<String>) {
        self.declarations
            .borrow_mut()
            .mistake
            .get_or_insert(Error::Config(reason.into()));
    }

    pub(crate) fn path_of(&self, name: impl Display) -> String {
        if self.path.is_empty() {
            name.to_string()
        } else {
            format!("{}.{name}", self.path)
        }
    }

    pub(crate) fn declare(
        &self,
        name: &str,
        axes: &[Axis],
        init: Init,
        fused: Option<Fused>,
    ) -> Param {
        let declaration = Declaration {
            path: self.path_of(name),
            axes: axes.to_vec(),
            init,
            fused,
        };
        let path = &declaration.path;
        let count = axes
            .iter()
            .fold(1usize, |count, axis| count.saturating_mul(axis.values()));
        if !(1..=MOST_VALUES).contains(&count) {
            let axes: Vec<_> = axes.iter().map(Axis::to_string).collect();
            self.refuse(format!(
                "`{path}` would have the axes {}; a parameter has 1 to 2^40 values",
                axes.join(", ")
            ));
        }
        if path.is_empty() || path.contains(['@', '/']) || path.starts_with("__") {
            self.refuse(format!(
                "`{path}` cannot be a parameter's path: leave out `@`, `/` and a leading `__`"
            ));
        }
        let earlier = self.declarations.borrow().by_path.get(path).copied();
        let param = earlier.map(|index| self.declarations.borrow().params[index].clone());
        match &param {
            Some(_) if !self.shared => self.refuse(format!(
                "`{path}` is declared twice; give each its own path, or declare it in `scope.shared()` to share it"
            )),
            Some(param) if *param.declaration != declaration => {
                self.refuse(format!("`{path}` is shared, but with other axes or another initializer; make them equal"));
            }
            _ => {}
        }
        let declarations = &mut *self.declarations.borrow_mut();
        let param = param.unwrap_or_else(|| {
            let index = declarations.params.len();
            declarations.by_path.insert(declaration.path.clone(), index);
            declarations
                .params
                .push_mut(Param {
                    index,
                    declaration: Arc::new(declaration),
                    is_multiplied: Arc::default(),
                })
                .clone()
        });
        declarations.in_part.insert(param.index);
        param
    }
}
