//! Each command: a call or two to the library, and what to say about the result.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use itertools::Itertools;
use parammute::data::prompt::Role;
use parammute::data::row::{Needs, Row};
use parammute::data::score::Scoring;
use parammute::data::source::{self, Set};
use parammute::kernels::{Engine, Kernels, Precision, check};
use parammute::model::generate::Sampling;
use parammute::progress::note;
use parammute::run::recipe::Format;
use parammute::run::recipe_file;
use parammute::stages::evaluate::{self, Decoding, Method, PREDICTIONS};
use parammute::stages::export::export;
use parammute::stages::job::Job;
use parammute::stages::open::Model;
use parammute::stages::pipeline::Pipeline;
use parammute::team;
use serde_json::{Value, json};

use super::args::{Command, EvalArgs, ModelArgs, RunArgs};
use super::{chart, show};

/// A command's result, for a person and for a program.
#[derive(Default)]
pub struct Outcome {
    pub text: String,
    pub json: Value,
}

pub struct Session<B: Kernels> {
    pub engine: Engine<B>,
}

impl RunArgs {
    fn prepare(&self) -> Result<(Job, PathBuf)> {
        let folder = self
            .out
            .clone()
            .unwrap_or_else(|| Path::new("checkpoints").join(recipe_file::stem(&self.recipe)));
        Ok((Job::prepare(recipe_file::load(&self.recipe, &self.set)?, &folder)?, folder))
    }

    /// The command that trains this run.
    fn train_command(&self, precision: Precision) -> String {
        let out = self.out.iter().map(|out| format!(" --out {}", show::quoted(out)));
        let options = out.chain(self.set.iter().map(|change| format!(" --set {}", show::quoted(change))));
        let options = options.chain((precision == Precision::F32).then(|| " --precision f32".into()));
        format!("parammute train --recipe {}{}", show::quoted(&self.recipe), options.format(""))
    }
}

impl<B: Kernels> Session<B> {
    pub fn run(&self, command: Command) -> Result<Outcome> {
        match command {
            Command::Train { run, dry_run: false } => self.train(&run),
            Command::Train { run, dry_run: true } => self.dry_run(&run),
            Command::Locate(run) => self.locate(&run),
            Command::Eval(args) => self.eval(args),
            Command::Score { files, scoring } => {
                Ok(scores(&source::read(&files, None, Needs::Prediction)?, scoring))
            }
            Command::Ask { model, context, question } => self.ask(model, context, question),
            Command::Export { run, format, out } => team::lead(|| self.export(&run, format, &out)),
            Command::Check { cases } => self.check(cases),
        }
    }

    fn announce(&self, model: &str) {
        note(format!("Model: {model}, on {}", show::engine(&self.engine)));
    }

    fn pipeline<'a>(&'a self, job: &'a Job) -> Pipeline<'a, B> {
        self.announce(&job.base.name);
        Pipeline { job, engine: &self.engine }
    }

    fn check(&self, cases: usize) -> Result<Outcome> {
        note(format!("Device: {}", show::engine(&self.engine)));
        let findings = check::kernels(&self.engine, cases);
        let text = show::findings(&findings);
        ensure!(
            findings.iter().all(check::Finding::is_right),
            "some kernels are wrong on this device; use another --device\n{text}"
        );
        Ok(Outcome { text, json: json!({"device": self.engine.name, "kernels": findings}) })
    }

    fn train(&self, args: &RunArgs) -> Result<Outcome> {
        let (job, folder) = args.prepare()?;
        let pipeline = self.pipeline(&job);
        note(show::plan(&job, &pipeline.plan(None)?));
        let run = pipeline.claim(&folder)?;
        let located = pipeline.locate(&run, false)?;
        note(chart::located(&located, console::colors_enabled_stderr()));
        let muting = &located.choice.muting;
        pipeline.train(&run, muting)?;
        let tuned = Model::of_run(&folder)?;
        let (exports, sets) = (pipeline.export(&run, &tuned)?, pipeline.evaluate(&run, &tuned)?);
        let json = json!({"run": folder, "layers": muting.layers, "lambda": muting.lambda, "steps": job.scaled.steps, "sets": sets, "exports": exports});
        Ok(Outcome { text: show::closing(&sets, &exports, &folder), json })
    }

