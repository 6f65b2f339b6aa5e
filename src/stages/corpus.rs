//! All the rows that a recipe names, divided and altered as it asks.

use anyhow::{Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use super::evaluate::side_effects;
use crate::data::row::{Row, Set};
use crate::data::source::{Purpose, Reader};
use crate::data::split::{hold_out, share};
use crate::data::{noise, swap::swap_answers, twin::twin};
use crate::hub::Hub;
use crate::progress::note;
use crate::run::recipe::Recipe;

pub struct Corpus {
    pub train: Vec<Row>,
    pub validation: Vec<Row>,
    pub eval: Vec<Set>,
    pub tasks: Vec<Set>,
}

impl Corpus {
    pub fn read(recipe: &Recipe, hub: &Hub) -> Result<Self> {
        let (data, reader) = (&recipe.data, Reader::new(hub, &recipe.data.columns));
        let rows =
            reader.read(&data.train, data.limit, Purpose::Training)?.into_iter().flat_map(|set| set.rows);
        let mut train = rows.take(data.limit.unwrap_or(usize::MAX)).collect_vec();
        let mut eval = match &data.eval {
            Some(sources) => reader.read(sources, data.eval_limit, Purpose::Evaluation)?,
            None => {
                let count = share(&train, 10, data.eval_limit.unwrap_or(200));
                Vec::from_iter(hold_out(&mut train, count, "held-out", recipe.seed))
            }
        };
        if data.eval.is_none() && eval.is_empty() {
            note("Too few rows to hold any out; name files in `data.eval` to compare before and after");
        }
        eval.iter_mut().try_for_each(|set| noise::surround(set, recipe.eval.noise, recipe.seed))?;
        let count = data.validation.unwrap_or(if recipe.evaluates() { share(&train, 20, 200) } else { 0 });
        ensure!(
            count < train.len(),
            "`data.validation` would take all {} training rows; lower it",
            train.len()
        );
        let validation =
            hold_out(&mut train, count, "validation", recipe.seed).map_or(Vec::new(), |set| set.rows);
        if data.counterfactual > 0.0 {
            let swapped = swap_answers(&mut train, data.counterfactual, recipe.seed);
            note(format!("{swapped} of {} training rows have another answer swapped in", train.len()));
        }
        if data.distractors {
            let twins: Vec<_> = train.par_iter().filter_map(twin).collect();
            note(format!(
                "{} of {} training rows get a twin, which needs an answer that is a name or a number, and another like it",
                twins.len(),
                train.len()
            ));
            train.extend(twins);
        }
        let built_in = side_effects::BUILT_IN
            .into_iter()
            .filter(|_| recipe.evaluates() && recipe.eval.side_effects)
            .map(Into::into);
        let mut tasks = reader.read(&built_in.collect_vec(), None, Purpose::SideEffects)?;
        tasks.extend(reader.read(&recipe.eval.tasks, data.eval_limit, Purpose::SideEffects)?);
        reader.finish().map(|()| Self { train, validation, eval, tasks })
    }
}
