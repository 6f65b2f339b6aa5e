//! From a record's fields to a row, in each of the layouts that people have.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use itertools::Itertools;
use serde_json::Value;

use super::columns::{self, Columns, key};
use super::formats::Record;
use super::row::{Label, Row, letter};
use super::score::mentions;

/// Of a row's texts together. It is about a million tokens.
const LARGEST_ROW: ByteSize = ByteSize::mib(4);

/// What a row must bring.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// A question, a context and an answer.
    Prompt,
    /// A question and a context.
    Question,
    /// An answer and a prediction.
    Prediction,
    /// A question, or else some `text`, which becomes the context.
    Task,
}

/// A record's fields by name.
pub struct Layout<'a> {
    fields: Vec<(String, Field<'a>)>,
    /// The user's names, if this record has any of them.
    pub columns: Option<&'a Columns>,
}

#[derive(Clone, Copy)]
struct Field<'a> {
    name: &'a str,
    value: &'a Value,
}

impl Field<'_> {
    fn text(self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Number(_) | Value::Bool(_) => Ok(self.value.to_string()),
            Value::Null => bail!("the field `{}` is empty", self.name),
            _ => bail!("the field `{}` must be text", self.name),
        }
    }

    /// Of one text, a list of them, or objects that hold them as SQuAD's answers and passages do.
    fn texts(self) -> Result<Vec<String>> {
        let inner = columns::PASSAGE.into_iter().find_map(|name| self.value.get(name));
        match (self.value, inner) {
            (_, Some(value)) => Self { value, ..self }.texts(),
            (Value::Array(values), _) => {
                values.iter().map(|value| Self { value, ..self }.texts()).flatten_ok().collect()
            }
            (Value::Object(_), _) => bail!("the field `{}` must be text or a list of texts", self.name),
            (Value::Null, _) => Ok(Vec::new()),
            _ => Ok(vec![self.text()?]),
        }
    }
}

fn texts(fields: &[Field]) -> Result<Vec<String>> {
    fields.iter().map(|field| field.texts()).flatten_ok().collect()
}

impl<'a> Layout<'a> {
    pub fn new(Record { fields, spelt, .. }: &'a Record, columns: &'a Columns) -> Self {
        let field = |(name, value): (&'a String, _)| {
            (key(name), Field { name, value: spelt.get(name).unwrap_or(value) })
        };
        let layout = Self { fields: fields.iter().map(field).collect(), columns: None };
        Self {
            columns: columns.names().any(|name| layout.follow(name).is_some()).then_some(columns),
            ..layout
        }
    }

