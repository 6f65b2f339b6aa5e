//! Many runs in one folder, which share all that they have in common.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::evaluate::compare::Judged;
use super::evaluate::findings::{Findings, Performance};
use super::evaluate::side_effects::Measured;
use super::job::Job;
use super::pipeline::Pipeline;
use super::workshop::Workshop;
use crate::files;
use crate::interrupt::Interrupted;
use crate::kernels::Kernels;
use crate::model::muting::Muting;
use crate::progress::note;
use crate::run::folder::Identity;
use crate::run::output::CACHE;
use crate::run::plan::{Cell, Plan, Point};
use crate::run::recipe::Recipe;
use crate::run::recipe_file;

pub const RUNS: &str = "runs";
pub const CELLS: &str = "cells";

pub struct Sweep {
    cells: Vec<(Cell, Recipe)>,
    pub against: Option<String>,
}

/// The cells that differ only in their seed, taken together.
#[derive(Serialize)]
pub struct Line {
    pub name: String,
    pub variant: String,
    /// Its values in its variant's grid, and then in the plan's.
    pub point: Point,
    /// One for each seed.
    pub runs: Vec<PathBuf>,
    pub mutings: Vec<Muting>,
    /// Against the base model, or the variant that the plan names.
    #[serde(flatten)]
    pub findings: Findings,
    pub error: Option<String>,
}

/// A [`Performance`] without its texts.
#[derive(Clone)]
struct Summary(Vec<Judged>, Vec<Measured>);

struct Done {
    run: PathBuf,
    muting: Muting,
    /// Before and after.
    summaries: [Summary; 2],
}

fn without_seed(point: &Point) -> Point {
    point.iter().filter(|(key, _)| key != "seed").cloned().collect()
}

fn name(variant: &str, point: &Point) -> String {
    let values = point
        .iter()
        .map(|(key, value)| format!("{key} = {}", value.as_str().map_or(value.to_string(), Into::into)));
    [variant.into()].into_iter().chain(values).filter(|part: &String| !part.is_empty()).join(", ")
}

/// The folder in `parent` for this recipe, under whichever name it got first.
fn folder_for(parent: &Path, name: &str, recipe: &Recipe) -> Result<PathBuf> {
    let mark = format!("{:012x}", xxh3_64(toml::to_string(recipe)?.as_bytes()) >> 16);
    // The mark changes when recipes gain a key, but a run's identity does not.
    let is_its = |path: &PathBuf| {
        path.to_string_lossy().ends_with(&mark)
            || Identity::load_if_present(path)
                .is_ok_and(|run| run.is_some_and(|run| run.recipe.for_training() == *recipe))
    };
    let existing = files::list(parent).unwrap_or_default().into_iter().find(is_its);
    Ok(existing.unwrap_or(parent.join(format!("{}-{mark}", files::name_after(name)))))
}

impl Sweep {
    /// Refuses any cell that is no recipe before one is run. Nothing is exported unless that is asked for.
    pub fn new(recipe: &str, changes: &[String], plan: &Plan) -> Result<Self> {
        let with_recipe = |cell: Cell| {
            let recipe =
                recipe_file::load(recipe, &[&["export.formats=[]".into()], changes, &cell.changes].concat())
                    .with_context(|| format!("in the cell that sets {}", cell.changes.join(", ")))?;
            anyhow::ensure!(
                recipe.evaluates(),
                "`data.eval` is empty, so the sweep would have nothing to show"
            );
            Ok((cell, recipe))
        };
        let cells: Vec<(Cell, Recipe)> = plan.cells()?.into_iter().map(with_recipe).try_collect()?;
        let varies_lambda = cells
            .iter()
            .flat_map(|(cell, _)| cell.own.iter().chain(&cell.shared))
            .any(|(key, _)| key.ends_with(".lambda"));
        let mutes = cells
            .iter()
            .any(|(_, recipe)| recipe.mute.layers.as_ref().is_none_or(|layers| !layers.is_empty()));
        anyhow::ensure!(
            mutes || !varies_lambda,
            "`mute.layers` is empty, so λ changes nothing; give layers, or leave them to be located"
        );
        Ok(Self { cells, against: plan.against.clone() })
    }

    /// Each cell's name, with all that it changes.
    pub fn listing(&self) -> Vec<(String, &[String])> {
        self.cells
            .iter()
            .map(|(cell, _)| (name(&cell.variant, &[&cell.own[..], &cell.shared].concat()), &*cell.changes))
            .collect()
    }

