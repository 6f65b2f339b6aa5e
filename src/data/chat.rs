//! A model's tokenizer with its chat template: from messages to tokens and back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;
use tokenizers::Tokenizer;

use super::prompt::Message;
use super::template::{Template, Time};
use super::tokenizer;
use crate::files;

/// A Unicode noncharacter. Text is tokenised in separate pieces wherever this stands.
const SEAM: char = '\u{fdd0}';

pub struct Chat {
    pub tokenizer: Tokenizer,
    /// `bos_token` and its kind.
    pub named: BTreeMap<String, String>,
    source: Option<String>,
    vocabulary: usize,
    template: Option<Template>,
    /// The spellings of the tokens that give a prompt its structure.
    controls: aho_corasick::AhoCorasick,
    /// The token that ends an answer.
    pub closing: u32,
    /// Every token that ends generation.
    pub stops: Vec<u32>,
}

impl Chat {
    /// `vocabulary` is the number of tokens that the model has embeddings for.
    pub fn load(folder: &Path, vocabulary: usize) -> Result<Self> {
        let json = |name| anyhow::Ok(files::read_json_if_present(&folder.join(name))?.unwrap_or(Value::Null));
        let (settings, config) = (json("tokenizer_config.json")?, json("config.json")?);
        let tokenizer = tokenizer::load(folder, &settings, &config)?;
        let named = named_tokens(&[&json("special_tokens_map.json")?, &settings]);
        let unusable = || format!("cannot use the chat template in {}", folder.display());
        let source = template_source(folder, &settings)?;
        let template = source.as_ref().map(|source| Template::new(source, &named));
        let template = template.transpose().with_context(unusable)?;

        // Some models do not flag tags such as <think> as special.
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let controls = added
            .filter(|token| token.special || token.content.starts_with('<') && token.content.ends_with('>'));
        let controls = aho_corasick::AhoCorasick::new(controls.map(|token| token.content))?;

        let mut stops = Vec::from_iter(named.get("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        for config in [json("generation_config.json")?, config] {
            let ids = &config["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            stops.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let mut chat = Self { tokenizer, named, source, vocabulary, template, controls, closing: 0, stops };
        let Some(closing) =
            chat.closing_of_template().with_context(unusable)?.or(chat.stops.first().copied())
        else {
            bail!("{} names no end token; set `eos_token` in its tokenizer_config.json", folder.display());
        };
        chat.closing = closing;
        chat.stops.push(closing);
        Ok(chat)
    }

    /// Some templates put the date in every prompt.
    pub fn set_time(&mut self, now: Time) {
        self.template.iter_mut().for_each(|template| template.set_time(now));
    }

    /// The chat template for an export, in which thinking is off unless it is asked for.
    pub fn exported_template(&self) -> Option<String> {
        const NO_THINKING: &str = "{%- set enable_thinking = enable_thinking | default(false) %}\n";
        let with_default = |source: &String| {
            if source.contains("enable_thinking") && !source.starts_with(NO_THINKING) {
                format!("{NO_THINKING}{source}")
            } else {
                source.clone()
            }
        };
        self.source.as_ref().map(with_default)
    }

    /// The first control token that the template puts after an answer.
    fn closing_of_template(&self) -> Result<Option<u32>> {
        let Some(template) = &self.template else { return Ok(None) };
        let turns = [("user", "?".into()), ("assistant", SEAM.into())]
            .map(|(role, content)| Message { role, content });
        let text = template.render(&turns, false)?;
        let after = text.rsplit_once(SEAM).map_or("", |(_, after)| after.trim_start());
        let control = self.controls.find(after).filter(|found| found.start() == 0);
        Ok(control.and_then(|found| self.tokenizer.token_to_id(&after[found.range()])))
    }

    /// Breaks up every control token that `text` spells, so that it is tokenised as plain text.
    fn defuse(&self, text: &str) -> String {
        let starts: std::collections::BTreeSet<usize> =
            self.controls.find_overlapping_iter(text).map(|found| found.start()).collect();
        text.char_indices()
            .flat_map(|(at, c)| [Some(c), starts.contains(&at).then_some(SEAM)])
            .flatten()
            .collect()
    }

    fn encode(&self, text: &str, add_start: bool) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for (index, piece) in text.split(SEAM).enumerate() {
            let encoding =
                self.tokenizer.encode_fast(piece, add_start && index == 0).map_err(|error| anyhow!(error))?;
            ids.extend(encoding.get_ids());
        }
        self.known(ids)
    }

    fn known(&self, ids: Vec<u32>) -> Result<Vec<u32>> {
        match ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            Some(id) => bail!(
                "the tokenizer gives token {id}, but vocab_size is {}; use the model's own tokenizer",
                self.vocabulary
            ),
            None => Ok(ids),
        }
    }

    /// The tokens that the model answers after. Without a template they are the bare text.
    pub fn prompt(&self, mut messages: Vec<Message>) -> Result<Vec<u32>> {
        messages.iter_mut().for_each(|message| message.content = self.defuse(&message.content));
        self.encode(&self.render(&messages)?, self.template.is_none())
    }

    /// The text of a prompt.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        match &self.template {
            Some(template) => {
                template.render(messages, true).context("the model's chat template refuses this prompt")
            }
            None => Ok(itertools::join(messages.iter().map(|message| &message.content), "\n\n")),
        }
    }

    /// A text outside any chat, after the start token if the tokenizer adds one.
    pub fn plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(&self.defuse(text), true)
    }

    /// The tokens of [`plain`](Self::plain), each with its bytes in `text`.
    pub fn plain_with_places(&self, text: &str) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let (mut ids, mut places, mut start) = (Vec::new(), Vec::new(), 0);
        for piece in self.defuse(&text.replace(SEAM, "\u{fffd}")).split(SEAM) {
            let encoding = self.tokenizer.encode(piece, start == 0).map_err(|error| anyhow!(error))?;
            ids.extend(encoding.get_ids());
            places.extend(encoding.get_offsets().iter().map(|(from, to)| start + from..start + to));
            start += piece.len();
        }
        Ok((self.known(ids)?, places))
    }

    /// Generated tokens with the closing one, unless they were cut off at `limit`.
    pub fn closed(&self, mut tokens: Vec<u32>, limit: usize) -> Vec<u32> {
        tokens.extend((tokens.len() < limit).then_some(self.closing));
        tokens
    }

    /// An answer's tokens and the closing token.
    pub fn answer(&self, text: &str) -> Result<Vec<u32>> {
        self.known([self.encode(&self.defuse(text), false)?, vec![self.closing]].concat())
    }

    /// The byte at which each token of `text` starts.
    pub fn token_starts(&self, text: &str) -> Result<Vec<usize>> {
        let encoding = self.tokenizer.encode(text, false).map_err(|error| anyhow!(error))?;
        Ok(encoding.get_offsets().iter().map(|&(start, _)| text.floor_char_boundary(start)).collect())
    }

    /// What a person reads of generated tokens.
    pub fn text(&self, ids: &[u32]) -> Result<String> {
        Ok(self.tokenizer.decode(ids, true).map_err(|error| anyhow!(error))?.trim().into())
    }

    /// Exactly what the model reads.
    pub fn spelling(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, false).map_err(|error| anyhow!(error))
    }
}

/// `bos_token` and its kind; a later file overrides an earlier one.
fn named_tokens(files: &[&Value]) -> BTreeMap<String, String> {
    let entries = files
        .iter()
        .filter_map(|file| file.as_object())
        .flatten()
        .filter(|(name, _)| name.ends_with("_token"));
    entries
        .filter_map(|(name, token)| {
            Some((name.clone(), token.as_str().or(token["content"].as_str())?.into()))
        })
        .collect()
}

fn template_source(folder: &Path, settings: &Value) -> Result<Option<String>> {
    let file = folder.join("chat_template.jinja");
    if file.exists() {
        return files::read_text(&file).map(Some);
    }
    let template = &settings["chat_template"];
    let default = template.as_array().and_then(|named| named.iter().find(|entry| entry["name"] == "default"));
    Ok(default.map_or(template, |entry| &entry["template"]).as_str().map(Into::into))
}
