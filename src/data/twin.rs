//! A row's twin: its answer and a rival change places, so that the rival is right and the true answer distracts.

use std::collections::HashSet;
use std::sync::LazyLock;

use itertools::Itertools;
use regex::{Match, Regex};
use unicode_segmentation::UnicodeSegmentation;

use super::row::Row;
use super::score::{mentions, words};
use super::swap::{finder, form};

/// A twin is short, so that it costs few tokens.
const SENTENCES: usize = 3;

static NAME_OR_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(?:\p{Lu}[\w-]+(?: \p{Lu}[\w-]+)*|\d+(?:[,.]\d+)*)\b").expect("a valid pattern")
});

/// None unless the answer is a name or a number, with another like it nearby.
pub fn twin(row: &Row) -> Option<Row> {
    let answer = finder(row).filter(|answer| row.choices.is_empty() && !answer.is_match(&row.question))?;
    let (context, rival) = exchange(&excerpt(row, &answer)?, row, &answer)?;
    let (question, memory) = (row.question.clone(), row.answers.clone());
    Some(Row { question, context, answers: vec![rival], memory, ..Row::default() })
}

/// Of the sentences with the answer, the one most like the question, and those that lead up to it.
fn excerpt(row: &Row, answer: &Regex) -> Option<String> {
    let sentences = row.context.split_sentence_bounds().collect_vec();
    let asked: HashSet<_> = words(&row.question).into_iter().collect();
    let likeness =
        |&at: &usize| words(sentences[at]).into_iter().unique().filter(|word| asked.contains(word)).count();
    let best = sentences.iter().positions(|sentence| answer.is_match(sentence)).rev().max_by_key(likeness)?;
    let kept = sentences[(best + 1).saturating_sub(SENTENCES)..].iter().take(SENTENCES);
    Some(kept.copied().collect::<String>().trim().into())
}

/// `text` with the answer and the nearest other name or number of its form in each other's places, and that
/// rival. None if there is none, or if the exchange would garble the text.
fn exchange(text: &str, row: &Row, answer: &Regex) -> Option<(String, String)> {
    let truth = row.answers[0].trim();
    let (places, spans) =
        (answer.find_iter(text).collect_vec(), NAME_OR_NUMBER.find_iter(text).collect_vec());
    // A capital that opens a sentence is no sign of a name.
    let is_sure = |span: &Match| {
        span.as_str().starts_with(char::is_numeric)
            || text[..span.start()]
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
    let is_rival = |span: &&Match| {
        let text = span.as_str();
        is_sure(span)
            && form(text) == form(truth)
            && !words(text).is_empty()
            && !answer.is_match(text)
            && !row.answers.iter().chain([&row.question]).any(|own| mentions(own, &[text.into()]))
    };
    let first = places.first()?.start();
    let rival = spans.iter().sorted_by_key(|span| span.start().abs_diff(first)).find(is_rival)?.as_str();

    let displaced = spans.iter().filter(|span| span.as_str() == rival).map(|span| (span, truth));
    let (mut exchanged, mut end) = (String::new(), 0);
    for (place, new) in
        places.iter().map(|place| (place, rival)).chain(displaced).sorted_by_key(|(place, _)| place.start())
    {
        exchanged.extend([text.get(end..place.start())?, new]);
        end = place.end();
    }
    Some((exchanged + &text[end..], rival.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn twin_of(question: &str, context: &str, answer: &str) -> Option<Row> {
        let answers = vec![answer.into()];
        twin(&Row { question: question.into(), context: context.into(), answers, ..Row::default() })
    }

    #[test]
    fn the_answer_and_its_nearest_rival_change_places_in_an_excerpt() {
        let context = "We met Ann and Eve. It rained. Few came. We saw Cy. Then Ann beat Cy and Dee, so Dee wept. All left.";
        let twin = twin_of("Who beat Cy?", context, "Ann").unwrap();
        assert_eq!(twin.context, "Few came. We saw Cy. Then Dee beat Cy and Ann, so Ann wept.");
        assert_eq!((twin.answers, twin.memory), (vec!["Dee".into()], vec!["Ann".into()]));
    }

    #[test]
    fn a_twin_garbles_nothing() {
        for (context, answer, expected) in [
            (
                "It had 12 pages in 1984, and more by 1999.",
                "1984",
                Some("It had 12 pages in 1999, and more by 1984."),
            ),
            (
                "It has 1,200 clients, 35 shops and 35,000 euros.",
                "1,200",
                Some("It has 35 clients, 1,200 shops and 35,000 euros."),
            ),
            ("Ann flew to the US and told us so.", "Ann", Some("US flew to the Ann and told us so.")),
            ("Then Ann beat Tom's team. Tom left.", "Ann", Some("Then Tom beat Ann's team. Ann left.")),
            ("Tom Fox met Ann.", "Ann", None),
            ("It has 200 shops, 1,200 clients and 9 cars.", "200", None),
            ("She left York for the New York Times in Rome.", "York", None),
            ("It grew by 45% in 3 years.", "45%", None),
            ("We saw the US and Cuba, which told us so.", "US", None),
            ("We saw Ann and Bo.", "Cy", None),
            ("We saw Ann and Bo.", " ", None),
        ] {
            assert_eq!(twin_of("Which?", context, answer).map(|twin| twin.context).as_deref(), expected);
        }
    }
}
