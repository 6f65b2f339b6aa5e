//! The commands that put rows to a model, or score what it said.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;
use parammute::data::columns::Columns;
use parammute::data::noise;
use parammute::data::prompt::{Method, Role};
use parammute::data::row::{Row, Set};
use parammute::data::score::Scoring;
use parammute::data::source::{self, Purpose};
use parammute::endpoint::{Endpoint, REPLIES};
use parammute::hub::Hub;
use parammute::kernels::Kernels;
use parammute::model::{embedder::Embedder, location::Location};
use parammute::report::{self, sample::SAMPLE, table::printable};
use parammute::run::output::{CACHE, FIGURES, Output, REPORT};
use parammute::run::recipe::{Eval, Locate, Recipe};
use parammute::stages::belief::elicit;
use parammute::stages::build::{Builder, COUNTS, FAITHFUL, LABELLED, UNFAITHFUL};
use parammute::stages::evaluate::{self, PREDICTIONS, Questions};
use parammute::stages::open::Model;
use parammute::stages::workshop::Workshop;
use parammute::team;
use serde_json::json;

use super::{Outcome, announce};
use crate::cli::args::{AnalyseArgs, BuildArgs, DataArgs, EvalArgs, ModelArgs};
use crate::cli::show;

impl ModelArgs {
    pub(super) fn open<B: Kernels>(&self, workshop: &Workshop<B>, hub: &Hub) -> Result<Model> {
        let mut model = Model::open(&self.model, self.base.as_deref(), hub)?;
        model.mute(self.mute.clone(), self.lambda)?;
        announce(workshop, &format!("{}, muting {}", self.model, model.all_muting()));
        Ok(model)
    }
}

impl DataArgs {
    /// How beliefs are drawn.
    fn recipe(&self, model: &ModelArgs) -> Result<Recipe> {
        let (belief_prompt, samples, temperature) =
            (self.belief_prompt.clone(), self.belief_samples, self.belief_temperature);
        ensure!(belief_prompt.contains("{question}"), "--belief-prompt must hold {{question}}");
        ensure!(temperature.is_finite() && temperature >= 0.0, "--belief-temperature must be 0 or more");
        Ok(Recipe {
            seed: self.seed,
            locate: Locate { belief_prompt, samples, temperature, ..Locate::default() },
            eval: Eval { max_new_tokens: model.max_new_tokens, ..Eval::default() },
            ..Recipe::default()
        })
    }

    fn read(&self, purpose: Purpose) -> Result<Vec<Set>> {
        source::read(&self.data, &Columns::parse(&self.column)?, self.limit, purpose)
    }
}

fn claim(folder: Option<&Path>, command: &str, names: &[&str], data: &DataArgs) -> Result<Option<Output>> {
    folder.map(|folder| Output::claim(folder, command, names, &source::paths(&data.data))).transpose()
}

/// The sets with their predictions, and the seconds that took once the model was loaded.
fn predict<B: Kernels>(
    workshop: &Workshop<B>,
    model: &Model,
    sets: Vec<Set>,
    method: Method,
    max_new_tokens: usize,
) -> Result<(Vec<Set>, f64)> {
    let respondent = workshop.respondent(model, None);
    let (config, started) = (&respondent.decoder()?.config, Instant::now());
    let questions = Questions::new(model.encoder(Role::User), config, &sets, method, max_new_tokens)?;
    Ok((questions.ask(&respondent, sets, "Answering")?, started.elapsed().as_secs_f64()))
}

pub fn eval<B: Kernels>(workshop: &Workshop<B>, args: EvalArgs) -> Result<Outcome> {
    let mut sets = args.data.read(Purpose::Evaluation)?;
    sets.iter_mut().try_for_each(|set| noise::surround(set, args.noise.unwrap_or(0), args.data.seed))?;
    let model = args.model.open(workshop, &Hub::default())?;
    let output = claim(args.out.as_deref(), "eval", &[PREDICTIONS, REPORT, FIGURES], &args.data)?;
    if args.elicit {
        elicit(&workshop.respondent(&model.untuned()?, None), &args.data.recipe(&args.model)?, &mut sets)?;
    }
    let (sets, seconds) = predict(workshop, &model, sets, args.method, args.model.max_new_tokens)?;
    if let Some(Output { path, .. }) = &output {
        let subtitle = format!("Method {}, muting {}", args.method.name(), model.all_muting());
        team::lead(|| {
            evaluate::write_predictions(&path.join(PREDICTIONS), &sets)?;
            report::evaluation::page(model.title(), subtitle, &sets, args.scoring)?.write(path)
        })?;
    }
    let mut outcome = scores(&sets, args.scoring);
    outcome.json["seconds"] = seconds.into();
    Ok(outcome)
}

