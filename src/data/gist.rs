//! The answer within a wordy response. Small models answer in sentences, however they are asked.

use itertools::Itertools;

use super::score::words;

/// English words that frame an answer, and are no part of it.
const FRAME: &str = "am is are was were be been has have had do does did will would can could may by in on at to for from with \
    as that which who when where because since it its they their he his she her this these there i you called named known \
    located answer approximately around about also not no";
/// These may stand inside an answer, but not at its ends.
const JOINTS: [&str; 3] = ["of", "and", "or"];

const COPULAS: [&str; 4] = ["is", "was", "are", "were"];

/// The first sentence of the answer, past any repeat of the question.
fn sentence(response: &str) -> Option<Vec<&str>> {
    let answer = response.split_once("A:").map_or(response, |(_, answer)| answer);
    let line = answer
        .lines()
        .map(str::trim)
        .find(|line| !words(line).is_empty() && !line.starts_with("Q:") && !line.ends_with('?'))?;
    let is_last =
        |token: &&str| token.ends_with(['.', '!', '?']) && token.len() > 3 && token.matches('.').count() < 2;
    Some(line.split_whitespace().take_while_inclusive(|token| !is_last(token)).collect())
}

/// A run of words that are new to the question: one with a number if that is asked for, or else a
/// name, or else the first that does not just lead up to one. What follows "is" comes first.
pub fn gist(question: &str, response: &str) -> Option<String> {
    let (tokens, asked) = (sentence(response)?, words(question));
    let letters = asked.concat();
    let is_asked = |word: &String| {
        asked.contains(word) || word.len() > 3 && letters.contains(word.trim_end_matches('s'))
    };
    let is_joint = |token: &&str| words(token).iter().all(|word| JOINTS.contains(&&**word));
    let is_old = |token: &&str| {
        !is_joint(token)
            && words(token).iter().all(|word| is_asked(word) || FRAME.split(' ').contains(&&**word))
    };
    let bare = |run: &[&str]| {
        run.join(" ").trim_matches(|c: char| !c.is_alphanumeric() && !"$£€%".contains(c)).to_string()
    };
    if tokens.len() <= 3 && !words(&tokens.join(" ")).iter().any(is_asked) {
        return Some(bare(&tokens));
    }
    let (before, after) =
        tokens.split_at(tokens.iter().position(|token| COPULAS.contains(token)).unwrap_or(0));
    let clauses = [after, before]
        .into_iter()
        .flat_map(|part| part.split_inclusive(|token| token.ends_with([',', ':', ';'])));
    let runs = clauses.flat_map(|clause| clause.split(is_old));
    let runs = runs
        .filter_map(|run| {
            Some(
                &run[run.iter().position(|token| !is_joint(token))?
                    ..=run.iter().rposition(|token| !is_joint(token))?],
            )
        })
        .collect_vec();
    let wants_number =
        ["when", "many", "much", "year"].iter().any(|word| asked.iter().any(|own| own == word));
    let counted = runs.iter().filter(|run| wants_number && run.concat().contains(char::is_numeric));
    let is_name = |token: &&str| token.contains(|c: char| c.is_uppercase() || c.is_numeric());
    let named = counted.chain(&runs).find_map(|run| Some(&run[run.iter().position(is_name)?..]));
    // As in "painted in blue", "relies on fish" and "is a deep, rich red".
    let is_lead_in = |place: usize, run: &[&str]| {
        run.len() == 1
            && (run[0].ends_with("ed")
                || place == 0 && runs.len() > 1 && (before.is_empty() || run[0].ends_with(',')))
    };
    let plain = runs.iter().enumerate().find(|(place, run)| !is_lead_in(*place, run));
    named.or(plain.map(|(_, run)| *run)).map(bare)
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
        (
            "who has the oldest nba team",
            "The oldest team in the National League is the Cavaliers.",
            Some("Cavaliers"),
        ),
        ("when did toyota come to the us", "Toyota came to the United States in 1913.", Some("1913")),
        ("where was the superbowl", "The Super Bowl took place in Miami.", Some("Miami")),
        ("how many seas", "Q: How many seas are there A: 7", Some("7")),
        ("how many seas", "Q: How many Seas?", None),
        ("What does the osprey depend on?", "The osprey relies on fish.", Some("fish")),
        ("What does the bat mainly eat?", "The bat primarily eats nectar from flowers.", Some("nectar")),
        ("What colour is a ruby?", "A ruby is a deep, rich red colour.", Some("rich red")),
        ("What colour is grass?", "Grass is green in summer.", Some("green")),
        ("Is it far?", "No.", Some("No")),
        ("法国的首都？", "巴黎。", Some("巴黎")),
        ("What is the capital of France?", "The capital of France is", None),
        ("Why?", " . ", None),
    ] {
        assert_eq!(gist(question, response).as_deref(), expected, "{response}");
    }
}
