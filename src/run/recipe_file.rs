//! Finding a recipe, and reading it strictly.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use toml::{Table, Value};

use super::recipe::Recipe;
use crate::data::source;
use crate::files;

/// Each of these names with the text of its file in a folder of the project.
macro_rules! shipped {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../", $folder, "/", $name, ".toml")))),*]
    };
}
pub(super) use shipped;

pub const SHIPPED: &[(&str, &str)] = shipped!("recipes":
    "starter", "smollm2-135m", "smollm2-360m", "llama3-8b-recommended", "llama3-8b", "llama3.2-1b", "qwen2.5-0.5b",
    "sft", "kaft", "c-dpo", "ddr"
);

/// Keys that say the same thing in two ways.
const EITHER_OR: [[&str; 2]; 2] = [["mute.layers", "mute.count"], ["train.epochs", "train.steps"]];

/// A recipe's values by their dotted keys.
type Settings = BTreeMap<String, Value>;

/// The text of the file `name`, or else of the shipped one; `kind` is what errors call it.
pub(super) fn find(name: &str, kind: &str, shipped: &[(&str, &str)]) -> Result<String> {
    let file = [name.into(), format!("{name}.toml")].into_iter().find(|file| Path::new(file).is_file());
    match (&file, shipped.iter().find(|(shipped, _)| *shipped == stem(name) && !name.contains('/'))) {
        (Some(file), _) => files::read_text(file.as_ref()),
        (None, Some((_, text))) => Ok(text.to_string()),
        (None, None) => bail!(
            "there is no {kind} {name}; give a file or one of {}",
            shipped.iter().map(|each| each.0).format(", ")
        ),
    }
}

/// `name` is a file or a shipped recipe. Each of `changes` is `KEY=VALUE`.
pub fn load(name: &str, changes: &[String]) -> Result<Recipe> {
    let text = find(name, "recipe", SHIPPED)?;
    let read = || {
        let mut settings = Settings::new();
        for (key, value) in flatten(text.parse()?) {
            set(&mut settings, &key, value, Path::new(name).parent().unwrap_or(Path::new("")))?;
        }
        for change in changes {
            apply(&mut settings, change).with_context(|| format!("--set {change}"))?;
        }
        if let Some([a, b]) = EITHER_OR.iter().find(|pair| pair.iter().all(|key| settings.contains_key(*key)))
        {
            bail!("give `{a}` or `{b}`, not both");
        }
        let recipe = to_recipe(&settings)?;
        recipe.check().map(|()| recipe)
    };
    read().with_context(|| format!("recipe {name}"))
}

/// A recipe's name without its folder and suffix.
pub fn stem(name: &str) -> &str {
    let file = Path::new(name).file_name().and_then(|file| file.to_str()).unwrap_or(name);
    file.strip_suffix(".toml").unwrap_or(file)
}

/// Each key in which two recipes differ, as `key: old → new`.
pub fn differences(old: &Recipe, new: &Recipe) -> Result<Vec<String>> {
    let [old, new] = [flatten(Table::try_from(old)?), flatten(Table::try_from(new)?)];
    let show = |value: Option<&Value>| value.map_or("unset".into(), ToString::to_string);
    let keys = old.keys().chain(new.keys()).unique().filter(|key| old.get(*key) != new.get(*key));
    Ok(keys.map(|key| format!("{key}: {} → {}", show(old.get(key)), show(new.get(key)))).collect())
}

pub(super) fn flatten(table: Table) -> Settings {
    let entries = |(key, value)| match value {
        Value::Table(table) => {
            flatten(table).into_iter().map(|(inner, value)| (format!("{key}.{inner}"), value)).collect()
        }
        value => vec![(key, value)],
    };
    table.into_iter().flat_map(entries).collect()
}

fn apply(settings: &mut Settings, change: &str) -> Result<()> {
    let (key, text) = change.split_once('=').context("write it as KEY=VALUE")?;
    // A shell strips the quotes of a string, so what is not TOML is taken as one.
    let value = text.trim().parse().or_else(|_| {
        let is_list = text.starts_with('[') || key == "mute.layers";
        ensure!(
            !is_list,
            "write a list as in TOML, like [19, 20] or [\"a\", \"b\"], and quote it for the shell"
        );
        Ok(Value::String(text.into()))
    })?;
    for (key, value) in flatten(Table::from_iter([(key.trim().into(), value)])) {
        settings.retain(|other, _| {
            !EITHER_OR.iter().any(|pair| pair.contains(&key.as_str()) && pair.contains(&other.as_str()))
        });
        set(settings, &key, value, Path::new(""))?;
    }
    Ok(())
}

