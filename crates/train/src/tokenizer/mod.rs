//! Text to token ids and back.

mod chat;
mod special;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use ashloom_core::Model;
use ashloom_store::Location;
use serde_json::{Map, Value, json};

pub(crate) use chat::ChatTemplate;

use crate::hub::{HubName, Wanted};
use crate::{Error, Result, text};

/// Small files by name, kept as they came.
pub(crate) type Files = BTreeMap<String, Arc<[u8]>>;

/// Those of `names` that `folder` has.
pub(crate) fn read_files<'a>(
    folder: &Location,
    names: impl IntoIterator<Item = &'a str>,
) -> Result<Files> {
    let present = folder.list()?;
    let read = |name: &str| {
        Ok((
            name.to_owned(),
            folder.join(name).read(Tokenizer::LARGEST_FILE)?.into(),
        ))
    };
    names
        .into_iter()
        .filter(|name| present.iter().any(|present| present == name))
        .map(read)
        .collect()
}

/// Turns text into token ids and back.
#[derive(Clone)]
pub struct Tokenizer(Option<Arc<FromFiles>>);

struct FromFiles {
    files: Files,
    origin: String,
    /// Where on the hub it was named to come from.
    pinned: Option<HubName>,
    /// Parsed at its first use, since it can take more memory than all the rest of a conversion.
    parsed: OnceLock<Result<tokenizers::Tokenizer, String>>,
}

impl Tokenizer {
    pub(crate) const BYTES: &str = "bytes";
    /// The one file that is read, and then those that travel with it for other programs.
    pub(crate) const FILE_NAMES: [&str; 9] = [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "tokenizer.model",
        "chat_template.jinja",
        "chat_template.json",
    ];
    const LARGEST_FILE: u64 = 256 << 20;

    /// One token per byte of UTF-8.
    pub fn bytes() -> Self {
        Self(None)
    }

