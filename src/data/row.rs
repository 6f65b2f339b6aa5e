//! A row of data, and the layouts that it is read from.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct Row {
    pub question: String,
    pub context: String,
    /// The gold answer and its aliases. The first is the training target.
    pub answers: Vec<String>,
    /// The answer from the model's memory, and its aliases.
    pub memory: Vec<String>,
    pub label: Option<Label>,
    /// The row as its file has it.
    pub fields: Map<String, Value>,
}

/// A model's response to a row, and whether that was faithful to the context.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    pub response: String,
    pub is_faithful: bool,
}

/// What a row must bring, besides its answers.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Prompt,
    Prediction,
}

impl Row {
    pub fn new(fields: Map<String, Value>, needs: Needs) -> Result<Self> {
        let read = Fields(&fields);
        let mut row = if read.get("cf_answer").and(read.get("cf_context")).is_some() {
            read.confiqa()?
        } else if read.get("rag_input").and(read.get("raw_input")).is_some() {
            read.ready_made()?
        } else {
            read.native(needs)?
        };
        ensure!(!row.answers.is_empty(), "it has no answer; give it `answers` (a list) or `answer`");
        if needs == Needs::Prediction {
            read.text("prediction")?;
        }
        row.label = read.label()?;
        Ok(Self { fields, ..row })
    }

    pub fn prediction(&self) -> Option<String> {
        self.fields.get("prediction").and_then(as_text)
    }
}

fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

struct Fields<'a>(&'a Map<String, Value>);

impl Fields<'_> {
    fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    fn text(&self, name: &str) -> Result<String> {
        let Some(value) = self.get(name) else {
            let present = self.0.keys().filter(|key| self.get(key).is_some());
            bail!("the field `{name}` is missing; this row has: {}", present.format(", "));
        };
        as_text(value).with_context(|| format!("the field `{name}` must be text"))
    }

    fn prompt_text(&self, name: &str, needs: Needs) -> Result<String> {
        self.text(name).or_else(|error| if needs == Needs::Prompt { Err(error) } else { Ok(String::new()) })
    }

    /// The texts of these fields, each of which may be absent, one text or a list.
    fn texts(&self, names: &[&str]) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        for name in names {
            let values = match self.get(name) {
                Some(Value::Array(values)) => values.as_slice(),
                value => value.map(std::slice::from_ref).unwrap_or_default(),
            };
            for value in values {
                texts.push(
                    as_text(value)
                        .with_context(|| format!("the field `{name}` must be text or a list of texts"))?,
                );
            }
        }
        Ok(texts)
    }

    /// Ours, which is also CoFaithfulQA's.
    fn native(&self, needs: Needs) -> Result<Row> {
        Ok(Row {
            question: self.prompt_text("question", needs)?,
            context: self.prompt_text("context", needs)?,
            answers: self.texts(&["answers", "answer"])?,
            memory: self.texts(&["parametric_answer"])?,
            ..Row::default()
        })
    }

    /// The counterfactual side is the context and the gold answer; the original answer is memory.
    fn confiqa(&self) -> Result<Row> {
        Ok(Row {
            question: self.text("question")?,
            context: self.text("cf_context")?,
            answers: self.texts(&["cf_answer", "cf_alias"])?,
            memory: self.texts(&["orig_answer", "orig_alias"])?,
            ..Row::default()
        })
    }

    /// The paper's training set, whose ready-made prompts are taken apart again.
    fn ready_made(&self) -> Result<Row> {
        let (with_context, closed_book) = (self.text("rag_input")?, self.text("raw_input")?);
        let closed_book = closed_book.trim();
        let context = (with_context.trim_end().strip_suffix(closed_book)).context(
            "`rag_input` must be a context followed by `raw_input`; or give `question` and `context`",
        )?;
        let question = closed_book.trim_start_matches("Q:").trim_end_matches("\nA:").trim();
        let context = context.strip_suffix('\n').unwrap_or(context);
        Ok(Row {
            question: question.into(),
            context: context.into(),
            answers: self.texts(&["output"])?,
            ..Row::default()
        })
    }

    fn label(&self) -> Result<Option<Label>> {
        let Some(verdict) = self.get("is_faithful") else { return Ok(None) };
        let is_faithful = match (verdict.as_bool(), verdict.as_f64()) {
            (Some(verdict), _) => verdict,
            (_, Some(number @ (0.0 | 1.0))) => number == 1.0,
            _ => bail!("the field `is_faithful` must be true, false, 0 or 1, not {verdict}"),
        };
        let response = self.text("pred").context("`is_faithful` needs the response that it judges")?;
        Ok(Some(Label { response, is_faithful }))
    }
}
