//! The report of one model's answers.

use anyhow::Result;
use itertools::Itertools;

use super::figure;
use super::page::{Answer, METRICS, Page, Remark, Section, Tone};
use super::table::{Cell, Table};
use crate::data::row::Set;
use crate::data::score::{Metrics, Scoring};
use crate::stages::evaluate::compare::Judged;

pub fn page(title: String, subtitle: String, sets: &[Set], scoring: Scoring) -> Result<Page> {
    let judged = sets.iter().map(|set| Judged::new(set, scoring)).collect_vec();
    let scored = judged.iter().map(|set| set.against(set, 0)).collect_vec();
    let (mut verdict, mut rows, mut bars, mut answers) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (set, judged, scored) in itertools::izip!(sets, &judged, &scored) {
        let Metrics { conr, memr, em, .. } = scored.after;
        let memory = memr.map(|memr| format!(", and {:.0}% follow memory", memr.value)).unwrap_or_default();
        verdict.push(Remark(
            Tone::Plain,
            format!(
                "{}: {:.0}% of the answers follow the context{memory}.",
                set.name,
                conr.map_or(0.0, |conr| conr.value)
            ),
        ));
        rows.push(
            [set.name.clone().into(), scored.rows.to_string().into()]
                .into_iter()
                .chain(scored.after.into_array().map(|each| Cell::estimate(each, 1)))
                .collect(),
        );
        bars.push((set.name.clone(), vec![conr, memr, em]));
        answers.extend(set.rows.iter().zip(&judged.verdicts).map(|(row, verdict)| {
            let kind = match () {
                _ if verdict.follows_context => ("follows the context", Tone::Good),
                _ if verdict.follows_memory == Some(true) => ("follows memory", Tone::Bad),
                _ => ("follows neither", Tone::Plain),
            };
            Answer::new(kind, set, row, &[("answer", &row.prediction)])
        }));
    }
    let results = Section {
        title: "Results",
        text: METRICS.into(),
        tables: vec![Table::new("In percent", ["set", "rows"].into_iter().chain(Metrics::<()>::NAMES), rows)],
        figures: vec![figure::bars("Scores", "%", &["ConR", "MemR", "EM"], &bars)?],
    };
    Ok(Page { title, subtitle, verdict, sections: vec![results], ..Page::default() }.with_answers(answers))
}
