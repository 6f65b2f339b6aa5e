//! Counterfactual rows: the answer is swapped for another of its kind, in context and target alike.

use std::sync::LazyLock;

use itertools::Itertools;
use rand::seq::{IndexedRandom, SliceRandom};
use regex::{Match, NoExpand, Regex};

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

/// Finds any of a row's answers as whole words, in any letter case.
fn finder(row: &Row) -> Option<Regex> {
    let aliases = row.answers.iter().map(|answer| answer.trim()).filter(|answer| !words(answer).is_empty());
    let any = aliases.sorted_by_key(|alias| usize::MAX - alias.len()).map(regex::escape).join("|");
    Regex::new(&format!(r"(?i)\b{{start-half}}(?:{any})\b{{end-half}}")).ok()
}

static NAME_OR_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(?:\p{Lu}[\w-]+(?: \p{Lu}[\w-]+)*|\d+(?:[,.]\d+)*)\b").expect("a valid pattern")
});

/// The context with `new` for the `old` answer, which in turn replaces the nearest other name or
/// number of its form. None if there is no such neighbour, or if the swap would garble the text.
fn with_distractor(row: &Row, old: &Regex, new: &str) -> Option<String> {
    let (context, truth) = (&row.context, row.answers[0].trim());
    let (places, spans) =
        (old.find_iter(context).collect_vec(), NAME_OR_NUMBER.find_iter(context).collect_vec());
    // A capital that opens a sentence is no sign of a name.
    let is_sure = |span: &Match| {
        span.as_str().starts_with(char::is_numeric)
            || context[..span.start()]
                .strip_suffix(' ')
                .is_some_and(|text| text.ends_with(|c: char| c.is_lowercase() || c == ','))
    };
    let is_part_of_more = |place: &Match| {
        let from = spans.partition_point(|span| span.end() <= place.start());
        let mut met = spans[from..].iter().take_while(|span| span.start() < place.end());
        met.any(|span| span.end() > place.end() || span.start() < place.start() && is_sure(span))
    };
    let is_spelt_so = |place: &Match| row.answers.iter().any(|answer| answer.trim() == place.as_str());
    let has_unit = form(truth) == "number" && NAME_OR_NUMBER.find(truth)?.len() < truth.len();
    if has_unit || places.iter().any(|place| !is_spelt_so(place) || is_part_of_more(place)) {
        return None;
    }
    let is_neighbour = |span: &&Match| {
        let text = span.as_str();
        is_sure(span)
            && form(text) == form(truth)
            && !words(text).is_empty()
            && !old.is_match(text)
            && !row.answers.iter().chain([&row.question]).any(|own| mentions(own, &[text.into()]))
    };
    let first = places.first()?.start();
    let other = spans.iter().sorted_by_key(|span| span.start().abs_diff(first)).find(is_neighbour)?.as_str();

    let displaced = spans.iter().filter(|span| span.as_str() == other).map(|span| (span, truth));
    let (mut swapped, mut end) = (String::new(), 0);
    for (place, text) in
        places.iter().map(|place| (place, new)).chain(displaced).sorted_by_key(|(place, _)| place.start())
    {
        swapped.extend([context.get(end..place.start())?, text]);
        end = place.end();
    }
    Some(swapped + &context[end..])
}

/// Swaps the answers of up to this `share` of the rows, for those of other rows. Gives their number.
///
/// `with_distractors`, only rows that can keep their true answer in another role are swapped.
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
        let old = finder(row)?;
        let is_new =
            |answer: &&String| !old.is_match(answer) && !mentions(&row.context, std::slice::from_ref(answer));
        let new = pools[&kind(row)]
            .sample(&mut random, 10)
            .find(is_new)
            .filter(|_| old.is_match(&row.context) && !old.is_match(&row.question))?;
        row.context = if with_distractors {
            with_distractor(row, &old, new)?
        } else {
            old.replace_all(&row.context, NoExpand(new)).into()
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

    #[test]
    fn a_distractor_garbles_nothing() {
        for (context, answer, expected) in [
            (
                "It has 1,200 clients, 35 shops and 35,000 euros.",
                "1,200",
                Some("It has X clients, 1,200 shops and 35,000 euros."),
            ),
            ("Ann flew to the US and told us so.", "Ann", Some("X flew to the Ann and told us so.")),
            ("Then Ann beat Tom's team. Tom left.", "Ann", Some("Then X beat Ann's team. Ann left.")),
            ("Tom Fox met Ann.", "Ann", None),
            ("It has 200 shops, 1,200 clients and 9 cars.", "200", None),
            ("She left York for the New York Times in Rome.", "York", None),
            ("It grew by 45% in 3 years.", "45%", None),
            ("We saw the US and Cuba, which told us so.", "US", None),
        ] {
            let row = row("Which?", context, answer);
            assert_eq!(with_distractor(&row, &finder(&row).unwrap(), "X").as_deref(), expected);
        }
    }
}
