//! The report of a run: did it help, and what did it cost?

use anyhow::Result;
use itertools::{Itertools, izip};

use super::figure::{self, Series};
use super::page::{Answer, METRICS, Page, Remark, Section, Tone};
use super::table::{Cell, Table};
use crate::data::score::Metrics;
use crate::data::statistics::{Estimate, mean};
use crate::run::log::{self, Record};
use crate::stages::evaluate::compare::{Comparison, changes};
use crate::stages::evaluate::findings::Findings;
use crate::stages::evaluate::side_effects::SideEffect;
use crate::stages::job::Job;
use crate::stages::locate::Located;
use crate::stages::pipeline::Finished;

pub fn comparison(set: &Comparison) -> Table {
    let rows =
        izip!(Metrics::<()>::NAMES, set.before.into_array(), set.after.into_array(), set.change.into_array());
    let rows = rows.map(|(name, before, after, change)| {
        vec![name.into(), Cell::estimate(before, 1), Cell::estimate(after, 1), Cell::change(change, 1)]
    });
    Table::new(format!("{}, {} rows", set.name, set.rows), ["%", "before", "after", "change"], rows)
}

pub(super) fn task_name(effect: &SideEffect) -> String {
    format!("{}, {}", effect.name, if effect.is_perplexity { "perplexity" } else { "% right" })
}

pub(super) fn task_change(effect: &SideEffect) -> Cell {
    let change = Cell::change(Some(effect.change), 1);
    Cell { text: change.text + if effect.is_perplexity { "%" } else { "" }, ..change }
}

pub fn side_effects(effects: &[SideEffect]) -> Option<Table> {
    let row = |each: &SideEffect| {
        vec![
            task_name(each).into(),
            each.rows.to_string().into(),
            Cell::number(Some(each.before)),
            Cell::number(Some(each.after)),
            task_change(each),
        ]
    };
    (!effects.is_empty()).then(|| {
        Table::new("Side effects", ["task", "rows", "before", "after", "change"], effects.iter().map(row))
    })
}

/// Such as "ConR 32.0 → 73.5, MR 51.2 → 7.4".
pub fn moves(set: &Comparison) -> String {
    let moves = izip!(Metrics::<()>::NAMES, set.before.into_array(), set.after.into_array())
        .filter(|(name, ..)| ["ConR", "MR", "EM"].contains(name));
    moves
        .filter_map(|(name, before, after)| {
            Some(format!("{name} {:.1} → {:.1}", before?.value, after?.value))
        })
        .join(", ")
}

pub fn large_losses(effects: &[SideEffect]) -> Option<String> {
    let losses = effects
        .iter()
        .filter(|each| each.is_large_loss)
        .map(|each| format!("{} {:.1} → {:.1}", task_name(each), each.before, each.after));
    Some(losses.collect_vec())
        .filter(|losses| !losses.is_empty())
        .map(|losses| format!("It has cost the model other skills: {}.", losses.join("; ")))
}

fn is_clear(set: &Comparison) -> bool {
    [set.change.conr, set.change.mr].iter().flatten().any(Estimate::is_clear)
}

/// The set's name, and whether its change may be chance.
pub fn qualified_name(set: &Comparison) -> String {
    format!("{}{}", set.name, if is_clear(set) { "" } else { " (within noise)" })
}

fn verdict(Findings { sets, side_effects }: &Findings) -> Vec<Remark> {
    let headline = match () {
        _ if sets.is_empty() => Remark(Tone::Plain, "This run was not evaluated.".into()),
        _ if sets.iter().any(|set| set.is_worse) => {
            let worse = sets.iter().filter(|set| set.is_worse).map(qualified_name);
            Remark(Tone::Bad, format!("This run ends worse than its base model on {}.", worse.format(", ")))
        }
        _ if sets.iter().any(is_clear) => {
            Remark(Tone::Good, "The model follows its documents better than before.".into())
        }
        _ => Remark(Tone::Plain, "The model is no worse than before, but no gain is beyond noise.".into()),
    };
    let of_set = |set: &Comparison| {
        let noise = if is_clear(set) { "" } else { " The changes of ConR and MR are within noise." };
        Remark(Tone::Plain, format!("{}, {} rows: {}.{noise}", set.name, set.rows, moves(set)))
    };
    let unharmed = || {
        (!side_effects.is_empty()).then(|| {
            Remark(Tone::Plain, "None of the other skills that were tried shows a large loss.".into())
        })
    };
    let cost = large_losses(side_effects).map(|text| Remark(Tone::Bad, text)).or_else(unharmed);
    [headline].into_iter().chain(sets.iter().map(of_set)).chain(cost).collect()
}