/// Sets a known key. Its paths, which are relative to `folder`, become absolute.
fn set(settings: &mut Settings, key: &str, mut value: Value, folder: &Path) -> Result<()> {
    check_key(key)?;
    if ["data.train", "data.eval", "eval.tasks", "export.formats", "mute.layers"].contains(&key)
        && !value.is_array()
    {
        value = Value::Array(vec![value]);
    }
    let paths = match &mut value {
        Value::Array(values) => values.iter_mut().collect(),
        value => vec![value],
    };
    for path in paths {
        let Value::String(path) = path else { continue };
        let joined = folder.join(files::expand_home(path));
        let is_path = match key {
            "data.train" | "data.eval" | "eval.tasks" | "lora.init" => source::is_path(path, folder),
            "model" => joined.is_dir(),
            _ => false,
        };
        if is_path {
            *path = std::fs::canonicalize(&joined)
                .or_else(|_| std::path::absolute(&joined))?
                .display()
                .to_string();
        }
    }
    settings.insert(key.into(), value);
    Ok(())
}

pub fn known_keys() -> Vec<String> {
    // JSON keeps the keys that have no value, which TOML drops.
    fn keys(value: &serde_json::Value) -> Vec<String> {
        let of = |(name, value): (&String, &serde_json::Value)| match value.is_object() {
            true => keys(value).iter().map(|key| format!("{name}.{key}")).collect(),
            false => vec![name.clone()],
        };
        value.as_object().into_iter().flatten().flat_map(of).collect()
    }
    keys(&serde_json::json!(Recipe::default()))
}

fn check_key(key: &str) -> Result<()> {
    let known = known_keys();
    if known.iter().any(|known| known == key) {
        return Ok(());
    }
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_string();
    let likeness =
        |known: &str| strsim::jaro_winkler(known, key) + strsim::jaro_winkler(&last(known), &last(key));
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).expect("recipes have keys");
    bail!("the key `{key}` is unknown; the nearest known key is `{nearest}`")
}

fn to_recipe(settings: &Settings) -> Result<Recipe> {
    let text: String = settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
    let recipe = serde_path_to_error::deserialize(toml::Deserializer::parse(&text)?)
        .map_err(|error| anyhow!("`{}`: {}", error.path(), error.inner().message()))?;
    // The TOML library drops what a list has beyond a pair.
    for (key, read) in flatten(Table::try_from(&recipe)?) {
        let lists = read.as_array().zip(settings.get(&key).and_then(Value::as_array));
        ensure!(lists.is_none_or(|(read, given)| read.len() == given.len()), "`{key}` takes two values");
    }
    Ok(recipe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shipped_recipes_load_with_or_without_their_suffix() {
        for (name, _) in SHIPPED {
            assert_eq!(load(name, &[]).unwrap(), load(&format!("{name}.toml"), &[]).unwrap());
        }
    }

    #[test]
    fn a_change_replaces_the_other_way_of_saying_it() {
        let recipe =
            load("llama3-8b", &["train.epochs=1".into(), "mute.layers=[3]".into(), "model=a/b".into()])
                .unwrap();
        assert_eq!(
            (recipe.train.epochs, recipe.train.steps, recipe.mute.count, &*recipe.model),
            (Some(1), None, None, "a/b")
        );
    }

    #[test]
    fn mistakes_name_their_key() {
        for (change, expected) in [
            ("train.learning_rte=1", "nearest known key is `train.learning_rate`"),
            ("rank=8", "nearest known key is `lora.rank`"),
            ("train.batch_size=many", "`train.batch_size`: invalid type"),
            ("train.batch_size=0", "`train.batch_size` must be at least 1"),
            ("train.schedule=linear", "expected `constant` or `cosine`"),
            ("mute.lambda=nan", "`mute.lambda` must be a number"),
            ("loss.margin=[1, 2, 3]", "`loss.margin`"),
            ("prompt.with_context='{question}'", "must hold {context}"),
        ] {
            let message = format!("{:#}", load("starter", &[change.into()]).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn every_key_is_documented() {
        let page = include_str!("../../docs/recipes.md");
        assert_eq!(known_keys().into_iter().find(|key| !page.contains(&format!("`{key}`"))), None);
    }
}
