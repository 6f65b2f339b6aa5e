//! The files of a base model, in a folder or on the Hub.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::config::Config;
use super::tensors::Tensors;
use crate::data::chat::Chat;
use crate::{files, hub};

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
    /// A Hub id, or the absolute path of a folder.
    pub name: String,
    pub folder: PathBuf,
    pub config: Config,
    pub chat: Chat,
}

impl ModelFiles {
    /// Reads all but the weights, which may be a long download. A cached model needs no network.
    pub fn open(name: &str) -> Result<Self> {
        let (name, folder) = if Path::new(name).is_dir() {
            let folder = std::fs::canonicalize(name)?;
            ensure!(
                folder.join("config.json").exists(),
                "{name} has no config.json, so it is not a model. To train on from a run, give its merged/ as `model`, or its adapter/ as `lora.init`"
            );
            (folder.display().to_string(), folder)
        } else {
            ensure!(
                hub::is_id(name),
                "the model {name} is neither a folder nor a Hub id of the form owner/name"
            );
            let is_whole = |folder: &PathBuf| folder.join("tokenizer.json").exists() && has_weights(folder);
            let download = || {
                hub::download(hub::Kind::Model, name, &[&["config.json", INDEX], &COMPANIONS[..]].concat())
            };
            let folder = hub::cached(hub::Kind::Model, name).filter(is_whole).map_or_else(download, Ok);
            (
                name.into(),
                folder.with_context(|| format!("there is no folder {name}, so it was taken as a Hub id"))?,
            )
        };
        let config = Config::load(&folder)?;
        Ok(Self { chat: Chat::load(&folder, config.vocabulary)?, config, name, folder })
    }

    pub fn needs_download(&self) -> bool {
        hub::is_id(&self.name) && !has_weights(&self.folder)
    }

    pub fn weights(&self) -> Result<Tensors> {
        Tensors::open_all(&self.folder, &self.weight_files()?)
    }

    /// Of the config and the weights.
    pub fn fingerprint(&self) -> Result<String> {
        files::fingerprint(&[vec![self.folder.join("config.json")], self.weight_files()?].concat())
    }

    fn weight_files(&self) -> Result<Vec<PathBuf>> {
        let mut folder = self.folder.clone();
        if self.needs_download() {
            let shards = shards(&folder)?;
            folder = hub::download(
                hub::Kind::Model,
                &self.name,
                &shards.iter().map(String::as_str).collect_vec(),
            )?;
        }
        ensure!(
            folder.join(WEIGHTS).exists() || folder.join(INDEX).exists(),
            "{} has no {WEIGHTS}; save the model as safetensors",
            self.name
        );
        Ok(shards(&folder)?.iter().map(|shard| folder.join(shard)).collect())
    }
}

fn shards(folder: &Path) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index =
        files::read_json_if_present::<Index>(&folder.join(INDEX))?.filter(|_| !folder.join(WEIGHTS).exists());
    Ok(index.map_or(vec![WEIGHTS.into()], |index| index.weight_map.into_values().unique().collect()))
}

fn has_weights(folder: &Path) -> bool {
    shards(folder).is_ok_and(|shards| shards.iter().all(|shard| folder.join(shard).exists()))
}
