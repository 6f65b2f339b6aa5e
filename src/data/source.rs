//! Where rows come from: JSON Lines or JSON arrays, on disk, on the Hub or in the binary.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::value::RawValue;

use super::row::{Needs, Row};
use crate::{files, hub};

const BUILT_IN: [(&str, &str); 2] = [
    ("builtin:starter-train", include_str!("../../datasets/starter-train.jsonl")),
    ("builtin:starter-test", include_str!("../../datasets/starter-test.jsonl")),
];
const HUB: &str = "hf://datasets/";

/// The rows of one file.
#[derive(Clone)]
pub struct Set {
    pub name: String,
    pub rows: Vec<Row>,
}

pub fn is_path(source: &str) -> bool {
    !source.starts_with("builtin:") && !source.starts_with(HUB)
}

/// The first `limit` rows of each file that `sources` name.
pub fn read(sources: &[String], limit: Option<usize>, needs: Needs) -> Result<Vec<Set>> {
    let mut sets = Vec::new();
    for source in sources {
        if let Some(name) = source.strip_prefix("builtin:") {
            let (_, text) = (BUILT_IN.iter().find(|(known, _)| known == source)).with_context(|| {
                format!("{source} is unknown; there are {} and {}", BUILT_IN[0].0, BUILT_IN[1].0)
            })?;
            sets.push(Set { name: name.into(), rows: parse(source, text, limit, needs)? });
            continue;
        }
        for path in source.strip_prefix(HUB).map_or_else(|| Ok(vec![source.into()]), download)? {
            let rows = parse(&path.display().to_string(), &files::read_text(&path)?, limit, needs)?;
            sets.push(Set { name: path.file_stem().unwrap_or_default().to_string_lossy().into(), rows });
        }
    }
    Ok(sets)
}

/// `address` is `owner/name` for all the JSON files of a data set, or `owner/name/path` for one.
fn download(address: &str) -> Result<Vec<PathBuf>> {
    fn json_files(path: &Path) -> Result<Vec<PathBuf>> {
        if path.is_dir() {
            return files::list(path)?
                .iter()
                .try_fold(Vec::new(), |all, path| Ok([all, json_files(path)?].concat()));
        }
        let is_json = path.extension().is_some_and(|extension| extension == "json" || extension == "jsonl");
        Ok(Vec::from_iter((is_json && !path.ends_with("dataset_infos.json")).then(|| path.into())))
    }
    if let Some((split, _)) = address.match_indices('/').nth(1) {
        let (id, file) = (&address[..split], &address[split + 1..]);
        return Ok(vec![hub::download(hub::Kind::Dataset, id, &[file])?.join(file)]);
    }
    let paths = json_files(&hub::download(hub::Kind::Dataset, address, &["*.json", "*.jsonl"])?)?;
    ensure!(
        !paths.is_empty(),
        "{HUB}{address} has no JSON files; convert it to JSON Lines and give that file"
    );
    Ok(paths)
}

fn parse(name: &str, text: &str, limit: Option<usize>, needs: Needs) -> Result<Vec<Row>> {
    let limit = limit.unwrap_or(usize::MAX);
    let values: Result<Vec<&RawValue>, _> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text).into_iter().take(limit).collect()
    };
    let values =
        values.map_err(|error| anyhow!("{name}: {error}; it must be JSON Lines or a JSON array of rows"))?;
    ensure!(!values.is_empty(), "{name} has no rows");
    let row = |value: &RawValue| match serde_json::from_str(value.get())? {
        serde_json::Value::Object(fields) => Row::new(fields, needs),
        _ => bail!(r#"a row must be an object, like {{"question": …, "context": …, "answers": […]}}"#),
    };
    let line =
        |value: &RawValue| text[..value.get().as_ptr().addr() - text.as_ptr().addr()].split('\n').count();
    let rows = values.into_iter().take(limit).enumerate();
    rows.map(|(index, value)| {
        row(value).with_context(|| format!("{name}, line {} (row {})", line(value), index + 1))
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::data::score::words;

    fn one(text: &str) -> Result<Row> {
        Ok(parse("rows.jsonl", text, None, Needs::Prompt)?.remove(0))
    }

    #[test]
    fn layouts_give_the_same_row() {
        for text in [
            r#"{"question": "When?", "context": "In 1984.", "answers": ["1984"]}"#,
            "\r\n[\r\n{\"question\": \"When?\", \"context\": \"In 1984.\", \"answer\": 1984}]\r\n",
            r#"{"question": "When?", "cf_context": "In 1984.", "orig_context": "In 1950.", "cf_answer": "1984"}"#,
            r#"{"rag_input": "In 1984.\nQ: When?\nA: ", "raw_input": "Q: When?\nA: ", "output": "1984"}"#,
        ] {
            let row = one(text).unwrap();
            assert_eq!(
                (&*row.question, &*row.context, &*row.answers),
                ("When?", "In 1984.", &["1984".to_string()][..])
            );
        }
    }

    #[test]
    fn confiqa_brings_both_sides_aliases() {
        let row = one(r#"{"question": "q", "cf_context": "c", "cf_answer": "A", "cf_alias": ["B"], "orig_answer": "X", "orig_alias": ["Y"]}"#).unwrap();
        assert_eq!([row.answers, row.memory], [["A", "B"], ["X", "Y"]]);
    }

    #[test]
    fn a_bad_row_names_its_file_line_and_field() {
        let good = r#"{"question": "q", "context": "c", "answer": "a"}"#;
        for (bad, expected) in [
            (
                r#"{"question": "q", "answer": "a"}"#,
                "rows.jsonl, line 3 (row 2): the field `context` is missing",
            ),
            (r#"{"question": "q", "context": "c", "answers": []}"#, "line 3 (row 2): it has no answer"),
            (
                r#"{"question": "q", "context": "c", "answer": "a", "pred": "p", "is_faithful": 2}"#,
                "`is_faithful` must be",
            ),
            (r#"{"question": "q" "context"}"#, "at line 3"),
        ] {
            let message = format!("{:#}", one(&format!("{good}\n\n{bad}\n")).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn the_starters_sets_share_no_subject_and_no_wording() {
        let sets = read(&BUILT_IN.map(|(name, _)| name.into()), None, Needs::Prompt).unwrap();
        let [train, test] = [0, 1].map(|set| {
            let mut seen = HashSet::new();
            for row in &sets[set].rows {
                seen.insert(words(row.fields["subject"].as_str().unwrap()));
                for text in [&row.question, &row.context] {
                    seen.extend(words(text).windows(6).map(<[_]>::to_vec));
                }
            }
            seen
        });
        assert_eq!(train.intersection(&test).next(), None);
    }
}