    fn dry_run(&self, args: &RunArgs) -> Result<Outcome> {
        let (job, folder) = args.prepare()?;
        let pipeline = self.pipeline(&job);
        let plan = pipeline.plan(None)?;
        pipeline.rehearse(&folder)?;
        let (chat, example) = (&job.base.chat, job.examples[0].open());
        let prompt = chat.spelling(example.prompt)?;
        let loss_tokens: Vec<String> =
            example.response.iter().map(|&token| chat.spelling(&[token])).try_collect()?;
        let text = format!(
            "{}\n\n{}\n\nAll checks passed. To train:\n  {}",
            show::example(&prompt, &loss_tokens),
            show::plan(&job, &plan),
            args.train_command(self.engine.precision)
        );
        let example = json!({"prompt": prompt, "prompt_ids": example.prompt, "loss_tokens": loss_tokens, "loss_ids": example.response});
        Ok(Outcome {
            text,
            json: json!({"run": folder, "data": job.counts, "train": job.scaled, "memory_bytes": plan.bytes.0, "example": example}),
        })
    }

    fn locate(&self, args: &RunArgs) -> Result<Outcome> {
        let (job, folder) = args.prepare()?;
        let pipeline = self.pipeline(&job);
        let located = pipeline.locate(&pipeline.claim(&folder)?, true)?;
        let text = format!(
            "{}\n\nTo train with this muting:\n  {}",
            chart::located(&located, console::colors_enabled()),
            args.train_command(self.engine.precision)
        );
        Ok(Outcome { text, json: json!(located) })
    }

    /// The sets with their predictions, and the seconds that took once the model was loaded.
    fn predict(&self, args: ModelArgs, sets: Vec<Set>, method: Method) -> Result<(Vec<Set>, f64)> {
        let mut model = Model::open(&args.model)?;
        model.mute(args.mute, args.lambda)?;
        let muting = if model.muting.layers.is_empty() { &model.origin.muting } else { &model.muting };
        self.announce(&format!("{}, muting {muting}", args.model));
        let decoder = model.decoder(&self.engine)?;
        let (started, decoding) =
            (Instant::now(), Decoding { max_new_tokens: args.max_new_tokens, sampling: Sampling::default() });
        let prompts = evaluate::prompts(
            model.encoder(Role::User),
            &decoder.config,
            &sets,
            method,
            args.max_new_tokens,
        )?;
        let answers = evaluate::respond(&decoder, &model.base.chat, &prompts, decoding, "Answering")?;
        Ok((evaluate::with_predictions(sets, answers), started.elapsed().as_secs_f64()))
    }

    fn eval(&self, args: EvalArgs) -> Result<Outcome> {
        let sets = source::read(&args.data, args.limit, Needs::Prompt)?;
        let out = args.out.map(|folder| folder.join(PREDICTIONS));
        if let Some(out) = &out {
            evaluate::check_destination(out, &args.data)?;
        }
        let (sets, seconds) = self.predict(args.model, sets, args.method)?;
        team::lead(|| out.iter().try_for_each(|out| evaluate::write_predictions(out, &sets)))?;
        let mut outcome = scores(&sets, args.scoring);
        outcome.json["seconds"] = seconds.into();
        Ok(outcome)
    }

    fn ask(&self, args: ModelArgs, context: Option<String>, question: String) -> Result<Outcome> {
        ensure!(!question.trim().is_empty(), "the question is empty");
        let method = if context.is_some() { Method::Vanilla } else { Method::ClosedBook };
        let set = Set {
            name: "ask".into(),
            rows: vec![Row { question, context: context.unwrap_or_default(), ..Row::default() }],
        };
        let (sets, seconds) = self.predict(args, vec![set], method)?;
        let answer = sets[0].rows[0].prediction().unwrap_or_default();
        Ok(Outcome { text: show::printable(&answer), json: json!({"answer": answer, "seconds": seconds}) })
    }

    fn export(&self, run: &Path, format: Format, out: &Path) -> Result<Outcome> {
        let exported = export(&Model::of_run(run)?, format, self.engine.precision, out)?;
        Ok(Outcome { text: show::exported(&exported), json: json!(exported) })
    }
}

fn scores(sets: &[Set], scoring: Scoring) -> Outcome {
    let sets = sets.iter().map(|set| evaluate::score(set, scoring)).collect_vec();
    Outcome { text: show::scores(&sets), json: json!({"sets": sets}) }
}
