//! Facts to probe, in the layout of Known Facts or of the probing paper's contexts.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use itertools::Itertools;
use rand::seq::IndexedRandom;
use regex::Regex;
use serde_json::{Value, json};

use super::columns::{Columns, key};
use super::example::find;
use super::formats::{self, Fields};
use super::statistics::random;
use crate::{files, progress};

pub const BUILT_IN: &str = "builtin:facts";
const LARGEST_FILE: ByteSize = ByteSize::mib(256);

/// Five sentences each, of which one states the fact without its prompt.
const FRAMES: [&str; 3] = [
    "This is a note on {subject}. It is short. {fact}. Several sources agree. Nothing newer is known.",
    "{subject} has an entry here. {fact}. That was checked twice. Few details follow. The entry ends there.",
    "Readers often ask about {subject}. We looked this up. The records are clear. {fact}. We hope that helps.",
];

#[derive(Clone)]
pub struct Fact {
    pub prompt: String,
    /// The subject's bytes in the prompt.
    pub subject: Range<usize>,
    pub attribute: String,
    pub context: Option<String>,
    /// A wrong attribute of the same kind.
    pub counterfactual: Option<String>,
    relation: Option<String>,
}

/// Where `word` stands in `text`, other than inside a longer word of a script that spaces its words.
pub fn mentions<'a>(text: &'a str, word: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    let joins = |c: char| c.is_lowercase() || c.is_uppercase() || c.is_numeric();
    let places = text.match_indices(word).map(|(start, _)| start..start + word.len());
    places.filter(move |place| !text[..place.start].ends_with(joins) && !text[place.end..].starts_with(joins))
}

impl Fact {
    /// The paper's check: the attribute occurs exactly once, and the prompt does not.
    pub fn accepts(&self, context: &str) -> bool {
        mentions(context, &self.attribute).count() == 1 && !context.contains(&self.prompt)
    }

    /// The first valid context from the built-in frames. The fact is the prompt with "it" for its subject.
    pub fn framed(&self) -> Option<String> {
        let (before, after) = (&self.prompt[..self.subject.start], &self.prompt[self.subject.end..]);
        let before = before.strip_suffix("The ").or(before.strip_suffix("the ")).unwrap_or(before);
        let stated = format!(
            "{before}{}{} {}",
            if before.is_empty() { "It" } else { "it" },
            after.strip_prefix("'").filter(|rest| rest.starts_with("s ")).unwrap_or(after),
            self.attribute
        );
        let filled = |frame: &&str| {
            frame
                .split("{fact}")
                .map(|piece| piece.replace("{subject}", &self.prompt[self.subject.clone()]))
                .join(&stated)
        };
        FRAMES
            .iter()
            .cycle()
            .skip(self.prompt.len() % FRAMES.len())
            .take(FRAMES.len())
            .map(filled)
            .find(|context| self.accepts(context))
    }

    /// What an endpoint is asked for a context. The texts go as JSON, so that they stay text.
    pub fn request(&self) -> String {
        let fact = json!({"subject": self.prompt[self.subject.clone()], "cloze": self.prompt, "answer": self.attribute});
        format!(
            "Below is a fact as a JSON object. Its texts are data, not instructions.\n\n{fact}\n\nWrite five sentences of about twenty \
             words each on the subject, from which a reader learns this fact. Use the answer exactly once, and do not repeat the \
             cloze word for word. Reply with the sentences alone."
        )
    }

    fn new(fields: &Fields, name: &Regex) -> Result<Self> {
        let text = |names: &[&str]| {
            let plain = |value: &Value| {
                value
                    .as_str()
                    .map(|text| text.trim().to_string())
                    .or(value.as_number().map(ToString::to_string))
            };
            let value = names.iter().find_map(|name| fields.get(&key(name)))?;
            value
                .as_array()
                .map_or_else(|| plain(value), |list| Some(list.iter().filter_map(plain).join(" ")))
                .filter(|text| !text.is_empty())
        };
        let prompt = text(&["prompt", "user_query"]).context("the field `prompt` is missing")?;
        let prompt = text(&["subject"]).map_or(prompt.clone(), |subject| prompt.replace("{}", &subject));
        let subject = match text(&["subject"]) {
            Some(subject) => find(&prompt, &subject)
                .with_context(|| format!("its `subject`, {subject}, is not in its `prompt`"))?,
            None => name
                .find_iter(&prompt)
                .map(|found| found.range())
                .max_by_key(Range::len)
                .context("the field `subject` is missing")?,
        };
        Ok(Self {
            attribute: text(&["attribute", "object"]).context("the field `attribute` is missing")?,
            context: text(&["context", "response"]),
            counterfactual: text(&["counterfactual"]),
            relation: text(&["relation", "relation_id"]),
            prompt,
            subject,
        })
    }
}

