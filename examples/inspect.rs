//! Shows what the command line does not, for the tests to hold against transformers and PEFT.
//!
//!     inspect MODEL ROWS PRECISION [GRADIENT_FOLDER PASS_TOKENS STRETCH]
//!
//! Prints each row's tokens and the logits at its answer. Given a folder, also writes the gradient
//! of the ParamMute loss there, in the form of a PEFT adapter.

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use itertools::Itertools;
use parammute::data::{forest::Forest, prompt::Role, row::Needs, source};
use parammute::kernels::{Precision, cpu};
use parammute::model::{memory::Division, muting::Muting, peft};
use parammute::run::recipe::Loss;
use parammute::stages::gradient::gradient;
use parammute::stages::open::Model;

fn main() -> Result<()> {
    let args = std::env::args().skip(1).collect_vec();
    let [model, rows, precision, rest @ ..] = &args[..] else { anyhow::bail!("see this example's header") };
    let (mut model, precision) =
        (Model::open(model)?, Precision::from_str(precision, true).map_err(|error| anyhow!(error))?);
    let rows = source::read(std::slice::from_ref(rows), None, Needs::Prompt)?.remove(0).rows;
    let examples = model.encoder(Role::User).examples(&rows, usize::MAX)?;
    let decoder = model.decoder(&cpu::open(precision))?;

    for example in &examples {
        let (prompt, answer) = (example.open().prompt, &example.answer);
        let forest = Forest::new(&[[prompt, answer].concat()]);
        let batch = forest.batch(0..forest.slots(), &forest.paths[0][prompt.len() - 1..]);
        let logits = decoder.logits(&decoder.forward(&mut decoder.pass(&batch))).into_data();
        println!(
            "{}",
            serde_json::json!({"prompt": prompt, "answer": answer, "logits": logits.iter::<f32>().collect_vec()})
        );
    }

    let [folder, pass_tokens, stretch] = rest else { return Ok(()) };
    let (layers, stretch) = (decoder.config.layers, stretch.parse()?);
    let stretches = (0..layers).step_by(stretch).map(|start| start..layers.min(start + stretch)).collect();
    let division = Division { pass_tokens: pass_tokens.parse()?, stretches };
    let gradient = gradient(&decoder, &examples.iter().collect_vec(), &Loss::default(), 0.0, &division);
    let mut adapter = model.adapter.take().context("a gradient needs an adapter")?;
    adapter
        .updates
        .values_mut()
        .flatten()
        .zip_eq(gradient.matrices)
        .for_each(|(matrix, gradient)| *matrix = gradient);
    peft::write(&model.base, &adapter, &Muting::default(), folder.as_ref())
}
