//! Rows as tokens, within a length. Only a context is ever cut.

use anyhow::Result;
use rayon::prelude::*;

use super::chat::Chat;
use super::prompt::{Prompt, Role};
use super::row::Row;

/// A prompt, and the tokens that follow it up to the closing one.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Exchange<'a> {
    pub prompt: &'a [u32],
    pub response: &'a [u32],
}

impl Exchange<'_> {
    pub fn tokens(&self) -> usize {
        self.prompt.len() + self.response.len()
    }
}

/// A training row.
pub struct Example {
    /// Its place among the rows that it was made from.
    pub row: usize,
    pub with_context: Fitted,
    pub closed_book: Vec<u32>,
    pub answer: Vec<u32>,
}

impl Example {
    pub fn open(&self) -> Exchange<'_> {
        Exchange { prompt: &self.with_context.tokens, response: &self.answer }
    }

    pub fn closed(&self) -> Exchange<'_> {
        Exchange { prompt: &self.closed_book, response: &self.answer }
    }
}

pub struct Fitted {
    pub tokens: Vec<u32>,
    pub is_cut: bool,
}

/// One model's way of turning rows into tokens, shared by training, evaluation and `ask`.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    pub chat: &'a Chat,
    pub prompt: &'a Prompt,
    pub role: Role,
}

impl Encoder<'_> {
    pub fn encode(&self, question: &str, context: Option<&str>) -> Result<Vec<u32>> {
        let tokens = self.chat.prompt(self.prompt.messages(self.role, question, context))?;
        anyhow::ensure!(
            !tokens.is_empty(),
            "a prompt has no tokens at all; check the row, the prompt and the chat template"
        );
        Ok(tokens)
    }

    /// A prompt of at most `limit` tokens, or None if not even the question fits.
    /// What is kept of a long context is its start, or if need be the part around the `keep` text.
    pub fn fit(
        &self,
        question: &str,
        context: Option<&str>,
        keep: Option<&str>,
        limit: usize,
    ) -> Result<Option<Fitted>> {
        let mut tokens = self.encode(question, context)?;
        let Some(context) = context.filter(|_| tokens.len() > limit) else {
            return Ok((tokens.len() <= limit).then_some(Fitted { tokens, is_cut: false }));
        };
        let starts = self.chat.token_starts(context)?;
        let kept = keep.and_then(|text| find(context, text)).map_or(0..0, |bytes| {
            starts.partition_point(|&start| start <= bytes.start).saturating_sub(1)
                ..starts.partition_point(|&start| start < bytes.end)
        });
        let mut width = starts.len();
        while tokens.len() > limit {
            width = width.saturating_sub(tokens.len() - limit);
            if width < kept.len().max(1) {
                return Ok(None);
            }
            let centred = kept.start.saturating_sub((width - kept.len()) / 2).min(starts.len() - width);
            let first = if kept.end + width / 8 <= width { 0 } else { centred };
            let end = starts.get(first + width).copied().unwrap_or(context.len());
            tokens = self.encode(question, Some(&context[starts[first]..end]))?;
        }
        Ok(Some(Fitted { tokens, is_cut: true }))
    }

    /// An answer in the tokens that `context` has it in. Most tokenizers join a word to the space before it,
    /// and without that space a model must spell the word anew instead of copying it.
    fn quote(&self, answer: &str, context: &str) -> Result<Vec<u32>> {
        let spaced = format!(" {}", answer.trim_start());
        let tokens = self.chat.answer(&spaced)?;
        let is_joined = !self.chat.spelling(&tokens[..1])?.trim().is_empty();
        if is_joined && context.contains(&spaced) { Ok(tokens) } else { self.chat.answer(answer) }
    }

    /// The rows that have an answer and fit in `limit` tokens with it.
    pub fn examples(&self, rows: &[Row], limit: usize) -> Result<Vec<Example>> {
        let example = |(index, row): (usize, &Row)| {
            let Some(target) = row.answers.iter().find(|answer| !answer.trim().is_empty()) else {
                return Ok(None);
            };
            let answer = if self.prompt.quote {
                self.quote(target, &row.context)?
            } else {
                self.chat.answer(target)?
            };
            let closed_book = self.encode(&row.question, None)?;
            let fitted = self.fit(
                &row.question,
                Some(&row.context),
                Some(target),
                limit.saturating_sub(answer.len()),
            )?;
            Ok(fitted.map(|with_context| Example { row: index, with_context, closed_book, answer }))
        };
        rows.par_iter().enumerate().map(example).filter_map(Result::transpose).collect()
    }
}

/// Where `text` first stands in `context`, in any letter case, and as whole words if it ever does.
pub(super) fn find(context: &str, text: &str) -> Option<std::ops::Range<usize>> {
    let text = regex::escape(text.trim());
    let search = |pattern: String| Some(regex::Regex::new(&pattern).ok()?.find(context)?.range());
    search(format!(r"(?i)\b{{start-half}}{text}\b{{end-half}}")).or_else(|| search(format!("(?i){text}")))
}
