//! A run's model beside its base model: on the evaluation sets, and at other tasks.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::compare::{Comparison, compare};
use super::side_effects::{Measured, SideEffect};
use super::{PREDICTIONS, write_predictions};
use crate::data::row::Set;
use crate::files;
use crate::run::recipe::Recipe;

const RESULTS: &str = "results.json";
const SIDE_EFFECTS: &str = "side-effects.json";

/// What one model did.
#[derive(Default)]
pub struct Performance {
    /// With their predictions.
    pub sets: Vec<Set>,
    pub tasks: Vec<Measured>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    pub sets: Vec<Comparison>,
    pub side_effects: Vec<SideEffect>,
}

impl Findings {
    /// Compares the two, and writes both and the comparison to `folder`.
    pub fn record([before, after]: &[Performance; 2], recipe: &Recipe, folder: &Path) -> Result<Self> {
        let mut sets = before
            .sets
            .iter()
            .zip(&after.sets)
            .map(|(before, after)| compare(before, after, recipe.eval.scoring, recipe.seed))
            .collect_vec();
        let conditions =
            recipe.eval.conditions().map(|conditions| format!(" ({conditions})")).unwrap_or_default();
        sets.iter_mut().for_each(|set| set.name += &conditions);
        let side_effects = before
            .tasks
            .iter()
            .zip(&after.tasks)
            .map(|(before, after)| after.against(before, 1, recipe.seed))
            .collect_vec();
        if sets.len() + side_effects.len() > 0 {
            crate::team::lead(|| {
                write_predictions(&folder.join(format!("base-{PREDICTIONS}")), &before.sets)?;
                write_predictions(&folder.join(PREDICTIONS), &after.sets)?;
                files::write_json(&folder.join(RESULTS), &sets)?;
                files::write_json(&folder.join(SIDE_EFFECTS), &side_effects)
            })?;
        }
        Ok(Self { sets, side_effects })
    }

    /// Without the examples, which are users' rows.
    pub fn load(folder: &Path) -> Result<Self> {
        Ok(Self {
            sets: files::read_json_if_present(&folder.join(RESULTS))?.unwrap_or_default(),
            side_effects: files::read_json_if_present(&folder.join(SIDE_EFFECTS))?.unwrap_or_default(),
        })
    }
}
