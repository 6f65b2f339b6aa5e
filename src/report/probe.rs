//! The probing paper's figures, and the probes' results as JSON.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::figure::{self, Figure, Series};
use super::page::{Page, Remark, Section, Tone};
use super::table::{Cell, Table};
use crate::data::cloze::Cloze;
use crate::data::statistics::{Estimate, estimate_mean, mean};
use crate::stages::probe::cases::{Cases, Counts};
use crate::stages::probe::trace::{GROUPS, State};
use crate::stages::probe::{Column, Instrument, Reading};

pub const READINGS: &str = "readings.jsonl";

/// A figure, and its change.
type Figures = [Option<Estimate>; 2];

pub struct Probed<'a> {
    instrument: Instrument,
    columns: &'a [Column],
    /// Of each measure, or else of the probability, in each column.
    figures: Vec<(Option<String>, Vec<Figures>)>,
}

fn name(column: &Column) -> String {
    column.model.into_iter().chain([column.setting.replace("rag", "RAG").as_str()]).join(", ")
}

impl<'a> Probed<'a> {
    pub fn new(instrument: Instrument, columns: &'a [Column]) -> Self {
        let traced = [State::Mlp, State::Attention, State::Hidden]
            .into_iter()
            .cartesian_product(GROUPS)
            .map(|(state, group)| format!("{}.{group}", state.name()));
        let measures = traced
            .chain(["subject".into(), "attribute".into()])
            .filter(|measure| columns.iter().any(|column| column.measures().contains(measure)));
        let of = |measure: Option<String>| {
            let pair = |column: &Column| {
                [
                    column.summary(instrument, measure.as_deref()),
                    column
                        .reference(columns)
                        .and_then(|other| column.change(other, instrument, measure.as_deref())),
                ]
            };
            (measure.clone(), columns.iter().map(pair).collect())
        };
        Self { instrument, columns, figures: [None].into_iter().chain(measures.map(Some)).map(of).collect() }
    }

    /// The model's figures by setting and measure; the same with intervals under `intervals` and
    /// `changes`; and all of that under `base` for a tuned model's base.
    pub fn json(&self) -> Value {
        let mut all = json!({});
        for (measure, figures) in &self.figures {
            for (column, [figure, change]) in self.columns.iter().zip(figures) {
                let mut put = |section: Option<&str>, value: Value| {
                    let path = column
                        .model
                        .filter(|&model| model == "base")
                        .into_iter()
                        .chain(section)
                        .chain([column.setting]);
                    *path
                        .chain(measure.iter().flat_map(|measure| measure.split('.')))
                        .fold(&mut all, |place, key| &mut place[key]) = value;
                };
                match (measure, figure) {
                    (_, None) => {}
                    (None, Some(figure)) => put(Some("probability"), json!(figure)),
                    (Some(_), Some(figure)) => {
                        put(None, figure.value.into());
                        put(Some("intervals"), json!(figure.interval));
                        change.iter().for_each(|change| put(Some("changes"), json!(change)));
                    }
                }
            }
        }
        all
    }

    /// One for each setting, with the base model and the tuned one side by side if there are both.
    fn tables(&self) -> Vec<Table> {
        let (digits, is_pair) = (
            if self.instrument == Instrument::Contribution { 2 } else { 3 },
            self.columns[0].model.is_some(),
        );
        let groups = (0..self.columns.len())
            .into_group_map_by(|&index| is_pair.then_some(self.columns[index].setting));
        let table = |members: Vec<usize>| {
            let row = |(measure, figures): &(Option<String>, Vec<Figures>)| {
                let label = measure.as_ref().map_or("the answer's probability".into(), |measure| {
                    measure.replace('.', ", ").replace('_', " ")
                });
                let cells = members
                    .iter()
                    .map(|&index| Cell::estimate(figures[index][0], digits))
                    .chain([Cell::change(figures[members[1]][1], digits)]);
                members
                    .iter()
                    .any(|&index| figures[index][0].is_some())
                    .then(|| [label.into()].into_iter().chain(cells).collect())
            };
            let names = members.iter().map(|&index| name(&self.columns[index]));
            Table::new(
                "",
                [String::new()].into_iter().chain(names).chain(["change".into()]),
                self.figures.iter().filter_map(row),
            )
        };
        groups.into_values().sorted().map(table).collect()
    }

    fn heat_maps(&self) -> Result<Vec<Figure>> {
        let (mut figures, order) = (
            Vec::new(),
            self.columns
                .iter()
                .sorted_by_key(|column| self.columns.iter().position(|first| first.setting == column.setting))
                .collect_vec(),
        );
        for (state, title) in
            [(State::Mlp, "MLP"), (State::Attention, "Attention"), (State::Hidden, "Hidden state")]
        {
            let rows = |column: &&Column| {
                let curve = |group| {
                    column
                        .by_layer(&format!("{}.{group}", state.name()))
                        .into_iter()
                        .filter_map(|values| mean(values.into_iter()))
                        .collect_vec()
                };
                GROUPS.map(|group| (group.replace('_', " "), curve(group)))
            };
            let maps = order.iter().map(rows).collect_vec();
            let Some(limit) = maps
                .iter()
                .flatten()
                .flat_map(|(_, curve)| curve)
                .map(|value| value.abs().max(1e-6))
                .reduce(f64::max)
            else {
                continue;
            };
            for (column, rows) in order.iter().zip(maps) {
                figures.push(figure::heat(
                    &format!("{title} restored: {}", name(column)),
                    "effect",
                    &rows,
                    limit,
                    &column.muted,
                )?);
            }
        }
        Ok(figures)
    }

