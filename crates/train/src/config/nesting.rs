//! The limit on nesting in TOML.
//!
//! The `toml` crate limits brackets and the parts of a dotted key each by itself. Together they reach a depth of
//! thousands, which overflows the stack, so text is checked here before it is parsed.

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

pub(crate) const MAX_NESTING: usize = 80;

/// Whether the brackets and dotted keys around any value of `toml` are more than [`MAX_NESTING`].
pub(crate) fn is_too_deep(toml: &str) -> bool {
    // The depth just inside each open bracket.
    let mut open = Vec::new();
    let mut depth = 0;
    for token in Source::new(toml).lex() {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => {
                depth += 1;
                open.push(depth);
            }
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => {
                open.pop();
            }
            TokenKind::Comma | TokenKind::Newline => depth = open.last().copied().unwrap_or(0),
            _ => {}
        }
        if depth > MAX_NESTING {
            return true;
        }
    }
    false
}

#[test]
fn keys_and_brackets_add_up_but_neighbours_and_strings_do_not() {
    let nested = |levels: usize| format!("x = {}1{}", "{a.b = ".repeat(levels), "}".repeat(levels));
    assert!(!is_too_deep(&nested(40)));
    assert!(is_too_deep(&nested(41)));
    assert!(!is_too_deep(&"a.b = [0.5, {c.d = 1.5}]\n".repeat(100)));
    assert!(!is_too_deep(&format!("a = [{}]", "[0.5], ".repeat(100))));
    assert!(!is_too_deep(&format!("a = '{}'", "[.".repeat(100))));
}
