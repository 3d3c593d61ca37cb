//! A configuration from a TOML file and `section.key=value` settings.
//!
//! Both go through JSON values: a setting changes one place in that tree, and one deserializer then
//! checks the whole, so that both kinds of mistake get the same messages.

use std::path::Path;

use serde_json::Value;

use super::nesting::{MAX_NESTING, is_too_deep};
use super::sections::RunConfig;
use crate::error::{Error, Result, suggest};
use crate::text;

/// The Rust types that serde names in its messages, and what a user would call them.
const PLAIN_WORDS: [(&str, &str); 6] = [
    ("usize", "a whole number"),
    ("u64", "a whole number"),
    ("u32", "a whole number"),
    ("u8", "a small whole number"),
    ("f64", "a number"),
    ("expected struct ", "expected a section like "),
];

/// The keys of `[run]` that give its length. Only one of them holds.
const LENGTH_KEYS: [&str; 3] = ["steps", "epochs", "tokens"];

/// Each part of a dotted key is a level of nesting, and so of recursion.
const MAX_KEY_PARTS: usize = 16;

/// TOML's values as JSON's, which have neither dates nor infinities.
fn to_json(value: toml::Value) -> Value {
    match value {
        toml::Value::Table(table) => table
            .into_iter()
            .map(|(key, value)| (key, to_json(value)))
            .collect(),
        toml::Value::Array(items) => items.into_iter().map(to_json).collect(),
        toml::Value::Float(number) if !number.is_finite() => number.to_string().into(),
        toml::Value::Datetime(date) => date.to_string().into(),
        other => serde_json::to_value(other).unwrap_or_default(),
    }
}

/// What is wrong with the setting `key`, given serde's `problem`.
fn explain(key: &str, problem: &str) -> String {
    // serde lists the wrong name and then the known ones, each between backticks.
    let mut names = problem.split('`').skip(1).step_by(2);
    if let Some(wrong) = names.next() {
        if problem.starts_with("unknown field") {
            return format!("there is no key `{key}`; {}", suggest(wrong, names));
        }
        if problem.starts_with("unknown variant") {
            return format!("`{key}` cannot be `{wrong}`; {}", suggest(wrong, names));
        }
    }

    let mut problem = problem.to_owned();
    for (rust, plain) in PLAIN_WORDS {
        problem = problem.replace(rust, plain);
    }
    format!("`{key}` is wrong: {problem}")
}

