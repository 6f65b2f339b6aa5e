//! The words that a row is put to the model in.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    pub with_context: String,
    pub closed_book: String,
    pub system: Option<String>,
}

impl Default for Prompt {
    fn default() -> Self {
        Self {
            with_context: "{context}\nQ: {question}\nA: ".into(),
            closed_book: "Q: {question}\nA: ".into(),
            system: None,
        }
    }
}

/// Whose turn of the chat a prompt is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    User,
    System,
}

pub struct Message {
    pub role: &'static str,
    pub content: String,
}

impl Prompt {
    /// Closed-book without a context. A placeholder that the texts spell stays text.
    pub fn messages(&self, role: Role, question: &str, context: Option<&str>) -> Vec<Message> {
        let template = if context.is_some() { &self.with_context } else { &self.closed_book };
        let pieces: Vec<String> =
            template.split("{context}").map(|piece| piece.replace("{question}", question)).collect();
        let content = pieces.join(context.unwrap_or_default());
        let system = self.system.clone().map(|content| Message { role: "system", content });
        let role = if role == Role::User { "user" } else { "system" };
        system.into_iter().chain([Message { role, content }]).collect()
    }
}

#[test]
fn placeholders_in_users_text_stay_text() {
    let messages = Prompt::default().messages(Role::User, "Is {context} set?", Some("Use {question}."));
    assert_eq!(messages[0].content, "Use {question}.\nQ: Is {context} set?\nA: ");
}
