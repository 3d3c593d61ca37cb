//! Wildcard patterns that select parameters by path.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A pattern over parameter paths, in which `*` stands for any text, dots included: `model.layers.*.mlp.*`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Pattern(String);

impl Pattern {
    /// Whether the pattern matches all of `path`.
    pub fn matches(&self, path: &str) -> bool {
        let mut literals = self.0.split('*');
        let prefix = literals.next().unwrap_or_default();
        let Some(mut rest) = path.strip_prefix(prefix) else {
            return false;
        };
        let Some(suffix) = literals.next_back() else {
            return rest.is_empty();
        };

        // Taking the first match of each literal leaves the most room for the later literals.
        for literal in literals {
            match rest.split_once(literal) {
                Some((_, after)) => rest = after,
                None => return false,
            }
        }
        rest.ends_with(suffix)
    }
}

impl From<&str> for Pattern {
    fn from(pattern: &str) -> Self {
        Self(pattern.to_owned())
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[test]
fn patterns_match_whole_paths() {
    let matches = |pattern: &str, path| Pattern::from(pattern).matches(path);
    assert!(matches("a.b", "a.b"));
    assert!(matches("*", "a.b"));
    assert!(matches("a.*.c", "a.1.2.c"));
    assert!(matches("*b*", "b"));

    assert!(!matches("a", "a.b"));
    assert!(!matches("b", "a.b"));
    assert!(!matches("a*a", "a"));
    assert!(!matches("*.c", "a.c.d"));
}
