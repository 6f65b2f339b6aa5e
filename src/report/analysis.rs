//! The report of how a model uses its knowledge.

use anyhow::Result;
use itertools::Itertools;

use super::figure;
use super::page::{Page, Section};
use super::table::{Cell, Table};
use crate::data::statistics::Estimate;
use crate::stages::evaluate::analyse::Usage;

type Pair = fn(&Usage) -> [Option<Estimate>; 2];

pub fn page(title: String, usages: &[Usage]) -> Result<Page> {
    let parts: [(_, _, _, Pair, _); 2] = [
        (
            "Similarity of the response",
            "cosine",
            ["to the memory answer", "to the gold answer"],
            |each| [each.similarity_to_memory, each.similarity_to_gold],
            2,
        ),
        (
            "Perplexity of the gold answer",
            "perplexity",
            ["with the context", "without it"],
            |each| [each.perplexity_with_context, each.perplexity_without_context],
            1,
        ),
    ];
    let mut section = Section { title: "Knowledge", text: "Muted is the base model with the muting alone; adapted has the adapter too. In brackets: 95% intervals.".into(), ..Section::default() };
    for (title, unit, kinds, pair, digits) in parts {
        let rows = usages.iter().map(|each| {
            [each.model.into()]
                .into_iter()
                .chain(pair(each).map(|value| Cell::estimate(value, digits)))
                .collect()
        });
        section.tables.push(Table::new(title, ["model"].into_iter().chain(kinds), rows));
        section.figures.push(figure::bars(
            title,
            unit,
            &kinds,
            &usages.iter().map(|each| (each.model.into(), pair(each).into())).collect_vec(),
        )?);
    }
    Ok(Page {
        title,
        subtitle: "What its responses resemble, and what it finds likely".into(),
        sections: vec![section],
        ..Page::default()
    })
}
