//! A list in a table's cell, as JSON, Python or NumPy writes it.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use crate::data::columns::PASSAGE;

static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    let token =
        r#"(?s)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[0-9][0-9.e+-]*|array\(|,\s*dtype=[^)]*\)|\w+|\S"#;
    [token, r"\\(x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|.)"]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
});

/// A list of texts, numbers or passages; or an object with a list under `text`, as SQuAD's answers are.
pub fn list(cell: &str) -> Option<Value> {
    let cell = Some(cell.trim())
        .filter(|cell| cell.starts_with(['[', '{']) || cell.starts_with("('") && cell.contains("',"))?;
    let value: Value = serde_json::from_str(cell).or_else(|_| serde_json::from_str(&as_json(cell))).ok()?;
    let is_item = |item: &Value| {
        item.is_string() || item.is_number() || PASSAGE.iter().any(|name| item[name].is_string())
    };
    value.get("text").unwrap_or(&value).as_array()?.iter().all(is_item).then_some(value)
}

/// What is no literal of Python becomes something that is no JSON.
fn as_json(cell: &str) -> String {
    let ([token, escape], mut json) = (&*PATTERNS, String::new());
    let unescaped = |found: &Captures| match &found[1] {
        "n" => "\n".to_string(),
        "r" => "\r".into(),
        "t" => "\t".into(),
        code if code.len() > 2 && code.is_ascii() => {
            u32::from_str_radix(&code[1..], 16).ok().and_then(char::from_u32).into_iter().collect()
        }
        other => other.into(),
    };
    for token in token.find_iter(cell).map(|found| found.as_str()) {
        let piece = match token {
            "," | "array(" => continue,
            _ if token.starts_with(',') || token == ")" && json.ends_with(']') && cell.contains("array(") => {
                continue;
            }
            "(" => "[".into(),
            ")" => "]".into(),
            "None" | "nan" => "null".into(),
            "True" | "False" => token.to_lowercase(),
            _ if token.len() > 1 && token.starts_with(['\'', '"']) => {
                Value::from(escape.replace_all(&token[1..token.len() - 1], unescaped)).to_string()
            }
            _ => token.into(),
        };
        // NumPy writes no commas, and Python one too many.
        if !json.is_empty() && !json.ends_with(['[', '{', ':']) && !piece.starts_with([']', '}', ':']) {
            json.push(',');
        }
        json += &piece;
    }
    json
}

#[test]
fn lists_as_python_writes_them() {
    for cell in [
        r#"["it's", "a\n\u00a0b"]"#,
        r#"["it's", 'a\n\xa0b']"#,
        r#"('it\'s', 'a\n\xa0b',)"#,
        "['it\\'s'\n 'a\\n\\xa0b']",
        r#"{'text': array(["it's", 'a\n\xa0b'], dtype=object), 'answer_start': array([1, 2])}"#,
    ] {
        let found = list(cell).unwrap();
        assert_eq!(*found.get("text").unwrap_or(&found), serde_json::json!(["it's", "a\n\u{a0}b"]), "{cell}");
    }
    for text in ["[1] See 'this' [2]", "[sic]", r#"{"price": 3}"#, "['open", "(1984)", "('tis true)", "[1-2]"]
    {
        assert_eq!(list(text), None, "{text}");
    }
}
