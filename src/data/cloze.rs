//! A fact as tokens. Its spans are found by their bytes, so they hold for any tokenizer.

use std::ops::Range;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;

use super::chat::Chat;
use super::facts::{Fact, mentions};

#[derive(Clone, Serialize)]
pub struct Cloze {
    pub text: String,
    pub tokens: Vec<u32>,
    /// The attribute's first token, which follows `tokens`.
    pub target: u32,
    /// The attribute's further tokens.
    #[serde(skip)]
    pub rest: Vec<u32>,
    /// In the prompt.
    pub subject: Range<usize>,
    /// These two are empty without a context.
    pub context: Range<usize>,
    pub attribute: Range<usize>,
}

impl Cloze {
    /// The bare text of any context, then of the prompt on a new line, which `attribute` completes.
    pub fn new(chat: &Chat, fact: &Fact, context: Option<&str>, attribute: &str) -> Result<Self> {
        let text = context.into_iter().chain([&*fact.prompt]).join("\n");
        let (mut tokens, places) = chat.plain_with_places(&format!("{text} {attribute}"))?;
        let span = |bytes: Range<usize>| {
            let touched =
                places.iter().positions(|place| place.start.max(bytes.start) < place.end.min(bytes.end));
            touched.minmax().into_option().map_or(0..0, |(first, last)| first..last + 1)
        };
        let (prompt, context) = (text.len() - fact.prompt.len(), context.unwrap_or_default());
        let (subject, answer) =
            (span(prompt + fact.subject.start..prompt + fact.subject.end), span(text.len() + 1..usize::MAX));
        let is_whole = !subject.is_empty() && !answer.is_empty() && subject.end <= answer.start;
        let target = *tokens.get(answer.start).filter(|_| is_whole).with_context(|| {
            format!("this model has no tokens for the subject or the attribute of \"{}\"", fact.prompt)
        })?;
        let rest = tokens[answer.start + 1..answer.end].to_vec();
        tokens.truncate(answer.start);
        let attribute = mentions(context, attribute).next().map_or(0..0, span);
        Ok(Self { tokens, target, rest, subject, context: span(0..context.len()), attribute, text })
    }

    /// Those that it has, by name.
    pub fn spans(&self) -> impl Iterator<Item = (&'static str, Range<usize>)> {
        [("subject", self.subject.clone()), ("attribute", self.attribute.clone())]
            .into_iter()
            .filter(|(_, span)| !span.is_empty())
    }
}
