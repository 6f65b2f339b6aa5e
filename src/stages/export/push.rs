//! An export on its way to the Hub. Only a model's own files go, and none of them names a local path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::{GGUF, MODELFILE, Manifest};
use crate::files;
use crate::hub::upload::Remote;
use crate::hub::{Kind, Repository};
use crate::model::files::{COMPANIONS, INDEX, WEIGHTS};
use crate::model::peft;
use crate::progress::note;
use crate::run::recipe::Format;
use crate::stages::open::ORIGIN;

const CARD: &str = "README.md";
const SETTINGS: [&str; 4] = ["config.json", "generation_config.json", "tokenizer_config.json", peft::CONFIG];

pub struct Parcel {
    pub format: Format,
    pub manifest: Manifest,
    /// An adapter fits only the weights that it was trained on.
    pub base_revision: Option<String>,
    pub repository: Repository,
    /// The source of each name.
    files: BTreeMap<String, PathBuf>,
}

fn is_a_models(name: &str) -> bool {
    let is_shard = name
        .strip_prefix("model-")
        .and_then(|rest| rest.strip_suffix(".safetensors"))
        .is_some_and(|rest| rest.contains("-of-"));
    is_shard
        || [&[ORIGIN, WEIGHTS, INDEX, GGUF, MODELFILE][..], &SETTINGS, &COMPANIONS, &peft::FILES]
            .concat()
            .contains(&name)
}

impl Parcel {
    /// `path` is an export, or a run folder that holds one. `base` is the Hub id of a base model that
    /// the run knew as a folder.
    pub fn open(path: &Path, repository: &str, base: Option<&str>) -> Result<Self> {
        let id = |text: &str| {
            Repository::parse(Kind::Model, text)
                .with_context(|| format!("{text} is not a Hub id of the form OWNER/NAME"))
        };
        let mut places =
            [path.into(), path.join(Format::Merged.folder()), path.join(Format::Adapter.folder())]
                .into_iter();
        let folder = places.find(|folder| folder.join(ORIGIN).exists());
        let folder = folder.with_context(|| {
            format!("{} is not the folder of an export; make one with `parammute export`", path.display())
        })?;
        let named = |path: PathBuf| {
            Some((path.file_name()?.to_str().filter(|name| is_a_models(name))?.to_string(), path))
        };
        let files: BTreeMap<_, _> = files::list(&folder)?.into_iter().filter_map(named).collect();
        let kinds = [
            (peft::WEIGHTS, Format::Adapter),
            (GGUF, Format::Gguf),
            (WEIGHTS, Format::Merged),
            (INDEX, Format::Merged),
        ];
        let (_, format) = kinds
            .into_iter()
            .find(|(name, _)| files.contains_key(*name))
            .with_context(|| format!("{} has no weights; export it again", folder.display()))?;
        for path in
            files.values().filter(|path| path.extension().is_some_and(|suffix| suffix == "safetensors"))
        {
            crate::model::tensors::Tensors::open(path)?;
        }
        let mut manifest: Manifest = files::read_json(&folder.join(ORIGIN))?;
        let base = match base {
            Some(base) => Some(id(base)?),
            None if format == Format::Adapter => {
                peft::Settings::load(&folder)?.base().and_then(|name| id(&name).ok())
            }
            None => None,
        };
        let base_revision = base.as_ref().map(|base| base.revision.clone());
        manifest.base = base.map_or(manifest.base, |base| base.id);
        if !manifest.base.contains('/') {
            note(
                "The base model was a local folder, so the card cannot link to it; give its Hub id with --base",
            );
        }
        Ok(Self { format, manifest, base_revision, repository: id(repository)?, files })
    }

    /// Gives the repository's URL, and whether it is private.
    pub fn send(&self, card: &str, public: bool) -> Result<(String, bool)> {
        let (scratch, mut added) = (files::scratch_in(&std::env::temp_dir())?, self.files.clone());
        let mut replace = |name: &str, text: String| {
            added.insert(name.into(), scratch.path().join(name));
            files::write(&scratch.path().join(name), text)
        };
        replace(CARD, card.into())?;
        replace(ORIGIN, serde_json::to_string_pretty(&self.manifest)?)?;
        for (name, path) in SETTINGS.into_iter().filter_map(|name| Some((name, self.files.get(name)?))) {
            let mut settings: Map<String, Value> = files::read_json(path)?;
            settings.retain(|key, value| {
                !(value.is_string() && ["_or_path", "_file", "_dir"].iter().any(|end| key.ends_with(end)))
            });
            if name == peft::CONFIG {
                settings.insert("base_model_name_or_path".into(), self.manifest.base.clone().into());
            }
            replace(name, serde_json::to_string_pretty(&settings)?)?;
        }

        let id = &self.repository.id;
        let remote =
            Remote::open(self.repository.clone(), !public).with_context(|| format!("cannot push to {id}"))?;
        ensure!(remote.is_private || public, "{id} is already public; add --public, or give another --repo");
        ensure!(
            remote.files.iter().all(|name| name == ".gitattributes")
                || remote.files.iter().any(|name| name == ORIGIN),
            "{id} holds files that ParamMute did not put there; give a new --repo"
        );
        let stale = Vec::from_iter(
            remote.files.iter().filter(|name| is_a_models(name) && !added.contains_key(*name)),
        );
        remote
            .commit(&added, &stale, "Upload a model tuned with ParamMute")
            .with_context(|| format!("cannot push to {id}"))?;
        Ok((remote.url(), remote.is_private))
    }
}
