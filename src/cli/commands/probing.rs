//! The `probe` command.

use anyhow::Result;
use itertools::Itertools;
use parammute::data::facts;
use parammute::endpoint::{Asker, CONCURRENCY, Endpoint, REPLIES};
use parammute::hub::Hub;
use parammute::kernels::Kernels;
use parammute::report::probe::{Probed, READINGS};
use parammute::run::output::{FIGURES, Output, REPORT};
use parammute::stages::probe::cases::Selection;
use parammute::stages::probe::trace::{Tracing, noise_level};
use parammute::stages::probe::{self, Instrument, Study};
use parammute::stages::workshop::Workshop;
use parammute::{files, team};
use serde_json::json;

use super::Outcome;
use crate::cli::args::ProbeArgs;
use crate::cli::show;

const NOISE: &str = "noise.safetensors";

pub fn probe<B: Kernels>(workshop: &Workshop<B>, args: ProbeArgs) -> Result<Outcome> {
    let (facts, instrument) = (facts::read(&args.facts, args.seed)?, args.instrument);
    let writer = args.writer.as_deref().map(Endpoint::parse).transpose()?;
    let model = args.model.open(workshop, &Hub::default())?;
    let output = args
        .out
        .as_deref()
        .map(|folder| Output::claim(folder, "probe", &[REPORT, FIGURES, READINGS, REPLIES, NOISE], &[]))
        .transpose()?;
    let asker = args
        .out
        .as_deref()
        .filter(|_| writer.is_some() && team::is_leader())
        .map(|folder| Asker::open(folder, CONCURRENCY))
        .transpose()?;
    let selection = Selection {
        limit: args.limit.unwrap_or(usize::MAX),
        keeps_unknown: args.all,
        writer: writer.as_ref().map(|writer| (writer, asker.as_ref())),
    };
    let level = if instrument == Instrument::Trace { noise_level(&model.base)? } else { 0.0 };
    let tracing = Tracing {
        states: args.restore.into_iter().unique().collect(),
        samples: args.samples,
        seed: args.seed,
        level,
    };

    let Study { cases, columns, seconds } =
        probe::probe(workshop, &model, &facts, &selection, instrument, &tracing)?;
    let probed = Probed::new(instrument, &columns);
    let page = probed.page(model.title(), cases.counts)?;
    if let Some(Output { path, .. }) = &output {
        team::lead(|| {
            files::write_json_lines(&path.join(READINGS), probed.readings(&cases))?;
            if args.keep_noise && instrument == Instrument::Trace {
                tracing.write_noise(&cases, model.base.config.hidden, &path.join(NOISE))?;
            } else if path.join(NOISE).exists() {
                std::fs::remove_file(path.join(NOISE))?;
            }
            page.write(path)
        })?;
    }
    let mut json = probed.json();
    (json["facts"], json["seconds"]) = (json!(cases.counts), seconds.into());
    Ok(Outcome::new(show::page(&page, args.out.as_deref()), json))
}
