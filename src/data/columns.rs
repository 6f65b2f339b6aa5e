//! The names that a row's parts go by, and the user's own names for them.

use anyhow::{Result, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub const QUESTION: &[&str] = &["question", "query", "user_input"];
/// ConFiQA's counterfactual side is the context and the gold answer; its original answer is memory.
pub const CONTEXT: &[&str] = &["cf_context", "context_modified", "context", "contexts", "retrieved_contexts"];
/// The names of a context that mark a RAG application's log.
pub const RETRIEVED: &[&str] = &["contexts", "retrieved_contexts"];
pub const CONFIQA_ANSWERS: &[&str] = &["cf_answer", "cf_alias", "answer_modified", "modified_aliases"];
pub const CONFIQA_MEMORY: &[&str] = &["orig_answer", "orig_alias", "answer_original", "truth"];
pub const ANSWERS: &[&str] = &["answers", "answer"];
/// The gold answer of a RAG application's log, whose `answer` is the application's own.
pub const TRUTH: &[&str] = &["ground_truth", "ground_truths", "reference"];
/// Where an object in a list keeps its text.
pub const PASSAGE: [&str; 3] = ["text", "page_content", "content"];
pub const MEMORY: &[&str] = &["parametric_answer"];
pub const CHOICES: &[&str] = &["choices"];
pub const PREDICTION: &[&str] = &["prediction", "response"];
/// The paper's training set: the prompt with its context, without it, and the answer.
pub const READY_MADE: [&str; 3] = ["rag_input", "raw_input", "output"];

/// A name without what people vary: letter case, spaces and punctuation.
pub fn key(name: &str) -> String {
    name.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect()
}

/// Each is a column's name, or a path into nested fields such as `input.query`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Columns {
    pub question: Option<String>,
    pub context: Option<String>,
    pub answers: Option<String>,
    pub parametric_answer: Option<String>,
    /// A recipe has no use for this one.
    #[serde(skip)]
    pub prediction: Option<String>,
}

impl Columns {
    pub const ADVICE: &str =
        "name your own with --column question=NAME, or in a recipe with `data.columns.question`";

    /// From arguments of the form `PART=NAME`.
    pub fn parse(pairs: &[String]) -> Result<Self> {
        let mut columns = Self::default();
        for pair in pairs {
            let (part, name) = pair.split_once('=').unwrap_or_default();
            *match part.trim() {
                "question" => &mut columns.question,
                "context" => &mut columns.context,
                "answers" | "answer" => &mut columns.answers,
                "parametric_answer" => &mut columns.parametric_answer,
                "prediction" => &mut columns.prediction,
                _ => bail!(
                    "--column {pair}: write PART=NAME, where PART is question, context, answers, parametric_answer or prediction"
                ),
            } = Some(name.into());
        }
        Ok(columns)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.question, &self.context, &self.answers, &self.parametric_answer, &self.prediction]
            .into_iter()
            .flatten()
            .map(String::as_str)
    }

    pub fn may_list(&self, name: &str) -> bool {
        let usual = [CONTEXT, CONFIQA_ANSWERS, CONFIQA_MEMORY, ANSWERS, TRUTH, MEMORY, CHOICES].concat();
        let own = [&self.context, &self.answers, &self.parametric_answer].into_iter().flatten();
        usual.into_iter().chain(own.map(String::as_str)).map(key).contains(&key(name))
    }

    pub fn knows(&self, name: &str) -> bool {
        self.may_list(name)
            || [QUESTION, PREDICTION, &READY_MADE]
                .concat()
                .into_iter()
                .chain(self.names())
                .map(key)
                .contains(&key(name))
    }
}
