//! A model's tokenizer, as transformers 5 builds it.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, NormalizerWrapper, Tokenizer};

use crate::files;

pub fn is_byte_level(tokenizer: &Tokenizer) -> bool {
    matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)))
}

/// `settings` is the folder's `tokenizer_config.json`, and `config` its `config.json`.
pub fn load(folder: &Path, settings: &Value, config: &Value) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    ensure!(
        path.exists(),
        "{} is missing; load the tokenizer with transformers and save it there",
        path.display()
    );
    let mut tokenizer: Tokenizer = files::read_text(&path)?
        .parse()
        .map_err(|error| anyhow!("cannot understand {}: {error}", path.display()))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    // These classes have their own splitting, whatever tokenizer.json says.
    match settings["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast")) {
        Some("GPT2Tokenizer") => {
            tokenizer.with_pre_tokenizer(Some(
                ByteLevel::default().add_prefix_space(settings["add_prefix_space"] == true),
            ));
        }
        Some("LlamaTokenizer") if config["model_type"] != "mistral" && !is_byte_level(&tokenizer) => {
            let scheme = match () {
                _ if settings["add_prefix_space"] == false => PrependScheme::Never,
                _ if settings["legacy"] == true => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(|error| anyhow!(error))?;
        }
        _ => {}
    }
    Ok(tokenizer)
}
