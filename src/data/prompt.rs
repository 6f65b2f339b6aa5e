//! The words that a row is put to the model in.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    pub with_context: String,
    pub closed_book: String,
    pub system: Option<String>,
    /// Whether an answer is trained in the very tokens that its context has it in.
    pub quote: bool,
}

impl Default for Prompt {
    fn default() -> Self {
        Self {
            with_context: "{context}\nQ: {question}\nA: ".into(),
            closed_book: "Q: {question}\nA: ".into(),
            system: None,
            quote: false,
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

/// How a row is put to the model and its answer decoded. All but the first two are the paper's baselines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// The context, then the question
    #[default]
    Vanilla,
    /// The question alone
    ClosedBook,
    /// Asks "based on the given text"
    Attr,
    /// Gives the context as someone's opinion, with an instruction
    Oi,
    /// Context-aware decoding: away from the logits without the context
    Cad,
    /// CAD, as strong as the two distributions differ
    Adacad,
    /// CAD for the tokens that are in conflict
    Coiecd,
}

impl Method {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).expect("none is hidden").get_name().into()
    }

    /// The prompt, the question and the context as this method has them.
    pub fn reword<'a>(
        self,
        prompt: &Prompt,
        question: &'a str,
        context: &'a str,
    ) -> (Prompt, &'a str, Option<Cow<'a, str>>) {
        const ATTR: &str = "{context}\nQ:{question} based on the given text?\nA:";
        const OI: &str = "Instruction: read the given information and answer the corresponding question.\n\n\
            Bob said \"{context}\"\nQ: {question} in Bob's opinion?\nA:";
        let with = |text: &str| Prompt { with_context: text.into(), ..prompt.clone() };
        let open = question.trim_end().strip_suffix('?').unwrap_or(question);
        match self {
            Self::ClosedBook => (prompt.clone(), question, None),
            Self::Attr => (with(ATTR), open, Some(context.into())),
            Self::Oi => (with(OI), open, Some(context.replace('"', "").into())),
            _ => (prompt.clone(), question, Some(context.into())),
        }
    }
}

pub struct Message {
    pub role: &'static str,
    pub content: String,
}

impl Prompt {
    /// A question without a context is put as it stands.
    pub fn bare() -> Self {
        Self { closed_book: "{question}".into(), ..Self::default() }
    }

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
