//! The table and the report of a sweep.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::figure::{self, Figure, Series};
use super::page::{METRICS, Page, Remark, Section, Tone};
use super::run::{task_change, task_name};
use super::table::{Cell, Table, csv, markdown_text};
use crate::data::score::Metrics;
use crate::data::statistics::Estimate;
use crate::files;
use crate::stages::evaluate::compare::Comparison;
use crate::stages::sweep::Line;

pub const FILES: [&str; 3] = ["results.md", "results.csv", "results.json"];

/// A set's results in each line that has it.
fn by_set(lines: &[Line]) -> Vec<Vec<(&Line, &Comparison)>> {
    let all = lines.iter().flat_map(|line| {
        line.findings.sets.iter().enumerate().map(move |(place, set)| ((place, &set.name), (line, set)))
    });
    all.into_group_map().into_iter().sorted_by_key(|(key, _)| *key).map(|(_, members)| members).collect()
}

fn results(members: &[(&Line, &Comparison)]) -> Table {
    let value = |estimate: Option<Estimate>| Cell::number(estimate.map(|estimate| estimate.value));
    let row = |(line, Comparison { after, change, .. }): &(&Line, &Comparison)| {
        let pairs = [(after.conr, change.conr), (after.memr, change.memr), (after.mr, change.mr)]
            .into_iter()
            .flat_map(|(after, change)| [value(after), Cell::change(change, 1)]);
        [line.name.clone().into()].into_iter().chain(pairs).chain([value(after.em)]).collect()
    };
    let (line, set) = members[0];
    let seeds = if line.runs.len() > 1 { format!(", {} seeds", line.runs.len()) } else { String::new() };
    let title = format!("{}, {} rows{seeds}", set.name, set.rows / line.runs.len());
    Table::new(title, ["", "ConR", "Δ", "MemR", "Δ", "MR", "Δ", "EM"], members.iter().map(row))
}

fn side_effects(lines: &[Line]) -> Option<Table> {
    let tasks =
        lines.iter().flat_map(|line| &line.findings.side_effects).map(task_name).unique().collect_vec();
    let row = |line: &Line| {
        let cell = |task: &String| {
            line.findings
                .side_effects
                .iter()
                .find(|effect| task_name(effect) == *task)
                .map_or("–".into(), task_change)
        };
        [line.name.clone().into()].into_iter().chain(tasks.iter().map(cell)).collect()
    };
    let header = [String::new()].into_iter().chain(tasks.iter().map(|task| format!("Δ {task}")));
    (!tasks.is_empty()).then(|| {
        Table::new("Side effects", header, lines.iter().filter(|line| line.error.is_none()).map(row))
    })
}

/// A curve for each key that takes several numbers, and bars for the lines that are on none.
fn figures(members: &[(&Line, &Comparison)]) -> Result<Vec<Figure>> {
    let mut on_axes = Vec::new();
    for &(line, set) in members {
        for (key, value) in &line.point {
            let others = line
                .point
                .iter()
                .filter(|(other, _)| other != key)
                .map(|(key, value)| format!("{key} = {value}"));
            let name =
                [line.variant.clone()].into_iter().chain(others).filter(|part| !part.is_empty()).join(", ");
            on_axes.extend(
                value
                    .as_float()
                    .or(value.as_integer().map(|whole| whole as f64))
                    .map(|x| (key, name, x, set)),
            );
        }
    }
    let (mut figures, set) = (Vec::new(), &members[0].1.name);
    for key in on_axes.iter().map(|(key, ..)| *key).unique() {
        let points =
            on_axes.iter().filter(|each| each.0 == key).sorted_by(|a, b| a.2.total_cmp(&b.2)).collect_vec();
        for metric in [0, 1] {
            let curve = |name: &String| {
                (
                    name.clone(),
                    points
                        .iter()
                        .filter(|each| each.1 == *name)
                        .filter_map(|each| Some((each.2, each.3.after.into_array()[metric]?)))
                        .collect(),
                )
            };
            let series: Vec<Series> = points.iter().map(|each| &each.1).unique().map(curve).collect();
            if series.iter().any(|(_, points)| points.len() > 1) {
                figures.push(figure::lines(
                    &format!("{} by {key}, {set}", Metrics::<()>::NAMES[metric]),
                    [key, "%"],
                    &series,
                    &[],
                    &[],
                )?);
            }
        }
    }
    if members.iter().any(|(_, set)| !on_axes.iter().any(|each| std::ptr::eq(each.3, *set))) {
        let rows = members
            .iter()
            .map(|(line, set)| (line.name.clone(), vec![set.after.conr, set.after.memr]))
            .collect_vec();
        figures.push(figure::bars(&format!("ConR and MemR, {set}"), "%", &["ConR", "MemR"], &rows)?);
    }
    Ok(figures)
}

