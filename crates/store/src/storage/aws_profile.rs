//! The keys, region and endpoint that the AWS command line keeps in `~/.aws`.

use std::env;
use std::io::{Error, ErrorKind, Result};
use std::path::PathBuf;

use ini::{Ini, ParseOption};

/// Each key of a profile that is used, and the name of its setting in `object_store`.
const CREDENTIALS: [(&str, &str); 3] = [
    ("aws_access_key_id", "aws_access_key_id"),
    ("aws_secret_access_key", "aws_secret_access_key"),
    ("aws_session_token", "aws_session_token"),
];
const PLACE: [(&str, &str); 2] = [("region", "aws_region"), ("endpoint_url", "aws_endpoint")];

/// The settings of the profile that `AWS_PROFILE` names, or else of the default one. Keys are left
/// out unless `needs_keys`, because keys from two places cannot be mixed.
pub(super) fn settings(needs_keys: bool) -> Result<Vec<(&'static str, String)>> {
    let stated = env::var("AWS_PROFILE").ok().filter(|name| !name.is_empty());
    let name = stated.as_deref().unwrap_or("default");
    let credentials = read("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
    let config = read("AWS_CONFIG_FILE", "config")?;

    let sections = [
        credentials.section(Some(name)),
        config.section(Some(format!("profile {name}"))),
        config.section(Some(name)),
    ];
    let value_of = |key| {
        sections
            .iter()
            .flatten()
            .find_map(|section| section.get(key))
    };

    // Without this error the client would go on to ask a cloud's metadata service.
    if stated.is_some() && needs_keys && value_of("aws_access_key_id").is_none() {
        return Err(Error::other(format!(
            "the profile `{name}` has no keys in ~/.aws; for one that signs in or takes a role, first \
             run eval \"$(aws configure export-credentials --format env)\""
        )));
    }

    let credentials = CREDENTIALS.into_iter().filter(|_| needs_keys);
    let found = credentials
        .chain(PLACE)
        .filter_map(|(key, setting)| Some((setting, value_of(key)?.to_owned())));
    Ok(found.collect())
}

/// The file that `variable` names, or else `~/.aws/NAME`. One that is absent is empty.
fn read(variable: &str, name: &str) -> Result<Ini> {
    let usual = || Some(env::home_dir()?.join(".aws").join(name));
    let Some(path) = env::var_os(variable).map(PathBuf::from).or_else(usual) else {
        return Ok(Ini::new());
    };
    let as_written = ParseOption {
        enabled_quote: false,
        enabled_escape: false,
        ..ParseOption::default()
    };
    match Ini::load_from_file_opt(&path, as_written) {
        Ok(ini) => Ok(ini),
        Err(ini::Error::Io(error))
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::PermissionDenied
            ) =>
        {
            Ok(Ini::new())
        }
        Err(error) => Err(Error::other(format!(
            "cannot read {}: {error}",
            path.display()
        ))),
    }
}
