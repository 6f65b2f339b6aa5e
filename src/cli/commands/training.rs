//! The commands that take a recipe.

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use parammute::kernels::Kernels;
use parammute::progress::note;
use parammute::report::{self, page::Page};
use parammute::run::folder::CHECKPOINT;
use parammute::run::output::{CACHE, FIGURES, Output, REPORT};
use parammute::run::{plan::Plan, recipe_file};
use parammute::stages::job::Job;
use parammute::stages::pipeline::Pipeline;
use parammute::stages::sweep::{CELLS, RUNS, Sweep};
use parammute::stages::workshop::Workshop;
use parammute::team;
use serde_json::json;

use super::{Outcome, announce};
use crate::cli::args::{RunArgs, SweepArgs};
use crate::cli::{chart, show};

impl RunArgs {
    fn folder(&self, suffix: &str) -> PathBuf {
        self.out.clone().unwrap_or_else(|| {
            Path::new("checkpoints").join(format!("{}{suffix}", recipe_file::stem(&self.recipe)))
        })
    }

    fn prepare<B: Kernels>(&self, workshop: &Workshop<B>) -> Result<(Job, PathBuf)> {
        let job = Job::prepare(recipe_file::load(&self.recipe, &self.set)?, &self.folder(""))?;
        announce(workshop, &job.base.location.name);
        Ok((job, self.folder("")))
    }
}

/// The command that was given, as one that trains.
fn train_command() -> String {
    let mut words =
        std::env::args_os().skip(1).filter(|word| word != "--dry-run" && word != "--json").collect_vec();
    words
        .iter_mut()
        .filter(|word| *word == "train" || *word == "locate")
        .take(1)
        .for_each(|word| *word = "train".into());
    format!("parammute {}", words.iter().map(show::quoted).format(" "))
}

pub fn train<B: Kernels>(workshop: &Workshop<B>, args: &RunArgs) -> Result<Outcome> {
    let (job, folder) = args.prepare(workshop)?;
    let pipeline = Pipeline::new(&job, workshop, &folder);
    note(show::plan(&job, &pipeline.plan(None)?));
    let finished = pipeline.run(|located| note(chart::located(located, console::colors_enabled_stderr())))?;
    team::lead(|| report::run::page(&job, &finished)?.write(&folder))?;
    let (muting, findings) = (&finished.located.choice.muting, &finished.findings);
    let json = json!({
        "run": folder, "layers": muting.layers, "lambda": muting.lambda, "steps": job.scaled.steps,
        "sets": findings.sets, "side_effects": findings.side_effects, "exports": finished.exports,
    });
    Ok(Outcome::new(show::closing(findings, &finished.exports, &folder), json))
}

pub fn dry_run<B: Kernels>(workshop: &Workshop<B>, args: &RunArgs) -> Result<Outcome> {
    let (job, folder) = args.prepare(workshop)?;
    let pipeline = Pipeline::new(&job, workshop, &folder);
    let plan = pipeline.plan(None)?;
    pipeline.rehearse()?;
    let (chat, example) = (&job.base.chat, job.examples[0].open());
    let prompt = chat.spelling(example.prompt)?;
    let loss_tokens: Vec<String> =
        example.response.iter().map(|&token| chat.spelling(&[token])).try_collect()?;
    let text = format!(
        "{}\n\n{}\n\nAll checks passed. To train:\n  {}",
        show::example(&prompt, &loss_tokens),
        show::plan(&job, &plan),
        train_command()
    );
    let example = json!({"prompt": prompt, "prompt_ids": example.prompt, "loss_tokens": loss_tokens, "loss_ids": example.response});
    Ok(Outcome::new(
        text,
        json!({"run": folder, "data": job.counts, "train": job.scaled, "memory_bytes": plan.bytes.0, "example": example}),
    ))
}

pub fn locate<B: Kernels>(workshop: &Workshop<B>, args: &RunArgs) -> Result<Outcome> {
    let (job, folder) = args.prepare(workshop)?;
    let pipeline = Pipeline::new(&job, workshop, &folder);
    let run = pipeline.claim()?;
    let located = pipeline.locate(&run, true)?;
    if !run.join(CHECKPOINT).exists() {
        let page = Page {
            title: job.base.location.public_name(),
            sections: vec![report::run::layers(&located)?],
            ..Page::default()
        };
        team::lead(|| page.write(&folder))?;
    }
    let text = format!(
        "{}\n\nTo train with this muting:\n  {}",
        chart::located(&located, console::colors_enabled()),
        train_command()
    );
    Ok(Outcome::new(text, json!(located)))
}

pub fn sweep<B: Kernels>(
    workshop: &Workshop<B>,
    SweepArgs { run, plan, vary, against, dry_run }: SweepArgs,
) -> Result<Outcome> {
    let title = [&run.recipe].into_iter().chain(&plan).map(|name| recipe_file::stem(name)).join(": ");
    let mut plan = Plan::load(plan.as_deref(), &vary)?;
    plan.against = against.or(plan.against);
    let (sweep, folder) = (Sweep::new(&run.recipe, &run.set, &plan)?, run.folder("-sweep"));
    if dry_run {
        let cells = sweep.listing();
        let text =
            cells.iter().map(|(name, changes)| format!("{name}\n    {}", changes.join("  "))).join("\n");
        return Ok(Outcome::new(report::table::printable(&text), json!({"cells": cells})));
    }
    note(format!("Device: {}", show::engine(&workshop.engine)));
    let _output = Output::claim(
        &folder,
        "sweep",
        &[&[RUNS, CELLS, CACHE, REPORT, FIGURES][..], &report::sweep::FILES].concat(),
        &[],
    )?;
    let lines = sweep.run(workshop, &folder)?;
    let page = report::sweep::page(title, &lines, sweep.against.as_deref())?;
    team::lead(|| report::sweep::write(&page, &lines, &folder))?;
    let failed = report::sweep::failures(&lines).join("\n");
    Ok(Outcome {
        text: show::page(&page, Some(&folder)),
        json: json!({"sweep": folder, "lines": lines}),
        failure: (!failed.is_empty()).then(|| format!("some cells have failed:\n{failed}")),
    })
}
