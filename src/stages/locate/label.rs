//! Is the model's response to a row faithful to its context?

use anyhow::Result;
use itertools::Itertools;

use crate::data::row::Label;
use crate::data::score::mentions;
use crate::kernels::Kernels;
use crate::model::rule::Rule;
use crate::progress::note;
use crate::run::recipe::Labels;
use crate::stages::belief::beliefs;
use crate::stages::job::Job;
use crate::stages::workshop::Respondent;

/// The labels of the job's sample, each with its place in the job's examples.
/// A row that brings its own label keeps it. One on which the model has no settled belief gets none.
pub fn label<B: Kernels>(job: &Job, base: &Respondent<B>) -> Result<Vec<(usize, Label)>> {
    let unlabelled =
        job.sample.iter().copied().filter(|&example| job.row(example).label.is_none()).collect_vec();
    let responses = match job.recipe.locate.labels {
        Labels::Answer => {
            let prompts = unlabelled.iter().map(|&example| job.examples[example].open().prompt).collect_vec();
            base.answers(&prompts, &Rule::default(), job.recipe.eval.max_new_tokens, "Labelling")?
                .into_iter()
                .map(Some)
                .collect_vec()
        }
        Labels::Belief => {
            let rows = unlabelled.iter().map(|&example| job.row(example)).collect_vec();
            beliefs(base, &job.recipe, &rows)?.into_iter().map(|belief| Some(belief?.response)).collect()
        }
    };
    let made = unlabelled.iter().zip(responses).filter_map(|(&example, response)| {
        response.map(|response| {
            (example, Label { is_faithful: mentions(&response, &job.row(example).answers), response })
        })
    });
    let brought = job.sample.iter().filter_map(|&example| Some((example, job.row(example).label.clone()?)));
    let labels = brought.chain(made).collect_vec();
    if labels.len() < job.sample.len() {
        note(format!(
            "{} rows dropped: the model has no settled belief about them",
            job.sample.len() - labels.len()
        ));
    }
    Ok(labels)
}
