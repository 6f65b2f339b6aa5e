//! The one training loop. The loss is its parameter.

pub mod anchor;
pub mod gradient;
pub mod loss;
pub mod preference;
mod validate;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rand::seq::SliceRandom;

use self::gradient::gradient;
use self::loss::{Loss, TERMS};
use self::validate::Validator;
use super::job::Job;
use crate::data::statistics::random;
use crate::interrupt::{self, Interrupted};
use crate::kernels::{AdamW, Kernels, Matrix, Trained};
use crate::model::decoder::Decoder;
use crate::model::memory::Division;
use crate::model::responses;
use crate::run::checkpoint::Checkpoint;
use crate::run::folder::CHECKPOINT;
use crate::run::log::{Log, Record};
use crate::run::recipe::Schedule;
use crate::{progress, team};

/// Takes `state` to the job's last step, logging and saving in `folder`. `decoder` has no adapter.
pub fn train<B: Kernels, L: Loss>(
    job: &Job,
    decoder: &Decoder<B>,
    loss: &L,
    division: &Division,
    mut state: Checkpoint<B>,
    folder: &Path,
) -> Result<()> {
    let (settings, steps, first) = (&job.recipe.train, job.scaled.steps, state.step);
    let mut log = team::lead(|| Log::resume(folder, first).map(Some))?;
    let task = progress::task("Training", steps - first, "steps");
    let (mut validator, deferral) = (Validator::resume(job, folder)?, interrupt::defer());
    let must_stop = || team::total(deferral.is_requested().into()) > 0.0;
    let diverged = |step| {
        format!(
            "the loss or its gradient is not finite at step {step}, so training has stopped; any earlier \
             checkpoint is kept. Lower `train.learning_rate`, with another --out"
        )
    };
    for (step, batch) in batches(job, loss.rows()).enumerate().take(steps).skip(first) {
        let started = Instant::now();
        let progress = step as f64 / (steps - 1).max(1) as f64;
        let gradient = gradient(&decoder.adapted(&state.adapter), &batch, loss, progress, division);
        let norm = B::global_norm(&gradient.matrices);
        ensure!(norm.is_finite() && gradient.terms.iter().all(|term| term.is_finite()), diverged(step + 1));
        // A state is saved only now that it has given a finite loss.
        let (saving, stops) = (Instant::now(), must_stop());
        if step > first && (stops || step % settings.save_every == 0) {
            team::lead(|| state.save(&folder.join(CHECKPOINT)))?;
        }
        ensure!(!stops, Interrupted(step));
        let saving = saving.elapsed();

        let learning_rate = learning_rate(job, step);
        let adamw = AdamW {
            step: i32::try_from(step + 1)?,
            learning_rate: learning_rate as f32,
            weight_decay: settings.weight_decay as f32,
            gradient_scale: (settings.max_grad_norm as f32 / (norm + 1e-6)).min(1.0),
        };
        state = update(state, gradient.matrices, adamw);

        let seconds = (started.elapsed() - saving).as_secs_f64();
        let tokens: usize = batch.iter().flat_map(|&row| loss.exchanges(row)).map(|each| each.tokens()).sum();
        let figures = TERMS.into_iter().zip(gradient.terms.iter().copied());
        let figures = figures.chain([
            ("grad_norm", norm.into()),
            ("learning_rate", learning_rate),
            ("seconds", seconds),
        ]);
        let mut record = Record::from_iter([("step".into(), state.step.into())]);
        record.extend(
            figures
                .map(|(name, value)| (name.into(), value.into()))
                .chain([("tokens".into(), tokens.into())]),
        );
        record.extend(
            validator
                .check(decoder, &state)
                .with_context(|| format!("cannot validate step {}", state.step))?,
        );
        log.iter_mut().try_for_each(|log| log.write(&record))?;
        task.status(format!("loss {:.3}, {:.0} tokens/s", gradient.terms[0], tokens as f64 / seconds));
        task.advance(1);
    }
    let trial = responses::nll(&decoder.adapted(&state.adapter), &[job.examples[0].closed()], "")?;
    ensure!(trial[0] < f32::MAX.into(), diverged(steps));
    state.moments.clear();
    team::lead(|| state.save(&folder.join(CHECKPOINT)))?;
    ensure!(!must_stop(), Interrupted(steps));
    Ok(())
}

/// Epoch after epoch. Each has a shuffle of its own, so a resumed run finds its place by counting.
fn batches(job: &Job, rows: usize) -> impl Iterator<Item = Vec<usize>> {
    (0..).flat_map(move |epoch: usize| {
        let mut order = (0..rows).collect_vec();
        if job.recipe.data.shuffle {
            order.shuffle(&mut random(job.recipe.seed, &format!("epoch {epoch}")));
        }
        order.chunks(job.scaled.batch_size).map(<[_]>::to_vec).collect_vec()
    })
}

/// `step` counts from 0.
fn learning_rate(job: &Job, step: usize) -> f64 {
    let settings = &job.recipe.train;
    let span = settings.schedule_steps.unwrap_or(job.scaled.steps) as f64;
    let (step, warmup) = (
        step as f64,
        if settings.warmup > 0.0 { (settings.warmup * span + 1e-9).floor().max(1.0) } else { 0.0 },
    );
    job.scaled.learning_rate
        * match settings.schedule {
            _ if step < warmup => (step + 1.0) / warmup,
            Schedule::Constant => 1.0,
            Schedule::Cosine => {
                0.5 * (1.0 + (std::f64::consts::PI * (step - warmup) / (span - warmup)).cos())
            }
        }
}

/// Takes the state apart, so that nothing shares its matrices and they are updated in place.
fn update<B: Kernels>(state: Checkpoint<B>, gradients: Vec<Matrix<B>>, adamw: AdamW) -> Checkpoint<B> {
    let Checkpoint { step, muting, mut adapter, moments, .. } = state;
    let (sites, values): (Vec<_>, Vec<_>) = std::mem::take(&mut adapter.updates).into_iter().unzip();
    let trained = values.into_iter().flatten().zip_eq(moments).map(|(value, [mean, variance])| Trained {
        value,
        mean,
        variance,
    });
    let trained = B::adamw(trained.collect(), gradients, adamw);
    let (values, moments): (Vec<_>, _) =
        trained.into_iter().map(|each| (each.value, [each.mean, each.variance])).unzip();
    adapter.updates = sites.into_iter().zip(values.into_iter().tuples().map(|(a, b)| [a, b])).collect();
    Checkpoint { step: step + 1, muting, adapter, moments, validation_nll: None }
}