    fn get(&self, name: &str) -> Option<Field<'a>> {
        let (wanted, mut fields) = (key(name), self.fields.iter());
        let exact = fields.clone().find(|(_, field)| field.name == name);
        exact.or_else(|| fields.find(|(key, _)| *key == wanted)).map(|&(_, field)| field)
    }

    fn follow(&self, path: &'a str) -> Option<Field<'a>> {
        let inside = |(outer, inner): (&str, &str)| {
            self.get(outer)?.value.pointer(&format!("/{}", inner.replace('.', "/")))
        };
        self.get(path).or_else(|| Some(Field { name: path, value: path.split_once('.').and_then(inside)? }))
    }

    fn has(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    /// The field that the user has named; or else those of the `usual` names, any empty ones last.
    fn part(&self, own: fn(&Columns) -> &Option<String>, usual: &[&str]) -> Result<Vec<Field<'a>>> {
        match self.columns.and_then(|columns| own(columns).as_deref()) {
            Some(name) => Ok(vec![self.follow(name).with_context(|| self.lacks(name))?]),
            None => Ok(usual
                .iter()
                .filter_map(|name| self.get(name))
                .sorted_by_key(|field| field.value.is_null())
                .collect()),
        }
    }

    fn lacks(&self, name: &str) -> String {
        let present = self.fields.iter().map(|(_, field)| field.name).take(30).format(", ");
        format!(
            "the field `{name}` is missing; this row has: {present}. For other layouts, {}",
            Columns::ADVICE
        )
    }

    /// The row without its `fields`. None for a question that SQuAD 2.0 leaves unanswerable.
    pub fn row(&self, needs: Needs) -> Result<Option<Row>> {
        let is_unanswerable = |field: Field| field.value["text"].as_array().is_some_and(Vec::is_empty);
        if self.get("is_impossible").is_some_and(|field| field.value == true)
            || self.get("answers").is_some_and(is_unanswerable)
        {
            return Ok(None);
        }
        let is_ready_made =
            self.columns.is_none() && columns::READY_MADE[..2].iter().all(|name| self.has(&[name]));
        let mut row = if is_ready_made { self.ready_made()? } else { self.in_parts(needs)? };
        let size: usize = [&row.question, &row.context, &row.prediction]
            .into_iter()
            .chain(&row.answers)
            .chain(&row.memory)
            .map(String::len)
            .sum();
        ensure!(
            size as u64 <= LARGEST_ROW.0,
            "its texts are longer than the limit of {LARGEST_ROW}; shorten its context"
        );
        // A table with a gap in a column of whole numbers saves 1984 as 1984.0.
        for answer in row.answers.iter_mut().chain(&mut row.memory) {
            let is_padded = answer.strip_suffix(".0").is_some_and(|whole| whole.parse::<i64>().is_ok());
            if is_padded
                && !row.context.contains(&*answer)
                && (row.context.is_empty() || mentions(&row.context, &[answer[..answer.len() - 2].into()]))
            {
                answer.truncate(answer.len() - 2);
            }
        }
        self.list_choices(&mut row)?;
        let is_answered = !row.answers.is_empty() || matches!(needs, Needs::Task | Needs::Question);
        ensure!(
            is_answered || !self.is_log_without_truth(),
            "beside retrieved contexts, `answer` may be the application's own. Add `ground_truth`, or have \
             `build --labeller` supply it; if `answer` is the right one, say so with --column answers=answer, \
             or in a recipe with `data.columns.answers`"
        );
        ensure!(
            is_answered,
            "it has no answer; give it `answers` (a list), `answer` or `ground_truth`, or {}",
            Columns::ADVICE.replace("question", "answers")
        );
        if needs == Needs::Prediction {
            let usual = [columns::PREDICTION, if self.is_log() { &["answer"] } else { &[] }].concat();
            let fields = self.part(|own| &own.prediction, &usual)?;
            row.prediction = fields.first().with_context(|| self.lacks("prediction"))?.text()?;
        }
        Ok(Some(Row { label: self.label()?, ..row }))
    }

    /// A `reference` beside our own layout's names is a citation.
    fn is_log(&self) -> bool {
        let has_logs_names =
            self.has(&["query", "user_input"]) || self.has(columns::RETRIEVED) || !self.has(&["answer"]);
        let has_truth = self.has(&columns::TRUTH[..2]) || self.has(columns::TRUTH) && has_logs_names;
        !self.has(&["answers"]) && has_truth || self.is_log_without_truth()
    }

    /// Training on such a row's `answer` could teach a model its own mistakes.
    fn is_log_without_truth(&self) -> bool {
        self.has(columns::RETRIEVED)
            && self.has(&["answer"])
            && !self.has(&[&["answers"], columns::TRUTH, columns::PREDICTION].concat())
    }

    /// Whether `answers` alone is the truth, so that an `answer` beside it may be an application's own.
    fn has_gold_list(&self) -> bool {
        let is_filled = |field: Field| field.texts().is_ok_and(|texts| !texts.concat().trim().is_empty());
        self.get("answers").is_some_and(|field| is_filled(field) || self.has(columns::RETRIEVED))
    }

    fn in_parts(&self, needs: Needs) -> Result<Row> {
        let (answers, memory) = match () {
            _ if self.has(columns::CONFIQA_ANSWERS) && self.has(&columns::CONTEXT[..2]) => {
                (columns::CONFIQA_ANSWERS, columns::CONFIQA_MEMORY)
            }
            _ if self.is_log() => (columns::TRUTH, columns::MEMORY),
            _ if self.has_gold_list() => (&columns::ANSWERS[..1], columns::MEMORY),
            _ => (columns::ANSWERS, columns::MEMORY),
        };
        let contexts = match () {
            _ if answers == columns::CONFIQA_ANSWERS => columns::CONTEXT,
            _ if needs == Needs::Task => &["text"],
            _ => &columns::CONTEXT[2..],
        };
        let (question, context) =
            (self.part(|own| &own.question, columns::QUESTION)?, self.part(|own| &own.context, contexts)?);
        let is_asked = matches!(needs, Needs::Prompt | Needs::Question);
        if is_asked || needs == Needs::Task && context.is_empty() {
            let question = question.first().with_context(|| self.lacks("question"))?;
            ensure!(!question.text()?.trim().is_empty(), "the field `{}` is empty", question.name);
        }
        if is_asked {
            let context = context.first().with_context(|| self.lacks("context"))?;
            ensure!(!context.value.is_null(), "the field `{}` is empty", context.name);
        }
        Ok(Row {
            question: question.first().and_then(|field| field.text().ok()).unwrap_or_default(),
            context: texts(&context[..context.len().min(1)])?.join("\n\n"),
            answers: texts(&self.part(|own| &own.answers, answers)?)?,
            memory: texts(&self.part(|own| &own.parametric_answer, memory)?)?,
            ..Row::default()
        })
    }

    /// The paper's training set, whose ready-made prompts are taken apart again.
    fn ready_made(&self) -> Result<Row> {
        let [with_context, closed_book, answer] =
            columns::READY_MADE.map(|name| self.get(name).with_context(|| self.lacks(name)));
        let (with_context, closed_book) = (with_context?.text()?, closed_book?.text()?);
        let question = closed_book.trim().trim_start_matches("Q:").trim_end_matches("\nA:").trim();
        let (before, after) = with_context
            .rsplit_once(question)
            .filter(|_| !question.is_empty())
            .unwrap_or(("", &with_context));
        ensure!(
            ["", "A:"].contains(&after.trim()),
            "`rag_input` must be a context followed by the question in `raw_input`; or give `question` and `context`"
        );
        let context = before.trim_end_matches(' ').strip_suffix("Q:").unwrap_or(before);
        let context = context.strip_suffix('\n').unwrap_or(context);
        Ok(Row {
            question: question.into(),
            context: context.into(),
            answers: answer?.texts()?,
            ..Row::default()
        })
    }

    /// FaithEval's choices go after the question, and the right one is the answer.
    fn list_choices(&self, row: &mut Row) -> Result<()> {
        let choices = self.get(columns::CHOICES[0]).and_then(|field| field.texts().ok()).unwrap_or_default();
        if !(2..=26).contains(&choices.len()) {
            return Ok(());
        }
        let label =
            self.get("answerKey").and_then(|field| field.text().ok()).filter(|label| !label.is_empty());
        let Some(given) = label.as_ref().or(row.answers.first()) else { return Ok(()) };
        let by_text = || {
            choices
                .iter()
                .position(|choice| Some(choice.trim()) == row.answers.first().map(|answer| answer.trim()))
        };
        let by_label = || {
            (0..choices.len())
                .position(|index| [letter(index).to_string(), (index + 1).to_string()].contains(given))
        };
        let right = by_text()
            .or_else(by_label)
            .with_context(|| format!("its answer `{given}` is none of its `choices`"))?;
        row.question.extend(
            choices.iter().enumerate().map(|(index, choice)| format!("\n{}. {choice}", letter(index))),
        );
        (row.answers, row.choices) = (vec![choices[right].clone()], choices);
        Ok(())
    }

    fn label(&self) -> Result<Option<Label>> {
        let Some(verdict) = self.get("is_faithful").filter(|field| !field.value.is_null()) else {
            return Ok(None);
        };
        let is_faithful = match verdict.text()?.trim().to_lowercase().as_str() {
            "" => return Ok(None),
            "true" | "yes" | "1" | "1.0" => true,
            "false" | "no" | "0" | "0.0" => false,
            _ => bail!("the field `is_faithful` must be true, false, 0 or 1, not {}", verdict.value),
        };
        let response =
            self.get("pred").context("`is_faithful` needs `pred`, the response that it judges")?.text()?;
        Ok(Some(Label { response, is_faithful }))
    }
}
