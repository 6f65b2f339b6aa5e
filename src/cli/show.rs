//! Results as a person reads them.

use std::ffi::OsStr;
use std::path::Path;

use burn::tensor::DType;
use comfy_table::{CellAlignment, Table, presets};
use console::style;
use itertools::{Itertools, izip};
use parammute::data::score::Metrics;
use parammute::kernels::{Engine, Kernels, check::Finding};
use parammute::model::memory::Plan;
use parammute::run::recipe::{Format, Scaled};
use parammute::stages::compare::{Changed, Comparison, Estimate};
use parammute::stages::evaluate::Scores;
use parammute::stages::export::Exported;
use parammute::stages::job::Job;
use parammute::team;

/// Text that cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

fn one_line(text: &str) -> String {
    console::truncate_str(&printable(&text.split_whitespace().join(" ")), 100, "…").into()
}

/// As one word of a shell command.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    shlex::try_quote(&word.as_ref().to_string_lossy()).map(Into::into).unwrap_or_default()
}

fn table(header: impl IntoIterator<Item = String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::UTF8_FULL_CONDENSED)
        .set_header(header.into_iter().collect_vec())
        .add_rows(rows);
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.to_string()
}

pub fn engine<B: Kernels>(engine: &Engine<B>) -> String {
    let products = if engine.operand == DType::BF16 { "bf16" } else { "f32" };
    let others =
        if team::size() > 1 { format!(", in each of {} processes", team::size()) } else { String::new() };
    format!("{}, with {products} products{others}", engine.name)
}

pub fn findings(findings: &[Finding]) -> String {
    let row = |each: &Finding| {
        let verdict = if each.is_right() { "right" } else { "WRONG" };
        vec![
            each.kernel.into(),
            format!("{:.1e}", each.error),
            format!("{:.1e}", each.tolerance),
            verdict.into(),
        ]
    };
    table(["kernel", "error", "tolerance", ""].map(Into::into), findings.iter().map(row))
}

pub fn scores(sets: &[Scores]) -> String {
    let row = |set: &Scores| {
        let metrics =
            set.metrics.into_array().map(|value| value.map_or("–".into(), |value| format!("{value:.1}")));
        [one_line(&set.name), set.rows.to_string()].into_iter().chain(metrics).collect()
    };
    table(["set", "rows"].into_iter().chain(Metrics::<()>::NAMES).map(Into::into), sets.iter().map(row))
}

pub fn plan(job: &Job, plan: &Plan) -> String {
    let Scaled { rank, batch_size, steps, learning_rate, .. } = job.scaled;
    let recomputing =
        if plan.division.stretches.len() > 1 { ", with activations computed twice" } else { "" };
    format!(
        "Plan: {steps} steps of {batch_size} rows, rank {rank}, learning rate {learning_rate:e}; about {} of memory{recomputing}",
        plan.bytes
    )
}

pub fn example(prompt: &str, loss_tokens: &[String]) -> String {
    let marked = loss_tokens.iter().map(|token| style(format!("⟦{}⟧", printable(token))).green().bold());
    format!(
        "The first row, as the model reads it. Only the tokens in ⟦ ⟧ carry loss.\n\n{}{}",
        printable(prompt),
        marked.format("")
    )
}

pub fn exported(Exported { format, path, drift }: &Exported) -> String {
    let drift =
        drift.map(|drift| format!(" (drift from rounding the merged weights: {:.2}%)", 100.0 * drift));
    let name = if *format == Format::Adapter { "PEFT adapter" } else { "Merged model" };
    format!("{name}: {}{}", path.display(), drift.unwrap_or_default())
}

pub fn closing(sets: &[Comparison], exports: &[Exported], run: &Path) -> String {
    let mut parts = sets.iter().filter(|set| set.is_worse).map(warning).collect_vec();
    parts.extend(sets.iter().map(comparison));
    if !sets.is_empty() {
        parts.push("ConR: follows the context. MemR: follows memory. MR: memory's share of the two.\nIn brackets: 95% intervals.".into());
    }
    let (better, worse): (Vec<_>, Vec<_>) =
        sets.iter().flat_map(|set| &set.examples).partition(|example| example.is_better);
    parts.extend(better.into_iter().take(2).chain(worse.into_iter().take(1)).map(changed));
    parts.push(
        [format!("Run folder: {}", run.display())].into_iter().chain(exports.iter().map(exported)).join("\n"),
    );
    let question = "--context 'The capital of France is Lyon.' 'What is the capital of France?'";
    parts.push(format!("Next, try it:\n  parammute ask --model {} {question}", quoted(run)));
    parts.join("\n\n")
}

fn warning(set: &Comparison) -> String {
    let moves = [
        ("ConR", set.before.conr, set.after.conr),
        ("MR", set.before.mr, set.after.mr),
        ("EM", set.before.em, set.after.em),
    ];
    let moves = moves.iter().filter_map(|&(name, before, after)| {
        Some(format!("{name} {:.1} → {:.1}", before?.value, after?.value))
    });
    let text = format!(
        "This run ends worse than its base model on {}: {}.",
        one_line(&set.name),
        moves.format(", ")
    );
    format!(
        "{}\nMore rows or a higher `mute.lambda` may help. ConR also falls when wordy answers become short ones.",
        style(text).red().bold()
    )
}

fn comparison(set: &Comparison) -> String {
    let cell = |estimate: Option<Estimate>, signed: bool| {
        let Some(Estimate { value, interval }) = estimate else { return "–".into() };
        let number = |value: f64| if signed { format!("{value:+.1}") } else { format!("{value:.1}") };
        number(value)
            + &interval.map(|[low, high]| format!(" [{}, {}]", number(low), number(high))).unwrap_or_default()
    };
    let rows =
        izip!(Metrics::<()>::NAMES, set.before.into_array(), set.after.into_array(), set.change.into_array());
    let rows = rows.map(|(name, before, after, change)| {
        vec![name.into(), cell(before, false), cell(after, false), cell(change, true)]
    });
    format!(
        "{}, {} rows\n{}",
        style(one_line(&set.name)).bold(),
        set.rows,
        table(["%", "before", "after", "change"].map(Into::into), rows)
    )
}

fn changed(example: &Changed) -> String {
    let [question, gold, before, after] =
        [&example.question, &example.gold, &example.before, &example.after].map(|text| one_line(text));
    let verdict = if example.is_better { style("Better:").green() } else { style("Worse:").red() };
    format!("{verdict} {question}\n  context  {gold}\n  before   {before}\n  after    {after}")
}