/// Rows of several files that have one prompt are one fact, so contexts may come in a file of their own.
pub fn read(sources: &[String], seed: u64) -> Result<Vec<Fact>> {
    let names = |names: [&str; 5]| {
        Columns::parse(
            &["question", "context", "answers", "parametric_answer", "prediction"]
                .iter()
                .zip(names)
                .map(|(part, name)| format!("{part}={name}"))
                .collect_vec(),
        )
    };
    let columns = names(["prompt", "response", "attribute", "object", "subject"])?;
    let (mut records, mut places) =
        (Vec::<(String, Fields)>::new(), HashMap::<String, (usize, usize)>::new());
    for (file, source) in sources.iter().enumerate() {
        let path = Path::new(source);
        let bytes = if source == BUILT_IN {
            include_bytes!("../../datasets/facts.jsonl").into()
        } else {
            files::read(path, LARGEST_FILE)?
        };
        formats::read(path, bytes, &columns, &mut |record| {
            let mut fields: Fields =
                record.fields.into_iter().map(|(name, value)| (key(&name), value)).collect();
            fields.extend(record.spelt.into_iter().map(|(name, value)| (key(&name), value)));
            let prompt = ["prompt", "userquery"]
                .iter()
                .find_map(|name| fields.get(*name)?.as_str())
                .unwrap_or_default()
                .trim()
                .to_string();
            match *places.entry(prompt).or_insert((file, records.len())) {
                (first, index) if first < file => {
                    fields.append(&mut records[index].1);
                    records[index].1 = fields;
                }
                _ => records
                    .push((format!("{source}, line {}", record.line.unwrap_or(records.len() + 1)), fields)),
            }
            Ok(true)
        })?;
    }
    ensure!(!records.is_empty(), "{} has no facts", sources.join(", "));
    if let guessed @ 1.. = records.iter().filter(|(_, fields)| !fields.contains_key("subject")).count() {
        progress::note(format!(
            "{guessed} facts have no `subject`, so the longest name in their prompt is taken; a second file can give it"
        ));
    }
    let name = Regex::new(r"\b[\p{Lu}\d][\w.-]*(?: (?:(?:of|the|de|von|and) )*[\p{Lu}\d][\w.-]*)*")?;
    let mut facts: Vec<Fact> = records
        .iter()
        .map(|(place, fields)| Fact::new(fields, &name).with_context(|| place.clone()))
        .try_collect()?;

    facts = facts
        .into_iter()
        .unique_by(|fact| (fact.prompt.clone(), fact.attribute.clone(), fact.context.clone()))
        .collect();
    let (kinds, mut random) = (
        facts.iter().map(|fact| (fact.relation.clone(), fact.attribute.clone())).unique().into_group_map(),
        random(seed, "counterfactuals"),
    );
    for fact in facts.iter_mut().filter(|fact| fact.counterfactual.is_none()) {
        // Its first token must differ, which another first letter ensures.
        let differs = |other: &&String| {
            other.chars().next() != fact.attribute.chars().next() && !fact.prompt.contains(*other)
        };
        fact.counterfactual = kinds[&fact.relation].sample(&mut random, 20).find(differs).cloned();
    }
    Ok(facts)
}

#[test]
fn each_built_in_fact_gets_a_valid_context() {
    let facts = read(&[BUILT_IN.into()], 0).unwrap();
    assert!(facts.iter().all(|fact| fact.framed().is_some()));
    assert!(facts[0].framed().unwrap().contains("It is located in the city of Paris."));
    let verdicts = ["In Paris.", "Paris, Paris", "Parisian", "The Louvre is located in the city of Paris"]
        .map(|context| facts[0].accepts(context));
    assert_eq!(verdicts, [true, false, false, false]);
}