pub fn score(files: &[String], columns: &[String], scoring: Scoring) -> Result<Outcome> {
    Ok(scores(&source::read(files, &Columns::parse(columns)?, None, Purpose::Scoring)?, scoring))
}

fn scores(sets: &[Set], scoring: Scoring) -> Outcome {
    let sets = sets.iter().map(|set| evaluate::score(set, scoring)).collect_vec();
    Outcome::new(show::scores(&sets), json!({"sets": sets}))
}

pub fn ask<B: Kernels>(
    workshop: &Workshop<B>,
    args: &ModelArgs,
    context: Option<String>,
    question: String,
) -> Result<Outcome> {
    ensure!(!question.trim().is_empty(), "the question is empty");
    let method = if context.is_some() { Method::Vanilla } else { Method::ClosedBook };
    let set = Set {
        name: "ask".into(),
        rows: vec![Row { question, context: context.unwrap_or_default(), ..Row::default() }],
    };
    let (sets, seconds) = predict(
        workshop,
        &args.open(workshop, &Hub::preferring_cache())?,
        vec![set],
        method,
        args.max_new_tokens,
    )?;
    let answer = &sets[0].rows[0].prediction;
    Ok(Outcome::new(printable(answer), json!({"answer": answer, "seconds": seconds})))
}

pub fn analyse<B: Kernels>(workshop: &Workshop<B>, args: AnalyseArgs) -> Result<Outcome> {
    let (sets, hub) = (args.data.read(Purpose::Evaluation)?, Hub::default());
    let (model, embedder) =
        (args.model.open(workshop, &hub)?, Embedder::open(&Location::open(&args.embedder, &hub)?)?);
    let output = claim(args.out.as_deref(), "analyse", &[REPORT, FIGURES], &args.data)?;
    let usages =
        evaluate::analyse::analyse(workshop, &model, &embedder, sets, &args.data.recipe(&args.model)?)?;
    let page = report::analysis::page(model.title(), &usages)?;
    team::lead(|| output.iter().try_for_each(|output| page.write(&output.path)))?;
    Ok(Outcome::new(show::page(&page, args.out.as_deref()), json!({"models": usages})))
}

pub fn build<B: Kernels>(workshop: &Workshop<B>, args: BuildArgs) -> Result<Outcome> {
    let judges: Vec<_> = args.judge.iter().map(|address| Endpoint::parse(address)).try_collect()?;
    let labeller = args.labeller.as_deref().map(Endpoint::parse).transpose()?;
    let rows = args.data.read(Purpose::Building)?.into_iter().flat_map(|set| set.rows).collect();
    let (model, recipe, folder) =
        (args.model.open(workshop, &Hub::default())?, &args.data.recipe(&args.model)?, &args.out);
    let _output = Output::claim(
        folder,
        "build",
        &[FAITHFUL, UNFAITHFUL, LABELLED, COUNTS, SAMPLE, REPLIES, CACHE],
        &source::paths(&args.data.data),
    )?;
    let builder = Builder {
        judges: &judges,
        labeller: labeller.as_ref(),
        concurrency: args.concurrency,
        recipe,
        folder,
    };
    let built = builder.build(&workshop.respondent(&model, Some(&folder.join(CACHE))), rows)?;
    team::lead(|| report::sample::write(&built.rows, recipe.seed, folder))?;
    let next = format!(
        "Check a sample in {}, then:\n  parammute eval --model {} --data {}",
        folder.join(SAMPLE).display(),
        show::quoted(&args.model.model),
        show::quoted(folder.join(UNFAITHFUL))
    );
    let next = if built.counts.unfaithful > 0 {
        next
    } else {
        "No conflict was found. If few rows have a belief, lower --belief-temperature; if verdicts are unreadable, try another judge."
            .into()
    };
    let labelled =
        labeller.map(|_| format!("The rows to train on are in {}.", folder.join(LABELLED).display()));
    let text: Vec<_> =
        [Some(show::counts(&json!(built.counts))), labelled, Some(next)].into_iter().flatten().collect();
    Ok(Outcome::new(text.join("\n\n"), json!(built.counts)))
}
