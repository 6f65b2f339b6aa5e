//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, Error, ErrorKind, context};

use super::prompt::Message;

pub type Time = chrono::DateTime<chrono::FixedOffset>;

pub struct Template(Environment<'static>);

impl Template {
    /// `tokens` are the tokenizer's named tokens, such as `bos_token`.
    pub fn new(source: &str, tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_filter("tojson", to_json);
        for (name, token) in tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // A `generation` block only marks the assistant's text.
        let generation = regex::Regex::new(r"(\{%[-+]?\s*)(?:generation|(end)generation)(\s*[-+]?%\})")?;
        let source = generation.replace_all(source, |tag: &regex::Captures| {
            format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
        });
        environment.add_template_owned("chat template", source.into_owned())?;
        let mut template = Self(environment);
        template.set_time(chrono::Local::now().into());
        Ok(template)
    }

    /// Sets what the template takes to be now.
    pub fn set_time(&mut self, now: Time) {
        self.0.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            now.format(format).write_to(&mut text).map(|()| text).map_err(failure)
        });
    }

    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let messages: Vec<Value> = messages
            .iter()
            .map(|message| context! { role => message.role, content => message.content.as_str() })
            .collect();
        // Qwen3 would otherwise think aloud for longer than an answer may be.
        let variables = context! { messages, add_generation_prompt, tools => (), documents => (), enable_thinking => false };
        Ok(self.0.get_template("chat template")?.render(variables)?)
    }
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`; Jinja's own filter escapes HTML and spaces differently.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    use serde::Serialize;
    use serde_json::{Serializer, ser::PrettyFormatter};
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width));
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson's ensure_ascii is not supported"));
    }
    options.assert_all_used()?;
    let mut json = Vec::new();
    match &indent {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut json,
            PrettyFormatter::with_indent(indent.as_bytes()),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(failure)?;
    String::from_utf8(json).map_err(failure)
}

struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
