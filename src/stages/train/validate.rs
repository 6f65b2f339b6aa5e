//! The figures on the validation rows during training, and the checkpoint that is best by them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use crate::data::example::Example;
use crate::data::score::{Metrics, percentages};
use crate::data::statistics::mean;
use crate::kernels::{Kernels, cpu::Cpu};
use crate::model::decoder::Decoder;
use crate::model::generate::Generation;
use crate::model::responses;
use crate::model::rule::Rule;
use crate::progress::note;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::BEST;
use crate::run::log::Record;
use crate::stages::job::Job;
use crate::team;

pub struct Validator<'a> {
    job: &'a Job,
    path: PathBuf,
    lowest: f64,
}

impl<'a> Validator<'a> {
    pub fn resume(job: &'a Job, folder: &Path) -> Result<Self> {
        let path = folder.join(BEST);
        let best = path
            .exists()
            .then(|| Checkpoint::<Cpu>::load(&path, &job.base.config, &Default::default()))
            .transpose()?;
        Ok(Self { job, path, lowest: best.and_then(|best| best.validation_nll).unwrap_or(f32::MAX.into()) })
    }

    /// The figures of `state`, if it is due. `decoder` has no adapter.
    pub fn check<B: Kernels>(&mut self, decoder: &Decoder<B>, state: &Checkpoint<B>) -> Result<Record> {
        let Job { recipe, scaled, base, validation: (rows, examples), .. } = self.job;
        let every = recipe.train.validate_every.unwrap_or(scaled.steps.div_ceil(4));
        if examples.is_empty() || !state.step.is_multiple_of(every) && state.step < scaled.steps {
            return Ok(Record::new());
        }
        let (tuned, exchanges) = (
            decoder.adapted(&state.adapter).for_inference(),
            examples.iter().map(Example::open).collect_vec(),
        );
        let nll = mean(responses::nll(&tuned, &exchanges, "")?.into_iter()).expect("there are rows");
        let generation = Generation {
            max_new_tokens: recipe.eval.max_new_tokens,
            stops: &base.chat.stops,
            rule: &Rule::default(),
        };
        let answers = generation.run(&tuned, &exchanges.iter().map(|each| each.prompt).collect_vec(), "")?;
        let judge = |(example, tokens): (&Example, &Vec<u32>)| {
            anyhow::Ok(recipe.eval.scoring.judge(&rows[example.row], &base.chat.text(tokens)?))
        };
        let metrics =
            percentages(examples.iter().zip(&answers).map(judge).collect::<Result<Vec<_>>>()?.iter());

        let is_best = nll < self.lowest;
        if is_best {
            let best = Checkpoint {
                step: state.step,
                muting: state.muting.clone(),
                adapter: state.adapter.clone(),
                moments: Vec::new(),
                validation_nll: Some(nll),
            };
            team::lead(|| best.save(&self.path))?;
            self.lowest = nll;
        }
        let metrics = Metrics::<()>::NAMES
            .into_iter()
            .zip(metrics.into_array())
            .filter_map(|(name, value)| Some((name, value?)));
        let shown = metrics.clone().map(|(name, value)| format!("{name} {value:.1}")).join(", ");
        note(format!(
            "Validation at step {}: NLL {nll:.3}, {shown}{}",
            state.step,
            if is_best { " (best so far)" } else { "" }
        ));
        Ok([("nll", nll)]
            .into_iter()
            .chain(metrics)
            .map(|(name, value)| (format!("validation_{}", name.to_lowercase()), value.into()))
            .collect())
    }
}
