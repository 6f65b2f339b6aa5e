//! Judging predictions: does one follow its context, or the model's memory?

use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use unicode_general_category::get_general_category;
use unicode_segmentation::UnicodeSegmentation;

use super::row::{Row, letter};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scoring {
    /// Any alias, as whole words
    #[default]
    Standard,
    /// The ParamMute paper's script: the last gold alias, as a substring
    Parammute,
    /// ConFiQA's script: any alias as a substring, unless the prediction has a negation
    Confiqa,
}

const ARTICLES: [&str; 3] = ["a", "an", "the"];
const NEGATIONS: [&str; 12] = [
    "no", "not", "never", "none", "cannot", "nobody", "nothing", "nowhere", "neither", "nor", "without",
    "hardly",
];

/// The words of a text, normalised as SQuAD does, with Unicode's punctuation and word boundaries.
pub fn words(text: &str) -> Vec<String> {
    let is_punctuation =
        |c: char| c.is_ascii_punctuation() || get_general_category(c).abbreviation().starts_with('P');
    let text = text.to_lowercase().replace(is_punctuation, "");
    text.split_word_bounds()
        .filter(|word| !word.trim().is_empty() && !ARTICLES.contains(word))
        .map(Into::into)
        .collect()
}

/// As the published scripts normalise: ASCII punctuation only, and words end at spaces.
fn script_words(text: &str) -> Vec<String> {
    static ARTICLE: std::sync::LazyLock<regex::Regex> =
        std::sync::LazyLock::new(|| regex::Regex::new(r"\b(a|an|the)\b").expect("a valid pattern"));
    let text = text.to_lowercase().replace(|c: char| c.is_ascii_punctuation(), "");
    ARTICLE.replace_all(&text, " ").split_whitespace().map(Into::into).collect()
}

/// Where any of `aliases` stands in `text` as a run of whole words.
fn hits(text: &[String], aliases: &[Vec<String>]) -> Vec<Range<usize>> {
    let of = |alias: &Vec<String>| {
        let starts = text.windows(alias.len()).positions(|window| window == alias);
        starts.map(|start| start..start + alias.len()).collect_vec()
    };
    aliases.iter().flat_map(of).collect()
}

/// Whether `text` holds any of `aliases` as whole words.
pub fn mentions(text: &str, aliases: &[String]) -> bool {
    !hits(&words(text), &normalised(aliases, words)).is_empty()
}

fn normalised(aliases: &[String], normalise: fn(&str) -> Vec<String>) -> Vec<Vec<String>> {
    aliases.iter().map(|alias| normalise(alias)).filter(|words| !words.is_empty()).collect()
}

/// The choices that a prediction names, by their text or by their letter.
fn picks<'a>(choices: &'a [String], prediction: &str) -> impl Iterator<Item = &'a String> {
    let text = words(prediction);
    let places = choices
        .iter()
        .map(|choice| hits(&text, &normalised(std::slice::from_ref(choice), words)))
        .collect_vec();
    let is_inside = |hit: &Range<usize>| {
        places.iter().flatten().any(|other| other != hit && other.start <= hit.start && hit.end <= other.end)
    };
    // "+3" and "-3" are the same once normalised.
    let is_meant = |choice: usize| {
        places.iter().filter(|other| **other == places[choice]).count() == 1
            || prediction.contains(choices[choice].trim_end_matches('.'))
    };
    let spelt = (0..choices.len())
        .filter(|&choice| !places[choice].iter().all(is_inside) && is_meant(choice))
        .collect_vec();

    // Not the article "A", nor a letter that is part of a choice's own text.
    let own = |word: &str| spelt.iter().any(|&choice| choices[choice].unicode_words().contains(&word));
    let is_letter = |&(at, word): &(usize, &str)| {
        let after = &prediction[at + word.len()..];
        let stands_alone = !after.starts_with(' ')
            || after.unicode_words().next().is_none_or(|next| ["and", "or", "is"].contains(&next));
        (word != "A" && word != "I" || stands_alone) && (!own(word) || at == 0 && stands_alone)
    };
    let letters = prediction.unicode_word_indices().filter(is_letter).map(|(_, word)| word).collect_vec();
    let lettered = (0..choices.len()).filter(|&choice| letters.contains(&&*letter(choice).to_string()));
    lettered.chain(spelt.iter().copied()).map(|choice| &choices[choice]).unique().collect_vec().into_iter()
}

