//! Records that hold many rows, taken apart.

use serde_json::Value;

use super::columns::{QUESTION, key};
use super::formats::Fields;

/// The rows inside a record, each with its path there. None if the record is itself a row.
pub fn rows(fields: &Fields) -> Option<Vec<(String, Fields)>> {
    let question = fields.iter().find(|(name, _)| QUESTION.iter().any(|known| key(known) == key(name)));
    match question {
        // MRQA's first line.
        None if fields.keys().eq(["header"]) => Some(Vec::new()),
        None => nested(fields),
        Some((_, Value::Array(questions))) => Some(by_column(fields, questions.len())),
        Some((_, Value::Object(questions))) if questions.keys().all(|index| index.parse::<u64>().is_ok()) => {
            Some(by_column(fields, questions.len()))
        }
        Some(_) => None,
    }
}

/// SQuAD's articles hold paragraphs, and its and MRQA's paragraphs hold questions.
fn nested(fields: &Fields) -> Option<Vec<(String, Fields)>> {
    let list =
        |name| Some((name, fields.get(name)?.as_array().filter(|list| list.iter().all(Value::is_object))?));
    let (name, list) = ["qas", "paragraphs", "data"].into_iter().find_map(list)?;
    let mut found = Vec::new();
    for (index, inner) in list.iter().filter_map(Value::as_object).enumerate() {
        let place = format!("{name}[{index}]");
        match nested(inner) {
            Some(rows) => {
                found.extend(rows.into_iter().map(|(within, row)| (format!("{place}.{within}"), row)))
            }
            None => {
                let mut row = inner.clone();
                row.retain(|name, _| !["question_tokens", "detected_answers"].contains(&name.as_str()));
                if let Some(context) = fields.get("context") {
                    row.entry("context").or_insert(context.clone());
                }
                found.push((place, row));
            }
        }
    }
    Some(found)
}

/// A table kept column by column, as a dictionary of lists or as pandas saves one.
fn by_column(fields: &Fields, count: usize) -> Vec<(String, Fields)> {
    let mut rows = vec![Fields::new(); count];
    for (name, column) in fields {
        let cells = column
            .as_array()
            .into_iter()
            .flatten()
            .chain(column.as_object().into_iter().flat_map(Fields::values));
        // A column of another length is left out, and so is missed by name.
        if cells.clone().count() == count {
            rows.iter_mut().zip(cells).for_each(|(row, cell)| drop(row.insert(name.clone(), cell.clone())));
        }
    }
    rows.into_iter().enumerate().map(|(index, row)| (format!("entry {index}"), row)).collect()
}
