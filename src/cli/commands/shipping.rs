//! The commands that take a run to where it is served.

use anyhow::Result;
use parammute::kernels::Precision;
use parammute::report::card;
use parammute::stages::export::{self, push::Parcel};
use parammute::stages::open::Model;
use serde_json::json;

use super::Outcome;
use crate::cli::args::{ExportArgs, PushArgs};
use crate::cli::show;

pub fn export(args: &ExportArgs, precision: Precision) -> Result<Outcome> {
    let mut model = Model::of_run(&args.run, args.base.as_deref())?;
    anyhow::ensure!(
        args.lambda.is_none() || !model.muting.layers.is_empty(),
        "this run mutes no layer, so --lambda would change nothing"
    );
    model.mute(None, args.lambda)?;
    let exported = export::export(&model, &args.run, args.format, precision, &args.out)?;
    Ok(Outcome::new(show::exported(&exported), json!(exported)))
}

pub fn push(args: &PushArgs) -> Result<Outcome> {
    let parcel = Parcel::open(&args.path, &args.repo, args.base.as_deref())?;
    let (url, is_private) = parcel.send(&card::text(&parcel)?, args.public)?;
    let access = match (is_private, args.public) {
        (true, true) => "it was already private, and stays so until you change its settings",
        (true, false) => "private",
        (false, _) => "public",
    };
    Ok(Outcome::new(
        format!("{}: {url} ({access})", show::format(parcel.format)),
        json!({"url": url, "private": is_private, "format": parcel.format}),
    ))
}
