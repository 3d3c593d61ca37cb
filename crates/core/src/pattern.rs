use std::fmt;

use serde::{Deserialize, Serialize};

/// A pattern over parameter paths, in which `*` stands for any text, dots included: `model.layers.*.mlp.*`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Pattern(String);

impl Pattern {
    /// Whether the pattern matches all of `path`.
    pub fn matches(&self, path: &str) -> bool {
        let mut pieces = self.0.split('*');
        let Some(rest) = path.strip_prefix(pieces.next().unwrap_or_default()) else {
            return false;
        };
        let Some(last) = pieces.next_back() else {
            return rest.is_empty();
        };
        let rest = pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1));
        rest.is_some_and(|rest| rest.ends_with(last))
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
    assert!(
        matches("a.b", "a.b")
            && matches("*", "a.b")
            && matches("a.*.c", "a.1.2.c")
            && matches("*b*", "b")
    );
    assert!(
        !matches("a", "a.b")
            && !matches("b", "a.b")
            && !matches("a*a", "a")
            && !matches("*.c", "a.c.d")
    );
}
