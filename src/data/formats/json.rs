//! JSON Lines and JSON arrays.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use regex::{Captures, Regex};
use serde_json::{Deserializer, Value, value::RawValue};

use super::{Fields, Lines, Record, Take};

pub fn read(path: &Path, text: &str, take: Take) -> Result<()> {
    let text = &*without_nan(text)?;
    let malformed =
        |error| anyhow!("{}: {error}; it must be JSON Lines or a JSON array of rows", path.display());
    let mut lines = Lines::of(text);
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(malformed)?;
        let is_array = value.get().starts_with('[');
        for raw in if is_array { serde_json::from_str(value.get()).map_err(malformed)? } else { vec![value] }
        {
            let line = lines.at(raw.get().as_ptr().addr() - text.as_ptr().addr());
            let fields = match serde_json::from_str(raw.get()) {
                Ok(Value::Object(fields)) => fields,
                Ok(_) => bail!(
                    r#"{}, line {line}: a row must be an object, like {{"question": …, "context": …, "answers": […]}}"#,
                    path.display()
                ),
                Err(error) => bail!("{}, in the row that starts at line {line}: {error}", path.display()),
            };
            if !take(Record { line: Some(line), spelt: spelt(&fields, raw)?, fields })? {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Python writes a missing value as `NaN`, which is not JSON.
fn without_nan(text: &str) -> Result<Cow<'_, str>> {
    if !text.contains("NaN") {
        return Ok(text.into());
    }
    let unless_quoted =
        |found: &Captures| if &found[0] == "NaN" { "null".into() } else { found[0].to_string() };
    Ok(Regex::new(r#""(?:[^"\\]|\\.)*"|NaN"#)?.replace_all(text, unless_quoted))
}

/// An answer of 1.50 is not that of 1.5.
fn spelt(fields: &Fields, raw: &RawValue) -> Result<Fields> {
    fn spell(raw: &RawValue) -> Result<Value> {
        Ok(match serde_json::from_str(raw.get())? {
            Value::Number(_) => raw.get().into(),
            Value::Array(_) => {
                serde_json::from_str::<Vec<_>>(raw.get())?.into_iter().map(spell).collect::<Result<_>>()?
            }
            other => other,
        })
    }
    let has_fraction =
        |value: &Value| value.is_f64() || value.as_array().is_some_and(|list| list.iter().any(Value::is_f64));
    if !fields.values().any(has_fraction) {
        return Ok(Fields::new());
    }
    let raw: HashMap<String, &RawValue> = serde_json::from_str(raw.get())?;
    raw.into_iter()
        .filter(|(name, _)| has_fraction(&fields[name]))
        .map(|(name, raw)| Ok((name, spell(raw)?)))
        .collect()
}
