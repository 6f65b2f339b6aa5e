//! Models at work on a device. One is loaded only if some result of it is not yet in a cache.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use serde::{Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::Xxh3;

use super::open::Model;
use crate::data::example::Exchange;
use crate::kernels::{Engine, Kernels};
use crate::model::decoder::Decoder;
use crate::model::files::ModelFiles;
use crate::model::generate::Generation;
use crate::model::muting::Muting;
use crate::model::responses;
use crate::model::rule::Rule;
use crate::progress::note;
use crate::{files, team};

pub struct Workshop<B: Kernels> {
    pub engine: Engine<B>,
    fingerprints: RefCell<HashMap<PathBuf, String>>,
    /// Whether to keep the last base model loaded. Otherwise each stage holds only the weights that it reads.
    keeps_base: bool,
    kept: RefCell<Option<(PathBuf, Decoder<B>)>>,
}

impl<B: Kernels> Workshop<B> {
    pub fn new(engine: Engine<B>) -> Self {
        Self { engine, fingerprints: Default::default(), keeps_base: false, kept: None.into() }
    }

    /// For many variants of one model.
    pub fn keeping_base(engine: Engine<B>) -> Self {
        Self { keeps_base: true, ..Self::new(engine) }
    }

    pub fn fingerprint(&self, base: &ModelFiles) -> Result<String> {
        let (mut known, folder) = (self.fingerprints.borrow_mut(), &base.location.folder);
        if !known.contains_key(folder) {
            known.insert(folder.clone(), base.fingerprint()?);
        }
        Ok(known[folder].clone())
    }

    /// The model with its muting, but without its adapter.
    pub fn frozen(&self, model: &Model) -> Result<Decoder<B>> {
        let (load, folder) = (
            |muting| Decoder::load(&model.base.config, model.weights()?, muting, &self.engine),
            &model.base.location.folder,
        );
        let mut kept = self.kept.borrow_mut();
        kept.take_if(|(own, _)| own != folder || model.mask.is_some());
        if !self.keeps_base || model.mask.is_some() {
            return load(&model.muting);
        }
        let whole = Muting::default();
        if kept.is_none() {
            note(format!("Loading {}", model.base.location.name));
            *kept = Some((folder.clone(), load(&whole)?));
        }
        Ok(kept.as_ref().expect("just loaded").1.muted(&model.muting))
    }

    pub fn decoder(&self, model: &Model) -> Result<Decoder<B>> {
        Ok(self.frozen(model)?.adapted(&model.adapter.to(&self.engine.device)).for_inference())
    }

    pub fn respondent<'a>(&'a self, model: &'a Model, cache: Option<&'a Path>) -> Respondent<'a, B> {
        Respondent { model, workshop: self, cache, decoder: OnceCell::new() }
    }
}

pub struct Respondent<'a, B: Kernels> {
    pub model: &'a Model,
    workshop: &'a Workshop<B>,
    cache: Option<&'a Path>,
    decoder: OnceCell<Decoder<B>>,
}

impl<B: Kernels> Respondent<'_, B> {
    pub fn decoder(&self) -> Result<&Decoder<B>> {
        if self.decoder.get().is_none() {
            drop(self.decoder.set(self.workshop.decoder(self.model)?));
        }
        Ok(self.decoder.get().expect("just loaded"))
    }

    /// The result of `work`, which must depend on nothing but the model and `inputs`.
    pub fn remember<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        inputs: impl Serialize,
        work: impl FnOnce(&Decoder<B>) -> Result<T>,
    ) -> Result<T> {
        let Some(cache) = self.cache else { return work(self.decoder()?) };
        let (Model { base, muting, origin, .. }, mut key) = (self.model, Xxh3::new());
        let tuning = (!self.model.is_base()).then_some((muting, &origin.checkpoint));
        let model = (
            env!("CARGO_PKG_VERSION"),
            self.workshop.fingerprint(base)?,
            self.workshop.engine.precision,
            tuning,
        );
        serde_json::to_writer(std::io::BufWriter::new(&mut key), &(model, inputs))?;
        let path = cache.join(format!("{kind}-{:032x}.json", key.digest128()));
        // All must take the same way, also where a shared file system is slow to show a new file.
        let known = files::read_json(&path).ok();
        if team::total(known.is_none().into()) == 0.0 {
            return Ok(known.expect("no process lacks it"));
        }
        let result = work(self.decoder()?)?;
        team::lead(|| files::write(&path, serde_json::to_vec(&result)?)).map(|()| result)
    }

    pub fn tokens(
        &self,
        prompts: &[impl AsRef<[u32]>],
        rule: &Rule,
        max_new_tokens: usize,
        task: &str,
    ) -> Result<Vec<Vec<u32>>> {
        if prompts.is_empty() {
            return Ok(Vec::new());
        }
        let (generation, prompts) = (
            Generation { max_new_tokens, stops: &self.model.base.chat.stops, rule },
            prompts.iter().map(AsRef::as_ref).collect_vec(),
        );
        self.remember("answers", (&generation, &prompts), |decoder| generation.run(decoder, &prompts, task))
    }

    pub fn answers(
        &self,
        prompts: &[impl AsRef<[u32]>],
        rule: &Rule,
        max_new_tokens: usize,
        task: &str,
    ) -> Result<Vec<String>> {
        self.tokens(prompts, rule, max_new_tokens, task)?
            .iter()
            .map(|tokens| self.model.base.chat.text(tokens))
            .collect()
    }

    /// Each response's mean NLL.
    pub fn nll(&self, exchanges: &[Exchange], task: &str) -> Result<Vec<f64>> {
        self.remember("nll", exchanges, |decoder| responses::nll(decoder, exchanges, task))
    }
}
