//! The answer within a wordy response. Small models answer in sentences, however they are asked.

use std::collections::HashSet;

use itertools::Itertools;

use super::score::words;

/// English words that frame an answer, and are no part of it.
const FRAME: &str = "am is are was were be been has have had do does did will would can could may by in on at to for from with \
    as that which who when where because since it its they their he his she her this these there i you called named known \
    located answer approximately around about also not no";
/// These may stand inside an answer, but not at its ends.
const JOINTS: [&str; 3] = ["of", "and", "or"];

/// Of the first sentence's runs of words that are new to the question, the first with a name or a
/// number, or else the first that is not just a verb. None if the response only repeats the question.
pub fn gist(question: &str, response: &str) -> Option<String> {
    let line = response
        .lines()
        .map(|line| line.trim().trim_start_matches("A:"))
        .find(|line| !words(line).is_empty())?;
    let ends_sentence =
        |token: &&str| token.ends_with(['.', '!', '?']) && token.len() > 3 && token.matches('.').count() < 2;
    let tokens = line.split_whitespace().take_while_inclusive(|token| !ends_sentence(token)).collect_vec();
    let asked: HashSet<String> = words(&question.replace("'s", "")).into_iter().collect();
    let is_joint = |token: &&str| words(token).iter().all(|word| JOINTS.contains(&&**word));
    let is_old = |token: &&str| {
        words(&token.replace("'s", ""))
            .iter()
            .all(|word| asked.contains(word) || FRAME.split(' ').contains(&&**word))
    };
    let bare = |run: &[&str]| {
        run.join(" ").trim_matches(|c: char| !c.is_alphanumeric() && !"$£€%".contains(c)).to_string()
    };
    if tokens.len() <= 3
        && tokens.iter().all(|token| is_joint(token) || !asked.contains(&words(token).concat()))
    {
        return Some(bare(&tokens));
    }
    let clauses = tokens.split_inclusive(|token| token.ends_with([',', ':', ';']));
    let runs = clauses.flat_map(|clause| clause.split(|token| is_old(token) && !is_joint(token)));
    let runs = runs
        .filter_map(|run| {
            Some(
                &run[run.iter().position(|token| !is_joint(token))?
                    ..=run.iter().rposition(|token| !is_joint(token))?],
            )
        })
        .collect_vec();
    let named = runs.iter().find_map(|run| {
        Some(
            &run[run
                .iter()
                .position(|token| token.contains(|c: char| c.is_uppercase() || c.is_numeric()))?..],
        )
    });
    named.or(runs.iter().copied().find(|run| run.len() > 1 || !run[0].ends_with("ed"))).map(bare)
}

#[test]
fn the_gist_of_worked_examples() {
    for (question, response, expected) in [
        ("What is the capital of France?", "The capital of France is Paris.", Some("Paris")),
        (
            "Who wrote Hamlet?",
            "Hamlet was written by William Shakespeare, in 1600. It is long.",
            Some("William Shakespeare"),
        ),
        ("Who wrote it?", "A: J. K. Rowling", Some("J. K. Rowling")),
        (
            "Which country is Ohio in?",
            "Ohio is in the United States of America.",
            Some("United States of America"),
        ),
        ("What colour is France's sky?", "France's sky is painted in deep blue", Some("deep blue")),
        ("Is it far?", "No.", Some("No")),
        ("法国的首都？", "巴黎。", Some("巴黎")),
        ("What is the capital of France?", "The capital of France is", None),
        ("Why?", " . ", None),
    ] {
        assert_eq!(gist(question, response).as_deref(), expected, "{response}");
    }
}