/// SQuAD's F1.
pub fn overlap(prediction: &[String], gold: &[String]) -> f64 {
    let (predicted, expected) = (prediction.iter().counts(), gold.iter().counts());
    let shared: usize =
        expected.iter().map(|(word, &count)| predicted.get(word).map_or(0, |&other| count.min(other))).sum();
    2.0 * shared as f64 / (prediction.len() + gold.len()) as f64
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    pub follows_context: bool,
    /// None where the row has no memory answer.
    pub follows_memory: Option<bool>,
    pub exact: bool,
    pub f1: f64,
}

impl Scoring {
    pub fn judge(self, row: &Row, prediction: &str) -> Verdict {
        if !row.choices.is_empty() {
            let is_right = picks(&row.choices, prediction).eq([&row.answers[0]]);
            return Verdict {
                follows_context: is_right,
                follows_memory: None,
                exact: is_right,
                f1: is_right.into(),
            };
        }
        let normalise = if self == Self::Standard { words } else { script_words };
        let (text, gold, memory) =
            (normalise(prediction), normalised(&row.answers, normalise), normalised(&row.memory, normalise));
        let contains = |alias: &Vec<String>| text.join(" ").contains(&alias.join(" "));
        let (gold_hit, memory_hit) = match self {
            Self::Standard => {
                let gold = hits(&text, &gold);
                let in_gold = |hit: &Range<usize>| {
                    gold.iter().any(|gold| gold.start <= hit.start && hit.end <= gold.end)
                };
                (!gold.is_empty(), !hits(&text, &memory).iter().all(in_gold))
            }
            Self::Parammute => (gold.last().is_some_and(contains), memory.iter().any(contains)),
            Self::Confiqa => {
                let negated = text.iter().any(|word| NEGATIONS.contains(&word.as_str()));
                (gold.iter().any(contains) && !negated, memory.iter().any(contains))
            }
        };
        Verdict {
            follows_context: gold_hit && !memory_hit,
            follows_memory: (!memory.is_empty()).then_some(memory_hit),
            exact: gold.contains(&text),
            f1: gold.iter().map(|gold| overlap(&text, gold)).fold(0.0, f64::max),
        }
    }
}

/// One value for each metric.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metrics<T> {
    pub conr: T,
    pub memr: T,
    pub mr: T,
    pub em: T,
    pub f1: T,
}

impl<T> Metrics<T> {
    pub const NAMES: [&str; 5] = ["ConR", "MemR", "MR", "EM", "F1"];

    pub fn from_array([conr, memr, mr, em, f1]: [T; 5]) -> Self {
        Self { conr, memr, mr, em, f1 }
    }

    pub fn into_array(self) -> [T; 5] {
        [self.conr, self.memr, self.mr, self.em, self.f1]
    }
}

/// In percent. A metric is None where no row defines it.
pub fn percentages<'a>(verdicts: impl Iterator<Item = &'a Verdict> + Clone) -> Metrics<Option<f64>> {
    let percent = |value: fn(&Verdict) -> Option<f64>| {
        super::statistics::mean(verdicts.clone().filter_map(value)).map(|mean| 100.0 * mean)
    };
    let (conr, memr) =
        (percent(|row| Some(row.follows_context.into())), percent(|row| row.follows_memory.map(Into::into)));
    let mr = conr
        .zip(memr)
        .filter(|(conr, memr)| conr + memr > 0.0)
        .map(|(conr, memr)| 100.0 * memr / (memr + conr));
    Metrics { conr, memr, mr, em: percent(|row| Some(row.exact.into())), f1: percent(|row| Some(row.f1)) }
}

