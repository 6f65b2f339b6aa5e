//! A tokenizer in llama.cpp's terms.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde_json::json;

use super::metadata::Value;
use crate::data::chat::Chat;
use crate::data::prompt::{Prompt, Role};
use crate::data::tokenizer::is_byte_level;

const UNKNOWN: &str = "llama.cpp does not know this model's way of splitting text; export it merged, and use llama.cpp's converter";

/// llama.cpp has each way of splitting built in, under a name.
fn splitting(tokenizer: &serde_json::Value) -> Result<&'static str> {
    const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|";
    const REST: &str = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let whole = &tokenizer["pre_tokenizer"];
    let first = whole["pretokenizers"].get(0).unwrap_or(whole);
    let numbers = first["pattern"]["Regex"]
        .as_str()
        .and_then(|pattern| pattern.strip_prefix(WORDS)?.strip_suffix(REST));
    Ok(match (first["type"].as_str(), numbers) {
        (Some("ByteLevel"), _) if first["add_prefix_space"] == false => "gpt-2",
        (Some("Digits"), _) => "smollm",
        (_, Some(r"\p{N}{1,3}")) => "llama-bpe",
        (_, Some(r"\p{N}")) => "qwen2",
        _ => bail!(UNKNOWN),
    })
}

/// Whether the tokenizer adds the start token, and prompts do start with it.
pub fn adds_start(chat: &Chat) -> Result<bool> {
    let prompt = chat.prompt(Prompt::default().messages(Role::User, "?", None))?;
    Ok(chat.plain("")?.first().is_some_and(|start| prompt.first() == Some(start)))
}

pub fn describe(chat: &Chat, size: usize) -> Result<Vec<(&'static str, Value)>> {
    let (tokenizer, added) = (json!(chat.tokenizer), chat.tokenizer.get_added_tokens_decoder());
    let tokens = (0..size as u32).map(|id| chat.tokenizer.id_to_token(id)).collect_vec();
    let has_bytes = tokenizer["model"]["byte_fallback"] == true;
    let kind = |(id, token): (usize, &Option<String>)| match (token, added.get(&(id as u32))) {
        (None, _) => 5,                                                                     // unused
        (Some(token), _) if tokenizer["model"]["unk_token"] == **token && has_bytes => 2,   // unknown
        (_, Some(added)) if added.special || added.content.starts_with("<|") => 3,          // control
        (_, Some(_)) => 4,                                                                  // user-defined
        (Some(token), _) if has_bytes && token.len() == 6 && token.starts_with("<0x") => 6, // a byte
        _ => 1,
    };
    let spellings = tokens
        .iter()
        .enumerate()
        .map(|(id, token)| token.clone().unwrap_or(format!("[PAD{id}]")))
        .collect_vec();
    let mut keys = vec![
        ("ggml.tokens", spellings.iter().map(String::as_str).collect()),
        ("ggml.token_type", tokens.iter().enumerate().map(kind).collect()),
        ("ggml.eos_token_id", (chat.closing as usize).into()),
        ("ggml.add_bos_token", adds_start(chat)?.into()),
    ];
    let start = chat.named.get("bos_token").and_then(|token| chat.tokenizer.token_to_id(token));
    let other_stops = chat.stops.iter().copied().unique().filter(|&stop| stop != chat.closing);
    let ids = start
        .map(|id| ("ggml.bos_token_id", id))
        .into_iter()
        .chain(["ggml.eot_token_id", "ggml.eom_token_id"].into_iter().zip(other_stops));
    keys.extend(ids.map(|(key, id)| (key, (id as usize).into())));
    keys.extend(chat.exported_template().map(|template| ("chat_template", template.as_str().into())));

    let merges: Vec<[String; 2]> =
        serde_json::from_value(tokenizer["model"]["merges"].clone()).context(UNKNOWN)?;
    if is_byte_level(&chat.tokenizer) {
        let merges = merges.iter().map(|pair| pair.join(" ")).collect_vec();
        keys.extend([
            ("ggml.model", "gpt2".into()),
            ("ggml.pre", splitting(&tokenizer)?.into()),
            ("ggml.merges", merges.iter().map(String::as_str).collect()),
        ]);
    } else if has_bytes {
        // SentencePiece joins the pair whose result scores highest.
        let ranks: HashMap<_, _> =
            merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
        let scores = spellings.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32));
        let adds_space =
            chat.tokenizer.encode("a", false).is_ok_and(|encoding| encoding.get_tokens().concat() != "a");
        keys.extend([
            ("ggml.model", "llama".into()),
            ("ggml.scores", scores.collect()),
            ("ggml.add_space_prefix", adds_space.into()),
        ]);
    } else {
        bail!(UNKNOWN);
    }
    Ok(keys)
}
