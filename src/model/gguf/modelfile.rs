//! What `ollama create` needs beside a GGUF file.

use anyhow::Result;
use itertools::Itertools;

use super::vocabulary::adds_start;
use crate::data::chat::Chat;
use crate::data::prompt::Message;
use crate::model::files::ModelFiles;

// Noncharacters, which stand for Ollama's variables while the chat template is rendered.
const SYSTEM: &str = "\u{fdd1}";
const PROMPT: &str = "\u{fdd2}";

/// One turn in Go's template language. What the texts spell stays text.
fn turn(chat: &Chat, system: Option<&str>) -> Result<String> {
    let system = system.map(|text| Message { role: "system", content: text.into() });
    let text = chat.render(
        &system.into_iter().chain([Message { role: "user", content: PROMPT.into() }]).collect_vec(),
    )?;
    let start = if adds_start(chat)? { chat.spelling(&chat.plain("")?)? } else { String::new() };
    let special = ["{", "\"", SYSTEM, PROMPT];
    let written = ["{{`{`}}", "{{`\"`}}", "{{ .System }}", "{{ .Prompt }}"];
    Ok(aho_corasick::AhoCorasick::new(special)?
        .replace_all(text.strip_prefix(&start).unwrap_or(&text), &written))
}

/// `system` is the message that the model was trained with.
pub fn text(base: &ModelFiles, system: Option<&str>, file: &str) -> Result<String> {
    let (chat, config) = (&base.chat, &base.config);
    let usual = turn(chat, system)?;
    // Some templates refuse a system message.
    let turn = turn(chat, Some(SYSTEM)).map_or(usual.clone(), |given| {
        ["{{ if .System }}", &given, "{{ else }}", &usual, "{{ end }}"].concat()
    });
    let mut lines = vec![
        format!("FROM \"./{file}\""),
        format!("TEMPLATE \"\"\"{turn}{{{{ .Response }}}}{}\n\"\"\"", chat.spelling(&[chat.closing])?),
        "PARAMETER temperature 0".into(),
        "PARAMETER repeat_penalty 1".into(),
        format!("PARAMETER num_ctx {}", config.max_positions.min(config.heads.window).min(8192)),
    ];
    for &stop in chat.stops.iter().unique() {
        lines.push(format!("PARAMETER stop {:?}", chat.spelling(&[stop])?));
    }
    Ok(lines.join("\n") + "\n")
}