    fn curves(&self, title: &str, label: &str) -> Result<Vec<Figure>> {
        let series = |column: &Column, measure: &str| -> Series {
            let points = column
                .by_layer(measure)
                .into_iter()
                .zip(0..)
                .filter_map(|(values, layer)| Some((f64::from(layer), estimate_mean(&values, 0)?)));
            (name(column), points.collect())
        };
        let settings = self.columns.iter().map(|column| column.model.map(|_| column.setting)).unique();
        let (muted, mut charts) = (&self.columns[self.columns.len() - 1].muted, Vec::new());
        for (span, setting) in ["subject", "attribute"].into_iter().cartesian_product(settings.collect_vec())
        {
            let columns =
                self.columns.iter().filter(|column| setting.is_none_or(|setting| setting == column.setting));
            let lines = columns
                .map(|column| series(column, span))
                .filter(|(_, points)| !points.is_empty())
                .collect_vec();
            let title = [format!("{title} of the {span}")]
                .into_iter()
                .chain(setting.map(|setting| setting.replace("rag", "RAG")))
                .join(", ");
            charts.extend((!lines.is_empty()).then_some((title, lines)));
        }
        let all = charts.iter().flat_map(|(_, lines)| lines).cloned().collect_vec();
        charts
            .iter()
            .map(|(title, lines)| figure::lines(title, ["layer", label], lines, &all, muted))
            .collect()
    }

    fn verdict(&self) -> Vec<Remark> {
        let (measure, subject) = match self.instrument {
            Instrument::Trace => ("mlp.last_subject", "The effect of the MLPs at the subject's last token"),
            Instrument::Contribution => ("subject", "The subject's contribution to the last token"),
            Instrument::Knockout => ("subject", "The relative change from blocking the subject"),
        };
        let Some((_, figures)) = self.figures.iter().find(|(own, _)| own.as_deref() == Some(measure)) else {
            return Vec::new();
        };
        let remark = |first: usize| {
            let whose =
                self.columns[first].model.map(|model| format!(", in the {model} model")).unwrap_or_default();
            Some(Remark(
                Tone::Plain,
                format!(
                    "{subject} is {:.3} without a context and {:.3} with one{whose}.",
                    figures[first][0]?.value,
                    figures[first + 1][0]?.value
                ),
            ))
        };
        self.columns.iter().positions(|column| column.setting == "vanilla").filter_map(remark).collect()
    }

    pub fn page(&self, model: String, Counts { tried, probed, .. }: Counts) -> Result<Page> {
        let (title, text, figures) = match self.instrument {
            Instrument::Trace => (
                "Causal tracing",
                "The probability that restoring one token's state brings back to a corrupted run, at its peak layer.",
                self.heat_maps()?,
            ),
            Instrument::Contribution => (
                "Attention contribution",
                "The norm of what the last token takes from a span: the mean of the top 5% over facts and layers.",
                self.curves("Contribution", "mean norm")?,
            ),
            Instrument::Knockout => (
                "Attention knockout",
                "The relative change of the answer's probability with a span blocked over nine layers, at its lowest.",
                self.curves("Knockout", "relative change")?,
            ),
        };
        let conflict = if self.columns[0].model.is_some() {
            " In a conflict, the context gives a wrong attribute, and that is the answer watched."
        } else {
            ""
        };
        let text = format!("{text}{conflict} In brackets: 95% intervals.");
        Ok(Page {
            title: model,
            subtitle: format!("{title} on {probed} facts, of {tried} tried"),
            verdict: self.verdict(),
            sections: vec![Section { title, text, tables: self.tables(), figures }],
            ..Page::default()
        })
    }

    /// Each prompt with its tokens and spans, and its reading.
    pub fn readings(&self, cases: &Cases) -> Vec<Value> {
        let of = |(column, (_, clozes)): (&Column, &(_, Vec<Option<Cloze>>))| {
            let present = clozes
                .iter()
                .zip(&column.readings)
                .enumerate()
                .filter_map(|(fact, (cloze, reading))| Some((fact, cloze.as_ref()?, reading.as_ref()?)));
            let line = |(fact, cloze, reading): (_, _, &Reading)| json!({"fact": fact, "model": column.model, "setting": column.setting, "prompt": cloze, "probability": reading.probability, "curves": reading.curves});
            present.map(line).collect_vec()
        };
        self.columns.iter().zip(cases.settings.iter().cycle()).flat_map(of).collect()
    }
}