    /// A cell that fails is reported in its line, and the others go on.
    pub fn run<B: Kernels>(&self, workshop: &Workshop<B>, folder: &Path) -> Result<Vec<Line>> {
        let (names, mut results) = (self.listing(), Vec::new());
        // One model at a time, so that each is loaded once.
        for index in (0..names.len()).sorted_by_key(|&index| {
            self.cells.iter().position(|(_, recipe)| recipe.model == self.cells[index].1.model)
        }) {
            let (name, recipe) = (&names[index].0, &self.cells[index].1);
            note(format!("\n[{}/{}] {name}", results.len() + 1, names.len()));
            match run_cell(workshop, folder, name, recipe) {
                // One process cannot leave a cell that the others are still in.
                Err(error) if error.is::<Interrupted>() || crate::team::size() > 1 => return Err(error),
                result => results
                    .push((index, result.inspect_err(|error| note(format!("{name} has failed: {error:#}"))))),
            }
        }
        let results =
            results.into_iter().sorted_by_key(|(index, _)| *index).map(|(_, result)| result).collect_vec();
        let point = |cell: &Cell| without_seed(&[&cell.own[..], &cell.shared].concat());
        let line_of = |index: usize| name(&self.cells[index].0.variant, &point(&self.cells[index].0));
        let lines = (0..results.len()).map(line_of).unique().map(|name| {
            let members = (0..results.len()).filter(|&index| line_of(index) == name).collect_vec();
            let (cell, done) = (
                &self.cells[members[0]].0,
                members.iter().filter_map(|&index| results[index].as_ref().ok()).collect_vec(),
            );
            let findings = self.compare(&members, &results);
            Line {
                name: if name.is_empty() { "the recipe".into() } else { name },
                variant: cell.variant.clone(),
                point: point(cell),
                runs: done.iter().map(|done| done.run.clone()).collect(),
                mutings: done.iter().map(|done| done.muting.clone()).collect(),
                error: findings.as_ref().err().map(|error| format!("{error:#}")),
                findings: findings.unwrap_or_default(),
            }
        });
        Ok(lines.collect())
    }

    /// These cells' rows, one seed after another, against those of their references.
    fn compare(&self, members: &[usize], results: &[Result<Done>]) -> Result<Findings> {
        let summary = |index: usize, side: usize| {
            results[index]
                .as_ref()
                .map(|done| &done.summaries[side])
                .map_err(|error| anyhow::anyhow!("{error:#}"))
        };
        let reference = |index: usize| {
            let Some(name) = &self.against else { return summary(index, 0) };
            let other = self
                .cells
                .iter()
                .position(|(cell, _)| cell.variant == *name && cell.shared == self.cells[index].0.shared);
            summary(other.expect("the plan has checked it"), 1)
                .with_context(|| format!("{name}, which it is compared with, has failed"))
        };
        let after = Summary::pooled(members.iter().map(|&index| summary(index, 1)).try_collect()?);
        let before = Summary::pooled(members.iter().map(|&index| reference(index)).try_collect()?);
        anyhow::ensure!(
            before.shape() == after.shape(),
            "it was evaluated on other rows than what it is compared with"
        );
        Ok(Findings {
            sets: after.0.iter().zip(&before.0).map(|(after, before)| after.against(before, 0)).collect(),
            side_effects: after
                .1
                .iter()
                .zip(&before.1)
                .map(|(after, before)| after.against(before, members.len(), 0))
                .collect(),
        })
    }
}

fn run_cell<B: Kernels>(workshop: &Workshop<B>, folder: &Path, name: &str, recipe: &Recipe) -> Result<Done> {
    let run = folder_for(&folder.join(RUNS), name, &recipe.for_training())?;
    let job = Job::prepare(recipe.clone(), &run)?;
    let mut pipeline = Pipeline::new(&job, workshop, &run);
    pipeline.cache = folder.join(CACHE);
    let finished = pipeline
        .run_evaluating_into(&folder_for(&folder.join(CELLS), name, recipe)?, |found| {
            note(format!("Muting {}", found.choice.muting))
        })?;
    let summary = |Performance { sets, tasks }| {
        Summary(sets.iter().map(|set| Judged::new(set, recipe.eval.scoring)).collect(), tasks)
    };
    Ok(Done {
        run: run.clone(),
        muting: finished.located.choice.muting,
        summaries: finished.performances.map(summary),
    })
}

impl Summary {
    fn pooled(seeds: Vec<&Self>) -> Self {
        let mut all = seeds[0].clone();
        for Self(sets, tasks) in &seeds[1..] {
            for (all, set) in all.0.iter_mut().zip(sets) {
                all.contexts.extend(&set.contexts);
                all.verdicts.extend(&set.verdicts);
            }
            all.1.iter_mut().zip(tasks).for_each(|(all, task)| all.rows.extend(&task.rows));
        }
        all
    }

    fn shape(&self) -> Vec<(&String, usize)> {
        self.0
            .iter()
            .map(|set| (&set.name, set.verdicts.len()))
            .chain(self.1.iter().map(|task| (&task.name, task.rows.len())))
            .collect()
    }
}