impl RunConfig {
    /// Reads a TOML file. Relative paths in it start from the working directory.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = text::read_settings(path)?;
        let path = path.display();
        if is_too_deep(&text) {
            return Err(Error::Input(format!(
                "{path} is nested more than {MAX_NESTING} levels deep; check that it is the right file"
            )));
        }

        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = 1 + text
                .bytes()
                .take(offset)
                .filter(|&byte| byte == b'\n')
                .count();
            let problem = error.message().trim();
            Error::Input(format!(
                "{path}, line {line}, is not valid TOML ({problem}); correct it there"
            ))
        })?;
        let json = to_json(table.into());
        let mut config = Self::from_json(json.clone())
            .map_err(|problem| Error::Input(format!("{path}: {problem}")))?;
        let mut lengths = LENGTH_KEYS
            .iter()
            .filter(|&&key| !json["run"][key].is_null());
        if let (Some(first), Some(second)) = (lengths.next(), lengths.next()) {
            return Err(Error::Input(format!(
                "{path} gives the run's length both as run.{first} and as run.{second}; remove one"
            )));
        }
        if let Some(section) = json["checkpoint"].as_object() {
            config.checkpoint.stated.0.extend(section.keys().cloned());
        }
        Ok(config)
    }

    /// Applies `section.key=value`, where the value is TOML or else plain text.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let (key, text) = setting.split_once('=').unwrap_or_default();
        let key = key.trim();
        let text = text.trim();
        if !key.contains('.') || key.split('.').any(str::is_empty) {
            return Err(Error::Input(format!(
                "cannot set `{setting}`; write section.key=value, such as optim.clip=0.5"
            )));
        }
        if key.split('.').count() > MAX_KEY_PARTS {
            return Err(Error::Input(format!(
                "the key `{}` has more than {MAX_KEY_PARTS} parts; check it",
                text::shortened(key, 80)
            )));
        }

        let as_text = || self.with(key, text.into());
        let as_toml = (!is_too_deep(text)).then(|| text.parse::<toml::Value>());
        let changed = match as_toml {
            // Text may happen to be valid TOML: a folder can be called `2025` or `true`.
            Some(Ok(value)) => self
                .with(key, to_json(value))
                .or_else(|problem| as_text().or(Err(problem))),
            _ => as_text(),
        };
        let mut changed = changed.map_err(Error::Input)?;

        changed.checkpoint.stated = self.checkpoint.stated.clone();
        if let Some(name) = key.strip_prefix("checkpoint.") {
            changed.checkpoint.stated.0.insert(name.to_owned());
        }
        // A length replaces an earlier one in any unit.
        if let Some(unit) = key
            .strip_prefix("run.")
            .filter(|name| LENGTH_KEYS.contains(name))
        {
            changed.run.epochs.take_if(|_| unit != "epochs");
            changed.run.tokens.take_if(|_| unit != "tokens");
        }
        *self = changed;
        Ok(())
    }

    /// A copy with `value` at the dotted `key`.
    fn with(&self, key: &str, value: Value) -> Result<Self, String> {
        let mut config = serde_json::to_value(self)
            .map_err(|error| format!("a path is not valid Unicode ({error}); rename it"))?;
        let mut place = &mut config;
        for part in key.split('.') {
            if !(place.is_object() || place.is_null()) {
                return Err(format!("there is no key `{key}`; end it before `{part}`"));
            }
            place = &mut place[part];
        }
        *place = value;
        Self::from_json(config)
    }

    fn from_json(config: Value) -> Result<Self, String> {
        serde_path_to_error::deserialize(config)
            .map_err(|error| explain(&error.path().to_string(), &error.inner().to_string()))
    }

    /// The configuration as a TOML file.
    pub fn to_toml(&self) -> Result<String> {
        let text = toml::to_string(self).map_err(|error| {
            Error::Input(format!(
                "the configuration cannot be written as TOML: {error}"
            ))
        })?;
        // A file may give only one length, so steps that follow from another become a comment.
        if self.run.derives_steps() {
            return Ok(text.replacen("\nsteps = ", "\n# steps = ", 1));
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::optim::ParamGroup;

    #[test]
    fn settings_apply_and_survive_a_file() {
        let mut config = RunConfig::default();
        let settings = [
            "optim.betas=[0.8, 0.9]",
            "optim.name=sgd",
            "optim.clip = 2",
            "parallel.schedule=1f1b",
            "run.out=2025",
            "data.paths=my \"é\" file.txt",
            "model.rope_scaling.factor=2.5",
            "optim.group=[{pattern='a*', frozen=true}]",
        ];
        for setting in settings {
            config.set(setting).unwrap();
        }
        assert_eq!(
            (config.optim.betas, config.optim.clip, &*config.optim.name),
            ([0.8, 0.9], 2.0, "sgd")
        );
        assert_eq!(config.run.out.as_deref(), Some(Path::new("2025")));
        assert_eq!(config.data.paths, [Path::new("my \"é\" file.txt")]);
        assert_eq!(config.optim.group, [ParamGroup::frozen("a*")]);

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_toml().unwrap()).unwrap();
        assert_eq!(RunConfig::from_file(&file).unwrap(), config);
    }

    #[test]
    fn bad_settings_name_the_key_and_a_remedy() {
        for (setting, expected) in [
            (
                "optim.warmpu=3",
                "no key `optim.warmpu`; did you mean `warmup`?",
            ),
            ("optin.lr=3", "did you mean `optim`?"),
            (
                "run.steps=-1",
                "`run.steps` is wrong: invalid value: integer `-1`, expected a whole number",
            ),
            ("optim.min_lr=nan", "`optim.min_lr` is wrong"),
            (
                "parallel.schedule=zero_bubble",
                "did you mean `zero-bubble`?",
            ),
            ("optim.lr.x=1", "no key `optim.lr.x`"),
            ("lr=1", "write section.key=value"),
        ] {
            let message = RunConfig::default().set(setting).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
