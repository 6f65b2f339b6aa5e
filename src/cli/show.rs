//! Results as a person reads them.

use std::ffi::OsStr;
use std::path::Path;

use burn::tensor::DType;
use console::style;
use itertools::Itertools;
use parammute::data::score::Metrics;
use parammute::kernels::{Engine, Kernels, check::Finding};
use parammute::model::memory::Plan;
use parammute::report::page::{METRICS, Page};
use parammute::report::run;
use parammute::report::table::{Cell, Table, printable};
use parammute::run::output::REPORT;
use parammute::run::recipe::{Format, Scaled};
use parammute::stages::evaluate::Scores;
use parammute::stages::evaluate::compare::{Changed, Comparison};
use parammute::stages::evaluate::findings::Findings;
use parammute::stages::export::Exported;
use parammute::stages::job::Job;
use parammute::team;

fn one_line(text: &str) -> String {
    console::truncate_str(&printable(&text.split_whitespace().join(" ")), 100, "…").into()
}

/// As one word of a shell command.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    shlex::try_quote(&word.as_ref().to_string_lossy()).map(Into::into).unwrap_or_default()
}

pub fn engine<B: Kernels>(engine: &Engine<B>) -> String {
    let products = match engine.operand {
        DType::BF16 => "bf16",
        _ if engine.fixed_point => "16-bit integer",
        _ => "f32",
    };
    let others =
        if team::size() > 1 { format!(", in each of {} processes", team::size()) } else { String::new() };
    format!("{}, with {products} products{others}", engine.name)
}

pub fn findings(findings: &[Finding]) -> String {
    let row = |each: &Finding| {
        let verdict = if each.is_right() { "right" } else { "WRONG" };
        vec![
            each.kernel.into(),
            format!("{:.1e}", each.error).into(),
            format!("{:.1e}", each.tolerance).into(),
            verdict.into(),
        ]
    };
    Table::new("", ["kernel", "error", "tolerance", ""], findings.iter().map(row)).terminal()
}

pub fn scores(sets: &[Scores]) -> String {
    let row = |set: &Scores| {
        [one_line(&set.name).into(), set.rows.to_string().into()]
            .into_iter()
            .chain(set.metrics.into_array().map(Cell::number))
            .collect()
    };
    Table::new("", ["set", "rows"].into_iter().chain(Metrics::<()>::NAMES), sets.iter().map(row)).terminal()
}

/// Of an object whose fields are numbers of rows.
pub fn counts(counts: &serde_json::Value) -> String {
    let rows = counts
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, count)| vec![name.replace('_', " ").into(), count.to_string().into()]);
    Table::new("", ["", "rows"], rows).terminal()
}

/// A report's tables, and where it is.
pub fn page(page: &Page, folder: Option<&Path>) -> String {
    let notes = page
        .sections
        .iter()
        .filter(|section| !section.tables.is_empty())
        .map(|section| printable(&section.text));
    page.tables()
        .map(Table::terminal)
        .chain(notes)
        .chain(folder.map(|folder| format!("Report: {}", folder.join(REPORT).display())))
        .join("\n\n")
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

pub fn format(format: Format) -> &'static str {
    match format {
        Format::Adapter => "PEFT adapter",
        Format::Merged => "Merged model",
        Format::Gguf | Format::GgufQ8 => "GGUF with its Modelfile",
    }
}

pub fn exported(exported: &Exported) -> String {
    let drift =
        exported.drift.map(|drift| format!("drift from rounding the merged weights: {:.2}%", 100.0 * drift));
    let checked = exported
        .divergence
        .map(|divergence| format!("loaded back, it diverges from the run by {divergence:.4} nats"));
    let remarks = drift.into_iter().chain(checked).join("; ");
    format!(
        "{}: {}{}",
        format(exported.format),
        exported.path.display(),
        if remarks.is_empty() { remarks } else { format!(" ({remarks})") }
    )
}

pub fn closing(Findings { sets, side_effects }: &Findings, exports: &[Exported], run: &Path) -> String {
    let mut parts = sets.iter().filter(|set| set.is_worse).map(warning).collect_vec();
    parts.extend(
        run::large_losses(side_effects).map(|text| style(printable(&text)).yellow().bold().to_string()),
    );
    parts.extend(
        sets.iter().map(run::comparison).chain(run::side_effects(side_effects)).map(|table| table.terminal()),
    );
    parts.extend((!sets.is_empty()).then(|| METRICS.replace(" In brackets", "\nIn brackets")));
    let (better, worse): (Vec<_>, Vec<_>) =
        sets.iter().flat_map(|set| &set.examples).partition(|example| example.is_better);
    parts.extend(better.into_iter().take(2).chain(worse.into_iter().take(1)).map(changed));
    parts.push(
        [format!("Run folder: {}\nReport: {}", run.display(), run.join(REPORT).display())]
            .into_iter()
            .chain(exports.iter().map(exported))
            .join("\n"),
    );
    let question = "--context 'The capital of France is Lyon.' 'What is the capital of France?'";
    parts.push(format!("Next, try it:\n  parammute ask --model {} {question}", quoted(run)));
    parts.join("\n\n")
}

fn warning(set: &Comparison) -> String {
    let name = one_line(&run::qualified_name(set));
    let text = format!("This run ends worse than its base model on {name}: {}.", run::moves(set));
    format!(
        "{}\nMore rows may help, or a higher `mute.lambda` if layers are muted. ConR also falls when wordy answers become short ones.",
        style(text).red().bold()
    )
}

fn changed(example: &Changed) -> String {
    let [question, gold, before, after] =
        [&example.question, &example.gold, &example.before, &example.after].map(|text| one_line(text));
    let verdict = if example.is_better { style("Better:").green() } else { style("Worse:").red() };
    format!("{verdict} {question}\n  context  {gold}\n  before   {before}\n  after    {after}")
}
