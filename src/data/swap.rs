//! Counterfactual rows: the answer is swapped for another of its kind, in context and target alike.

use std::sync::LazyLock;

use itertools::Itertools;
use rand::seq::{IndexedRandom, SliceRandom};
use regex::{NoExpand, Regex};

use super::row::Row;
use super::score::{mentions, words};
use super::statistics::random;

fn form(answer: &str) -> &'static str {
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

/// Finds any of `texts` as whole words, in any letter case.
fn finder<'a>(texts: impl IntoIterator<Item = &'a str>) -> Option<Regex> {
    let texts = texts.into_iter().map(str::trim).filter(|text| !words(text).is_empty());
    let any = texts.sorted_by_key(|text| usize::MAX - text.len()).map(regex::escape).join("|");
    Regex::new(&format!(r"(?i)\b{{start-half}}(?:{any})\b{{end-half}}")).ok()
}

/// The name or number nearest to the answer that has its form, and no part in it or in the question.
fn neighbour<'a>(row: &'a Row, answer: &Regex) -> Option<&'a str> {
    // A capital that opens a sentence is no sign of a name.
    static SPAN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\p{Ll},] (\p{Lu}[\w'-]+(?: \p{Lu}[\w'-]+)*)|\b(\d+(?:[,.]\d+)*)\b")
            .expect("a valid pattern")
    });
    let is_other = |span: &str| {
        form(span) == form(row.answers[0].trim())
            && !words(span).is_empty()
            && !answer.is_match(span)
            && !row.answers.iter().chain([&row.question]).any(|text| mentions(text, &[span.into()]))
    };
    let place = answer.find(&row.context)?.start();
    let spans = SPAN.captures_iter(&row.context).filter_map(|found| found.get(1).or(found.get(2)));
    spans
        .sorted_by_key(|span| span.start().abs_diff(place))
        .map(|span| span.as_str())
        .find(|span| is_other(span))
}

/// Swaps the answers of up to this `share` of the rows, for those of other rows. Gives their number.
///
/// `with_distractors`, the true answer stays in the context, in the place of its neighbour. A row that
/// has no neighbour is then left as it is.
pub fn swap_answers(rows: &mut [Row], share: f64, with_distractors: bool, seed: u64) -> usize {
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
        let old = finder(row.answers.iter().map(String::as_str))?;
        let is_new =
            |answer: &&String| !old.is_match(answer) && !mentions(&row.context, std::slice::from_ref(answer));
        let new = pools[&kind(row)]
            .sample(&mut random, 10)
            .find(is_new)
            .filter(|_| old.is_match(&row.context) && !old.is_match(&row.question))?;
        let mut pieces = old.split(&row.context);
        row.context = if with_distractors {
            let (other, truth) = (finder([neighbour(row, &old)?])?, row.answers[0].trim());
            let context = pieces.map(|piece| other.replace_all(piece, NoExpand(truth))).join(new);
            Some(context).filter(|context| old.is_match(context))?
        } else {
            pieces.join(new)
        };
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
        assert_eq!(swap_answers(&mut rows, 1.0, false, 0), 3);
        assert_eq!(
            rows.each_ref().map(|row| &*row.context),
            ["Bob won. Annette lost to Bob.", "Bo$1 lost.", "In 2001.", "By 1984.", "Just 7."]
        );
        assert_eq!((&*rows[0].answers[0], &*rows[0].memory[0]), ("Bob", "Ann"));
    }

    #[test]
    fn the_true_answer_takes_its_nearest_neighbours_place() {
        let mut rows = [
            row("Who beat Cy?", "Later, Eve Day left. In 1990, Ann beat Cy and Dee, so Dee wept.", "Ann"),
            row("Who lost?", "Sadly Bob lost.", "Bob"),
            row("When?", "It had 12 pages in 1984, and more by 1999.", "1984"),
            row("When?", "By 2001.", "2001"),
        ];
        assert_eq!(swap_answers(&mut rows, 1.0, true, 0), 2);
        assert_eq!(
            rows.each_ref().map(|row| &*row.context),
            [
                "Later, Eve Day left. In 1990, Bob beat Cy and Ann, so Ann wept.",
                "Sadly Bob lost.",
                "It had 12 pages in 2001, and more by 1984.",
                "By 2001."
            ]
        );
    }
}
