//! Counterfactual rows: the answer is swapped for another of its kind, in context and target alike.

use itertools::Itertools;
use rand::seq::{IndexedRandom, SliceRandom};
use regex::{NoExpand, Regex};

use super::row::Row;
use super::score::{mentions, words};
use super::statistics::random;

pub(super) fn form(answer: &str) -> &'static str {
    match () {
        _ if answer.len() == 4 && answer.parse::<u32>().is_ok() => "year",
        _ if !answer.contains(char::is_alphabetic) => "number",
        _ if answer.contains(char::is_numeric) => "date or measure",
        _ if answer.starts_with(char::is_uppercase) => "name",
        _ => "phrase",
    }
}

/// An answer's form, and the word that asks for it.
fn kind(row: &Row) -> (&'static str, Option<String>) {
    let asks = |word: &String| ["who", "where", "when", "why", "how"].contains(&&**word);
    (form(row.answers[0].trim()), words(&row.question).into_iter().find(asks))
}

/// Finds any of a row's answers as whole words, in any letter case.
pub(super) fn finder(row: &Row) -> Option<Regex> {
    let aliases = row.answers.iter().map(|answer| answer.trim()).filter(|answer| !words(answer).is_empty());
    let any = aliases.sorted_by_key(|alias| usize::MAX - alias.len()).map(regex::escape).join("|");
    Regex::new(&format!(r"(?i)\b{{start-half}}(?:{any})\b{{end-half}}")).ok()
}

/// Swaps the answers of up to this `share` of the rows, for those of other rows. Gives their number.
pub fn swap_answers(rows: &mut [Row], share: f64, seed: u64) -> usize {
    let wanted = (share * rows.len() as f64).round() as usize;
    let mut order = (0..rows.len())
        .filter(|&row| rows[row].choices.is_empty() && !words(&rows[row].answers[0]).is_empty())
        .collect_vec();
    let pools =
        order.iter().map(|&row| (kind(&rows[row]), rows[row].answers[0].trim().to_string())).into_group_map();
    let mut random = random(seed, "swapped answers");
    order.shuffle(&mut random);
    let swap = |index: usize| {
        let row = &mut rows[index];
        let old = finder(row)?;
        let is_new =
            |answer: &&String| !old.is_match(answer) && !mentions(&row.context, std::slice::from_ref(answer));
        let new = pools[&kind(row)]
            .sample(&mut random, 10)
            .find(is_new)
            .filter(|_| old.is_match(&row.context) && !old.is_match(&row.question))?;
        row.context = old.replace_all(&row.context, NoExpand(new)).into();
        (row.memory, row.label) = (std::mem::replace(&mut row.answers, vec![new.clone()]), None);
        Some(())
    };
    order.into_iter().filter_map(swap).take(wanted).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(question: &str, context: &str, answer: &str) -> Row {
        Row {
            question: question.into(),
            context: context.into(),
            answers: vec![answer.into()],
            ..Row::default()
        }
    }

    #[test]
    fn an_answer_is_swapped_everywhere_for_one_of_its_kind() {
        let mut rows = [
            row("Who won?", "Ann won. Annette lost to ANN.", "Ann"),
            row("Who lost?", "Bo$1 lost.", "Bob"),
            row("When?", "In 1984.", "1984"),
            row("When?", "By 2001.", "2001"),
            row("How many?", "Just 7.", "7"),
        ];
        assert_eq!(swap_answers(&mut rows, 1.0, 0), 3);
        assert_eq!(
            rows.each_ref().map(|row| &*row.context),
            ["Bob won. Annette lost to Bob.", "Bo$1 lost.", "In 2001.", "By 1984.", "Just 7."]
        );
        assert_eq!((&*rows[0].answers[0], &*rows[0].memory[0]), ("Bob", "Ann"));
    }
}
