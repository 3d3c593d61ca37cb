//! A configuration from a TOML file and `section.key=value` settings.

use std::path::Path;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::RunConfig;
use crate::error::suggest;
use crate::{Error, Result, text};

/// Lets a list of one be written without brackets.
pub(super) fn one_or_many<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    serde_json::from_value(if value.is_array() {
        value
    } else {
        vec![value].into()
    })
    .map_err(D::Error::custom)
}

/// Lets an id be written without quotes.
pub(super) fn text_or_number<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Number(number) => Ok(Some(number.to_string())),
        other => serde_json::from_value(other).map_err(D::Error::custom),
    }
}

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

impl RunConfig {
    /// Reads a TOML file. Relative paths in it start from the working directory.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = text::read_settings(path)?;
        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let line = 1 + text
                .bytes()
                .take(error.span().map_or(0, |span| span.start))
                .filter(|&byte| byte == b'\n')
                .count();
            Error::Input(format!(
                "{}, line {line}, is not valid TOML ({}); correct it there",
                path.display(),
                error.message().trim()
            ))
        })?;
        Self::from_json(to_json(table.into()))
            .map_err(|problem| Error::Input(format!("{}: {problem}", path.display())))
    }

    /// Applies `section.key=value`, where the value is TOML or else plain text.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let parts = setting
            .split_once('=')
            .map(|(key, value)| (key.trim(), value.trim()));
        let Some((key, text)) = parts
            .filter(|(key, _)| key.split('.').count() > 1 && !key.split('.').any(str::is_empty))
        else {
            return Err(Error::Input(format!(
                "cannot set `{setting}`; write section.key=value, such as optim.clip=0.5"
            )));
        };
        let with = |value| {
            let mut config = serde_json::to_value(&*self)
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
        };
        // A folder may be called `2025` or `true`.
        let changed = match text.parse::<toml::Value>() {
            Ok(value) => {
                with(to_json(value)).or_else(|problem| with(text.into()).map_err(|_| problem))
            }
            Err(_) => with(text.into()),
        };
        *self = changed.map_err(Error::Input)?;
        Ok(())
    }

    fn from_json(config: Value) -> Result<Self, String> {
        serde_path_to_error::deserialize(config).map_err(|error| {
            let (key, problem) = (error.path(), error.inner().to_string());
            // serde lists the wrong name and then the known ones, each between backticks.
            let names: Vec<_> = problem.split('`').skip(1).step_by(2).collect();
            match names.split_first() {
                Some((wrong, known)) if problem.starts_with("unknown field") => {
                    format!(
                        "there is no key `{key}`; {}",
                        suggest(wrong, known.iter().copied())
                    )
                }
                Some((wrong, known)) if problem.starts_with("unknown variant") => {
                    format!(
                        "`{key}` cannot be `{wrong}`; {}",
                        suggest(wrong, known.iter().copied())
                    )
                }
                _ => {
                    let problem = problem
                        .replace("usize", "a whole number")
                        .replace("u64", "a whole number");
                    let problem = problem
                        .replace("u32", "a whole number")
                        .replace("u8", "a small whole number")
                        .replace("f64", "a number");
                    format!(
                        "`{key}` is wrong: {}",
                        problem.replace("expected struct ", "expected a section like ")
                    )
                }
            }
        })
    }

    /// The configuration as a TOML file.
    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|error| {
            Error::Input(format!(
                "the configuration cannot be written as TOML: {error}"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ParamGroup;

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
        settings
            .iter()
            .for_each(|setting| config.set(setting).unwrap());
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
