//! Each command: a call or two to the library, and what to say about the result.

mod answering;
mod probing;
mod shipping;
mod training;

use anyhow::{Result, ensure};
use clap::CommandFactory;
use parammute::kernels::{Engine, Kernels, check};
use parammute::progress::note;
use parammute::stages::workshop::Workshop;
use parammute::team;
use serde_json::{Value, json};

use super::args::{Cli, Command};
use super::show;

/// A command's result, for a person and for a program.
#[derive(Default)]
pub struct Outcome {
    pub text: String,
    pub json: Value,
    /// What went wrong in a part of it, which does not void the rest.
    pub failure: Option<String>,
}

impl Outcome {
    fn new(text: String, json: Value) -> Self {
        Self { text, json, failure: None }
    }
}

pub fn run<B: Kernels>(command: Command, engine: Engine<B>) -> Result<Outcome> {
    let workshop = &if matches!(command, Command::Sweep(_)) {
        Workshop::keeping_base(engine)
    } else {
        Workshop::new(engine)
    };
    match command {
        Command::Train { run, dry_run: false } => training::train(workshop, &run),
        Command::Train { run, dry_run: true } => training::dry_run(workshop, &run),
        Command::Locate(run) => training::locate(workshop, &run),
        Command::Sweep(args) => training::sweep(workshop, args),
        Command::Eval(args) => answering::eval(workshop, args),
        Command::Score { files, scoring, column } => answering::score(&files, &column, scoring),
        Command::Ask { model, context, question } => answering::ask(workshop, &model, context, question),
        Command::Analyse(args) => answering::analyse(workshop, args),
        Command::Build(args) => answering::build(workshop, args),
        Command::Probe(args) => probing::probe(workshop, args),
        Command::Export(args) => team::lead(|| shipping::export(&args, workshop.engine.precision)),
        Command::Push(args) => team::lead(|| shipping::push(&args)),
        Command::Check { cases } => check(&workshop.engine, cases),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "parammute", &mut script);
            let script = String::from_utf8(script)?;
            Ok(Outcome::new(script.clone(), json!({"script": script})))
        }
    }
}

fn announce<B: Kernels>(workshop: &Workshop<B>, model: &str) {
    note(format!("Model: {model}, on {}", show::engine(&workshop.engine)));
}

fn check<B: Kernels>(engine: &Engine<B>, cases: usize) -> Result<Outcome> {
    note(format!("Device: {}", show::engine(engine)));
    let findings = check::kernels(engine, cases);
    let text = show::findings(&findings);
    ensure!(
        findings.iter().all(check::Finding::is_right),
        "some kernels are wrong on this device; use another --device\n{text}"
    );
    Ok(Outcome::new(text, json!({"device": engine.name, "kernels": findings})))
}
