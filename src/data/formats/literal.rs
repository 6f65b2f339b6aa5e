//! A list in a table's cell, as JSON, pandas or NumPy writes it.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

const TEXT: &str = r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*""#;

static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    let list = format!(r"\[((?:\s*(?:{TEXT}),?)*)\s*\]");
    // SQuAD's answers and FaithEval's choices are a list under `text`.
    let whole = format!(r"(?s)^(?:{list}|\{{.*'text':\s*(?:array\()?{list}.*\}})$");
    [&whole, TEXT, r"\\(x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|.)"]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
});

pub fn list(cell: &str) -> Option<Value> {
    let cell = Some(cell.trim()).filter(|cell| cell.starts_with(['[', '{']))?;
    if let Ok(value) = serde_json::from_str::<Value>(cell) {
        let is_item = |item: &Value| item.is_string() || item.is_number() || item["text"].is_string();
        let is_list =
            value.get("text").unwrap_or(&value).as_array().is_some_and(|list| list.iter().all(is_item));
        return is_list.then_some(value);
    }
    let [whole, text, escape] = &*PATTERNS;
    let items = whole.captures(cell)?.iter().skip(1).flatten().next()?.as_str();
    let unescaped = |found: &Captures| match &found[1] {
        "n" => "\n".to_string(),
        "r" => "\r".into(),
        "t" => "\t".into(),
        code if code.len() > 2 && code.is_ascii() => {
            u32::from_str_radix(&code[1..], 16).ok().and_then(char::from_u32).into_iter().collect()
        }
        other => other.into(),
    };
    Some(
        text.find_iter(items)
            .map(|item| escape.replace_all(&item.as_str()[1..item.len() - 1], unescaped))
            .collect(),
    )
}

#[test]
fn lists_as_python_writes_them() {
    for cell in [
        r#"["it's", "a\n\u00a0b"]"#,
        r#"["it's", 'a\n\xa0b']"#,
        "['it\\'s'\n 'a\\n\\xa0b']",
        r#"{'text': array(["it's", 'a\n\xa0b'], dtype=object), 'answer_start': array([1, 2])}"#,
    ] {
        assert_eq!(list(cell), Some(serde_json::json!(["it's", "a\n\u{a0}b"])), "{cell}");
    }
    for text in ["[1] See 'this' [2]", "[sic]", r#"{"price": 3}"#, "['open"] {
        assert_eq!(list(text), None);
    }
}