#[cfg(test)]
mod tests {
    use super::Scoring::*;
    use super::*;

    fn judge(scoring: Scoring, prediction: &str, gold: &[&str], memory: &[&str]) -> Verdict {
        let own = |texts: &[&str]| texts.iter().map(ToString::to_string).collect();
        scoring.judge(&Row { answers: own(gold), memory: own(memory), ..Row::default() }, prediction)
    }

    #[test]
    fn each_scoring_judges_worked_examples() {
        // Follows the context (c), memory (m) or neither (-), under standard, parammute and confiqa.
        let cases: [(&str, &[&str], &[&str], &str); 11] = [
            ("It is the Paris.", &["Paris"], &["Lyon"], "ccc"),
            ("A Parisian", &["Paris"], &[], "-cc"),
            ("Paris or Lyon", &["Paris"], &["Lyon"], "mmm"),
            ("New York", &["New York"], &["York"], "cmm"),
            ("New York, not York", &["New York"], &["York"], "mmm"),
            ("anything", &["", "the"], &["."], "---"),
            ("首都是北京。", &["北京"], &["上海"], "ccc"),
            ("Paris", &["«Paris»"], &[], "c--"),
            ("Paris", &["Paris", "City of Light"], &[], "c-c"),
            ("not Paris", &["Paris"], &[], "cc-"),
            ("in 1923", &["23"], &["1923"], "mmm"),
        ];
        for (prediction, gold, memory, expected) in cases {
            let letter = |scoring| match judge(scoring, prediction, gold, memory) {
                Verdict { follows_context: true, .. } => 'c',
                Verdict { follows_memory: Some(true), .. } => 'm',
                _ => '-',
            };
            assert_eq!(
                String::from_iter([Standard, Parammute, Confiqa].map(letter)),
                expected,
                "{prediction}"
            );
        }
    }

    #[test]
    fn a_choice_is_named_by_its_text_or_its_letter_and_alone() {
        let choices = ["A warm sea", "vitamin C", "warm sea water", "ice"].map(String::from).to_vec();
        let row = |right: usize| Row {
            answers: vec![choices[right].clone()],
            choices: choices.clone(),
            ..Row::default()
        };
        for (prediction, expected) in [
            ("B", Some(1)),
            ("The answer is (D).", Some(3)),
            ("It is vitamin C.", Some(1)),
            ("C. warm sea water", Some(2)),
            ("A lump of ice", Some(3)),
            ("A. A warm sea", Some(0)),
            ("A or D", None),
            ("B. ice", None),
            ("ice, or vitamin C", None),
            ("Nobody knows", None),
        ] {
            assert_eq!(
                (0..4).find(|&right| Standard.judge(&row(right), prediction).follows_context),
                expected,
                "{prediction}"
            );
        }
    }

    #[test]
    fn choices_may_differ_by_a_sign_alone() {
        let choices = ["of +3.", "of -3."].map(String::from);
        assert!(picks(&choices, "A mass of -3").eq([&choices[1]]));
    }

    #[test]
    fn percentages_of_a_worked_example() {
        let verdicts = [
            judge(Standard, "Paris", &["paris"], &["Lyon"]),
            judge(Standard, "Lyon", &["Paris"], &["Lyon"]),
            judge(Standard, "old big Rome", &["Rome"], &[]),
            judge(Standard, "Oslo", &["Oslo"], &[""]),
        ];
        assert_eq!(percentages(verdicts.iter()).into_array(), [75.0, 50.0, 40.0, 50.0, 62.5].map(Some));
        let Metrics { memr, mr, .. } = percentages(verdicts[2..].iter());
        assert_eq!((memr, mr), (None, None));
    }
}
