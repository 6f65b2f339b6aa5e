//! The `probe` command.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use parammute::data::facts;
use parammute::endpoint::{Asker, CONCURRENCY, Endpoint, REPLIES};
use parammute::hub::Hub;
use parammute::kernels::Kernels;
use parammute::progress::note;
use parammute::report::probe::{Probed, READINGS};
use parammute::run::output::{FIGURES, Output, REPORT};
use parammute::stages::probe::cases::{Counts, Selection};
use parammute::stages::probe::trace::{Tracing, noise_level};
use parammute::stages::probe::{self, Instrument};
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
    let is_pair = !model.is_base();
    let selection = Selection {
        limit: args.limit.unwrap_or(usize::MAX),
        keeps_unknown: args.all,
        with_conflict: is_pair,
        writer: writer.as_ref().map(|writer| (writer, asker.as_ref())),
    };
    let level = if instrument == Instrument::Trace { noise_level(&model.base)? } else { 0.0 };
    let tracing = Tracing {
        states: args.restore.into_iter().unique().collect(),
        samples: args.samples,
        seed: args.seed,
        level,
    };

    let base = workshop.decoder(&if is_pair { model.untuned()? } else { model.clone() })?;
    let started = Instant::now();
    let cases = selection.select(&base, &model.base.chat, &facts)?;
    let Counts { read, tried, not_known, without_valid_context, probed } = cases.counts;
    note(format!(
        "Facts: {probed} probed; of {tried} tried ({read} read), {not_known} are not known and {without_valid_context} have no valid context"
    ));
    let muted = &model.all_muting().layers;
    let mut columns = probe::probe(
        instrument,
        &base,
        &cases,
        &tracing,
        is_pair.then_some("base"),
        if is_pair { &[] } else { muted },
    )?;
    drop(base);
    if is_pair {
        columns.extend(probe::probe(
            instrument,
            &workshop.decoder(&model)?,
            &cases,
            &tracing,
            Some("tuned"),
            muted,
        )?);
    }
    let seconds = started.elapsed().as_secs_f64();

    let probed = Probed::new(instrument, &columns);
    let page = probed.page(model.title(), cases.counts)?;
    if let Some(Output { path, .. }) = &output {
        team::lead(|| {
            files::write_json_lines(&path.join(READINGS), probed.readings(&cases))?;
            if args.keep_noise && instrument == Instrument::Trace {
                tracing.write_noise(&cases, model.base.config.hidden, &path.join(NOISE))?;
            }
            page.write(path)
        })?;
    }
    let mut json = probed.json();
    (json["facts"], json["seconds"]) = (json!(cases.counts), seconds.into());
    Ok(Outcome::new(show::page(&page, args.out.as_deref()), json))
}