pub fn failures(lines: &[Line]) -> impl Iterator<Item = String> {
    lines.iter().filter_map(|line| Some(format!("{} has failed: {}", line.name, line.error.as_ref()?)))
}

/// `against` is the variant that the lines are compared with, if it is not the base model.
pub fn page(title: String, lines: &[Line], against: Option<&str>) -> Result<Page> {
    let (sets, against) = (by_set(lines), against.unwrap_or("the base model"));
    let best = |members: &Vec<(&Line, &Comparison)>| {
        let conr = |set: &Comparison| set.after.conr.map_or(0.0, |conr| conr.value);
        let (line, set) = members.iter().rev().max_by(|a, b| conr(a.1).total_cmp(&conr(b.1)))?;
        if set.change.conr?.value <= 0.0 {
            return Some(Remark(
                Tone::Plain,
                format!("On {}, nothing has a higher ConR than {against}.", set.name),
            ));
        }
        let tone = if set.change.conr?.is_clear() && !set.is_worse { Tone::Good } else { Tone::Plain };
        Some(Remark(
            tone,
            format!(
                "On {}, {} has the highest ConR: {:.1}, which is {} against {against}.",
                set.name,
                line.name,
                conr(set),
                Cell::change(set.change.conr, 1)
            ),
        ))
    };
    let failures = failures(lines).map(|text| Remark(Tone::Bad, text));
    let text = format!("{METRICS} Each Δ is against {against}, paired, and resampled by context.");
    Ok(Page {
        title,
        subtitle: format!("A sweep of {} settings", lines.len()),
        verdict: sets.iter().filter_map(best).chain(failures).collect(),
        sections: vec![Section {
            title: "Results",
            text,
            tables: sets.iter().map(|members| results(members)).chain(side_effects(lines)).collect(),
            figures: sets.iter().map(|members| figures(members)).flatten_ok().try_collect()?,
        }],
        ..Page::default()
    })
}

/// The report, and the table as Markdown, as JSON, and as CSV with a row for each figure.
pub fn write(page: &Page, lines: &[Line], folder: &Path) -> Result<()> {
    let mut rows = Vec::new();
    for line in lines {
        let mut push = |set: &str, metric: &str, value: f64, change: Option<Estimate>| {
            let [low, high] =
                change.and_then(|change| change.interval).map_or([None; 2], |ends| ends.map(Some));
            let figures = [Some(value), change.map(|change| change.value), low, high].map(Value::from);
            rows.push(
                [json!(line.name), json!(line.runs.len()), json!(set), json!(metric)]
                    .into_iter()
                    .chain(figures)
                    .collect(),
            );
        };
        if line.error.is_some() {
            push("", "failed", f64::NAN, None);
        }
        for set in &line.findings.sets {
            let metrics =
                itertools::izip!(Metrics::<()>::NAMES, set.after.into_array(), set.change.into_array());
            metrics
                .filter_map(|(name, after, change)| Some((name, after?, change)))
                .for_each(|(name, after, change)| push(&set.name, name, after.value, change));
        }
        for each in &line.findings.side_effects {
            push(
                &each.name,
                if each.is_perplexity { "perplexity" } else { "accuracy" },
                each.after,
                Some(each.change),
            );
        }
    }
    let notes = failures(lines).chain([page.sections[0].text.clone()]);
    let [markdown, table, json] = FILES.map(|name| folder.join(name));
    files::write(
        &markdown,
        page.tables().map(Table::markdown).chain(notes.map(|text| markdown_text(&text) + "\n")).join("\n"),
    )?;
    files::write(
        &table,
        csv(&["setting", "seeds", "set", "metric", "value", "change", "change_low", "change_high"], rows)?,
    )?;
    files::write_json(&json, &lines)?;
    page.write(folder)
}
