//! The files of a base model, in a folder or on the Hub.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::config::Config;
use super::location::Location;
use super::tensors::Tensors;
use crate::data::chat::Chat;
use crate::files;

pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// All that stock tools read besides the weights and `config.json`.
pub const COMPANIONS: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

pub struct ModelFiles {
    pub location: Location,
    pub config: Config,
    pub chat: Chat,
    shards: Vec<String>,
}

impl ModelFiles {
    /// Reads all but the weights, which may be a long download.
    pub fn open(location: Location) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let name = &location.name;
        ensure!(
            location.has("config.json"),
            "{name} has no config.json, so it is not a model. To train on from a run, give its merged/ as `model`, or its adapter/ as `lora.init`"
        );
        let folder = location.fetch(&[&["config.json", INDEX], &COMPANIONS[..]].concat())?;
        let config = Config::load(folder)?;
        let index =
            files::read_json_if_present::<Index>(&folder.join(INDEX))?.filter(|_| !location.has(WEIGHTS));
        let shards =
            index.map_or(vec![WEIGHTS.into()], |index| index.weight_map.into_values().unique().collect());
        Ok(Self { chat: Chat::load(folder, config.vocabulary)?, config, location, shards })
    }

    pub fn needs_download(&self) -> bool {
        self.location.snapshot.iter().any(|snapshot| !snapshot.missing(&self.shards).is_empty())
    }

    pub fn weights(&self) -> Result<Tensors> {
        Tensors::open_all(&self.location.folder, &self.weight_files()?)
    }

    /// Of the config and the weights.
    pub fn fingerprint(&self) -> Result<String> {
        files::fingerprint(&[vec![self.location.folder.join("config.json")], self.weight_files()?].concat())
    }

    fn weight_files(&self) -> Result<Vec<PathBuf>> {
        ensure!(
            self.location.has(WEIGHTS) || self.location.has(INDEX),
            "{} has no {WEIGHTS}; load the model with transformers, and `save_pretrained` it as safetensors",
            self.location.name
        );
        let folder = self.location.fetch(&self.shards)?;
        Ok(self.shards.iter().map(|shard| folder.join(shard)).collect())
    }
}