pub fn layers(Located { choice, evidence }: &Located) -> Result<Section> {
    let Some(found) = evidence else { return Ok(Section::default()) };
    let gaps = found.gap.iter().zip(&found.gap_interval).map(|(gap, ends)| {
        Some(Estimate { value: 100.0 * gap, interval: ends.map(|ends| ends.map(|end| 100.0 * end)) })
    });
    let correlations = found.pearson_r.iter().map(|r| r.map(Estimate::from)).collect_vec();
    let causal = [("unmuted", found.unfaithful_nll), ("muted", found.unfaithful_nll_muted)]
        .map(|(name, nll)| (name.into(), vec![Some(nll.into())]));
    Ok(Section {
        title: "Layers",
        text: format!(
            "The gap is how many more of an FFN's units are active on the {} unfaithful responses than on the {} faithful ones. Muting {}: {}.",
            found.unfaithful_rows, found.faithful_rows, choice.muting, choice.reason
        ),
        figures: vec![
            figure::by_layer(
                "Activation gap",
                "percentage points",
                &gaps.collect_vec(),
                &choice.muting.layers,
            )?,
            figure::by_layer(
                "Correlation with unfaithfulness",
                "Pearson's r",
                &correlations,
                &choice.muting.layers,
            )?,
            figure::bars("Causal check", "NLL of the unfaithful responses", &[], &causal)?,
        ],
        ..Section::default()
    })
}

fn training(records: &[Record]) -> Result<Section> {
    let series = |(name, key): &(&str, &str)| -> Option<Series> {
        let points = records
            .iter()
            .filter_map(|record| Some([record.get("step")?.as_f64()?, record.get(*key)?.as_f64()?]))
            .collect_vec();
        let averaged = |run: &[[f64; 2]]| {
            Some((mean(run.iter().map(|point| point[0]))?, mean(run.iter().map(|point| point[1]))?.into()))
        };
        (!points.is_empty()).then(|| {
            (name.to_string(), points.chunks(points.len().div_ceil(40)).filter_map(averaged).collect())
        })
    };
    let charts: [(_, _, &[_]); 2] = [
        (
            "Loss",
            "nats a token",
            &[("loss", "loss"), ("KAT", "kat"), ("KPO", "kpo"), ("validation NLL", "validation_nll")],
        ),
        ("Validation", "%", &[("ConR", "validation_conr"), ("MemR", "validation_memr")]),
    ];
    let charts = charts
        .into_iter()
        .map(|(title, unit, keys)| (title, unit, keys.iter().filter_map(series).collect_vec()));
    let figures = charts
        .filter(|(.., series)| !series.is_empty())
        .map(|(title, unit, series)| figure::lines(title, ["step", unit], &series, &[], &[]));
    Ok(Section {
        title: "Training",
        text: "KAT is the NLL of the answer; KPO is the term that ranks it.".into(),
        figures: figures.try_collect()?,
        ..Section::default()
    })
}

pub fn page(
    job: &Job,
    Finished { run, located, performances: [before, after], findings, .. }: &Finished,
) -> Result<Page> {
    let mut answers = Vec::new();
    for (before, after) in before.sets.iter().zip(&after.sets) {
        answers.extend(changes(before, after, job.recipe.eval.scoring).iter().map(|change| {
            let kind = if change.is_better { ("better", Tone::Good) } else { ("worse", Tone::Bad) };
            Answer::new(
                kind,
                after,
                &after.rows[change.row],
                &[("before", &change.before), ("after", &change.after)],
            )
        }));
    }
    let tables = findings.sets.iter().map(comparison).chain(side_effects(&findings.side_effects)).collect();
    let page = Page {
        title: format!("{}, tuned", job.base.location.public_name()),
        subtitle: format!(
            "{} steps on {} rows, muting {}",
            job.scaled.steps, job.counts.rows, located.choice.muting
        ),
        verdict: verdict(findings),
        sections: vec![
            Section { title: "Results", text: METRICS.into(), tables, ..Section::default() },
            layers(located)?,
            training(&log::read(&run.path)?)?,
        ],
        ..Page::default()
    };
    Ok(page.with_answers(answers))
}
