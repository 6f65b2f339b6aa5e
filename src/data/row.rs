//! A row of data, and a set of them.

use super::formats::Fields;

#[derive(Clone, Debug, Default)]
pub struct Row {
    /// With its choices, if it has any.
    pub question: String,
    pub context: String,
    /// The gold answer and its aliases. The first is the training target.
    pub answers: Vec<String>,
    /// The answer from the model's memory, and its aliases.
    pub memory: Vec<String>,
    /// Of a multiple-choice question. One of them is the first answer.
    pub choices: Vec<String>,
    pub label: Option<Label>,
    pub prediction: String,
    /// The row as its file has it.
    pub fields: Fields,
}

/// A model's response to a row, and whether that was faithful to the context.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    pub response: String,
    pub is_faithful: bool,
}

/// The rows of one file.
#[derive(Clone)]
pub struct Set {
    pub name: String,
    pub rows: Vec<Row>,
}

/// The letter of a question's choice.
pub fn letter(choice: usize) -> char {
    char::from(b'A' + choice as u8)
}
