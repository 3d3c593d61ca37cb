//! Where parameters are declared.
//!
//! Declaring never fails, so a model's constructors need no `?`. A scope notes the first mistake,
//! and finishing the model reports that mistake.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::sync::Arc;

use crate::param::{Declaration, Fused, Role};
use crate::{Axis, Error, Init, Param};

/// More values than any tensor has. The limit keeps arithmetic on shapes from overflowing.
const MOST_VALUES: usize = 1 << 40;

/// The declarations of one model.
#[derive(Default)]
pub(crate) struct Declarations {
    pub params: Vec<Param>,
    by_path: HashMap<String, usize>,
    /// The parameters of the part that is being built.
    pub in_part: BTreeSet<usize>,
    /// The first mistake in any declaration.
    pub mistake: Option<Error>,
}

impl Declarations {
    /// The declarations of a finished model's `params`.
    pub(crate) fn of(params: Vec<Param>) -> Self {
        Self {
            by_path: params
                .iter()
                .map(|param| (param.path().to_owned(), param.index))
                .collect(),
            params,
            ..Self::default()
        }
    }

    /// Starts the current part anew. Returns the parameters from number `len` on, which are forgotten.
    pub(crate) fn split_off(&mut self, len: usize) -> Vec<Param> {
        self.in_part.clear();
        self.by_path.retain(|_, index| *index < len);
        self.params.split_off(len)
    }

    fn find(&self, path: &str) -> Option<Param> {
        let &index = self.by_path.get(path)?;
        Some(self.params[index].clone())
    }

    fn insert(&mut self, declaration: Declaration) -> Param {
        let param = Param {
            index: self.params.len(),
            declaration: Arc::new(declaration),
            usage: Arc::default(),
        };
        self.by_path.insert(param.path().to_owned(), param.index);
        self.params.push(param.clone());
        param
    }
}

/// A place in the tree of parameter paths, within one part of a model.
#[derive(Clone)]
#[doc(alias = "VarBuilder")]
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
    #[doc(alias = "tie_weights")]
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
        self.declare_as(Role::Plain, name, axes, init, fused)
    }

    pub(crate) fn declare_as(
        &self,
        role: Role,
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
            role,
        };
        self.check_size(&declaration);
        self.check_path(&declaration.path);

        let earlier = self.declarations.borrow().find(&declaration.path);
        let param = match earlier {
            Some(param) => {
                self.check_redeclaration(&param, &declaration);
                param
            }
            None => self.declarations.borrow_mut().insert(declaration),
        };

        self.declarations.borrow_mut().in_part.insert(param.index);
        param
    }

    fn check_size(&self, declaration: &Declaration) {
        let mut count = 1usize;
        for axis in &declaration.axes {
            count = count.saturating_mul(axis.values());
        }

        if !(1..=MOST_VALUES).contains(&count) {
            let axes: Vec<_> = declaration.axes.iter().map(Axis::to_string).collect();
            self.refuse(format!(
                "`{}` would have the axes {}; a parameter has 1 to 2^40 values",
                declaration.path,
                axes.join(", ")
            ));
        }
    }

    fn check_path(&self, path: &str) {
        if path.is_empty() || path.contains(['@', '/']) || path.starts_with("__") {
            self.refuse(format!(
                "`{path}` cannot be a parameter's path: leave out `@`, `/` and a leading `__`"
            ));
        }
    }

    /// A path may be declared again only in a shared scope, and only in the same way.
    fn check_redeclaration(&self, earlier: &Param, declaration: &Declaration) {
        let path = &declaration.path;
        if !self.shared {
            self.refuse(format!(
                "`{path}` is declared twice; give each its own path, \
                 or declare it in `scope.shared()` to share it"
            ));
        } else if *earlier.declaration != *declaration {
            self.refuse(format!(
                "`{path}` is shared, but with other axes or another initializer; make them equal"
            ));
        }
    }
}