    /// Reads a Hugging Face `tokenizer.json`, or the one in a folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), None)
    }

    fn read(path: &Path, pinned: Option<HubName>) -> Result<Self> {
        let name = Self::FILE_NAMES[0];
        let path = &if path.is_dir() {
            path.join(name)
        } else {
            path.to_owned()
        };
        let beside = path.parent().filter(|_| path.ends_with(name));
        let mut files = beside
            .map(|folder| read_files(&folder.into(), Self::FILE_NAMES[1..].iter().copied()))
            .transpose()?
            .unwrap_or_default();
        files.insert(
            name.to_owned(),
            text::read(
                path,
                Self::LARGEST_FILE,
                "check that it is a tokenizer.json",
            )?
            .into_bytes()
            .into(),
        );
        let tokenizer = Self::of_files(files, path.display().to_string(), pinned);
        tokenizer.parsed()?;
        Ok(tokenizer)
    }

    /// `bytes`, a path, or a name on the Hugging Face Hub such as `openai-community/gpt2`.
    pub fn named(name: &str) -> Result<Self> {
        match (name, HubName::unless_local(name)) {
            (Self::BYTES, _) => Ok(Self::bytes()),
            (_, Some(name)) => name
                .fetch(Wanted::Tokenizer)
                .and_then(|found| Self::read(&found.folder, Some(found.pinned))),
            (path, _) if Path::new(path).exists() => Self::from_file(path),
            _ => Err(Error::Input(format!(
                "there is no tokenizer `{name}`; give `bytes`, the path of a tokenizer.json, or a name on the hub such \
                 as openai-community/gpt2"
            ))),
        }
    }

    pub(crate) fn pinned(&self) -> Option<&HubName> {
        self.0.as_ref()?.pinned.as_ref()
    }

    /// The tokenizer among a model's files, if there is one.
    pub(crate) fn among(files: &Files, folder: &Location) -> Option<Self> {
        let name = Self::FILE_NAMES[0];
        let own = files
            .iter()
            .filter(|(name, _)| Self::FILE_NAMES.contains(&name.as_str()))
            .map(|(name, bytes)| (name.clone(), bytes.clone()));
        files
            .contains_key(name)
            .then(|| Self::of_files(own.collect(), folder.join(name).to_string(), None))
    }

    fn of_files(files: Files, origin: String, pinned: Option<HubName>) -> Self {
        Self(Some(Arc::new(FromFiles {
            files,
            origin,
            pinned,
            parsed: OnceLock::new(),
        })))
    }

    /// `None` for bytes.
    fn parsed(&self) -> Result<Option<&tokenizers::Tokenizer>> {
        let Some(FromFiles {
            files,
            origin,
            parsed,
            ..
        }) = self.0.as_deref()
        else {
            return Ok(None);
        };
        let parse = || {
            let json = text::decode(files[Self::FILE_NAMES[0]].to_vec(), origin)?;
            let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
            // A file may ask to cut or pad each text, which would silently lose most of a corpus.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok::<_, tokenizers::Error>(tokenizer)
        };
        let parsed = parsed
            .get_or_init(|| parse().map_err(|error| error.to_string()))
            .as_ref();
        parsed.map(Some).map_err(|error| {
            Error::Input(format!(
                "{origin} is no tokenizer ({error}); give a Hugging Face tokenizer.json"
            ))
        })
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = self.parsed()? else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        Ok(tokenizer
            .encode_fast(text, false)
            .map_err(cannot_encode)?
            .get_ids()
            .to_vec())
    }

    /// [`Tokenizer::encode`], with the bytes of `text` that each token stands for.
    pub(crate) fn encode_with_spans(&self, text: &str) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let Some(tokenizer) = self.parsed()? else {
            return Ok((
                self.encode(text)?,
                (0..text.len()).map(|at| at..at + 1).collect(),
            ));
        };
        let encoding = tokenizer.encode(text, false).map_err(cannot_encode)?;
        Ok((
            encoding.get_ids().to_vec(),
            encoding
                .get_offsets()
                .iter()
                .map(|&(start, end)| start..end)
                .collect(),
        ))
    }

    /// The text of `ids`. Bytes that form no character become U+FFFD, and unknown ids are left out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match self.parsed()? {
            Some(tokenizer) => tokenizer
                .decode(ids, false)
                .map_err(|error| Error::Input(format!("the tokenizer cannot decode: {error}"))),
            None => Ok(String::from_utf8_lossy(
                &ids.iter()
                    .filter_map(|&id| u8::try_from(id).ok())
                    .collect::<Vec<_>>(),
            )
            .into_owned()),
        }
    }

    /// One more than the largest id.
    pub fn vocab_size(&self) -> Result<usize> {
        Ok(self.parsed()?.map_or(256, |tokenizer| {
            tokenizer
                .get_vocab(true)
                .into_values()
                .max()
                .map_or(0, |id| id as usize + 1)
        }))
    }

    pub(crate) fn is_bytes(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn files(&self) -> Files {
        self.0
            .as_ref()
            .map(|own| own.files.clone())
            .unwrap_or_default()
    }

    /// What transformers needs, besides [`Tokenizer::files`], to load a tokenizer that gives the same ids.
    pub(crate) fn files_for_export(&self) -> Files {
        let own = self.files();
        // Without it transformers would take the model type's usual tokenizer, with special tokens that this one lacks.
        let settings = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
        let files = [
            self.is_bytes().then(bytes_as_json),
            (own.len() <= 1).then_some(settings),
        ];
        Self::FILE_NAMES
            .into_iter()
            .zip(files)
            .filter_map(|(name, json)| {
                Some((name.to_owned(), json?.to_string().into_bytes().into()))
            })
            .collect()
    }

    pub(crate) fn check_fits(&self, model: &Model) -> Result<()> {
        let (own, of_model) = (self.vocab_size()?, model.vocab_size());
        if own <= of_model {
            return Ok(());
        }
        Err(Error::Input(format!(
            "the tokenizer has {own} ids and the model only {of_model}; use the model's own tokenizer, \
             or for fresh weights add --set model.vocab_size={own}"
        )))
    }
}

fn cannot_encode(error: tokenizers::Error) -> Error {
    Error::Input(format!(
        "the tokenizer cannot encode the text ({error}); use one with a token for unknown words"
    ))
}

/// Byte-level BPE with no merges. It spells a printable byte as itself, and the others as the characters from U+0100 on.
fn bytes_as_json() -> Value {
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| {
        if matches!(byte, 33..=126 | 161..=172 | 174..) {
            Some(char::from(byte))
        } else {
            stand_ins.next()
        }
    };
    let vocab: Map<_, _> = (0..=u8::MAX)
        .filter_map(|byte| Some((spell(byte)?.to_string(), byte.into())))
        .collect();
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": {"type": "BPE", "vocab": vocab, "merges": []}})
}

#[test]
fn the_exported_byte_tokenizer_gives_bytes() {
    let exported =
        Tokenizer::among(&Tokenizer::bytes().files_for_export(), &"exported".into()).unwrap();
    let text: String = ('\0'..'\u{900}').chain(['🦀']).collect();
    assert_eq!(
        exported.encode(&text).unwrap(),
        Tokenizer::bytes().encode(&text).unwrap()
    );
    assert_eq!(
        exported.decode(&exported.encode(&text).unwrap()).unwrap(),
        text
    );
}
