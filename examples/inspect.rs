//! Shows what the command line does not, for the tests to hold against transformers and PEFT.
//!
//!     inspect MODEL ROWS PRECISION [GRADIENT_FOLDER PASS_TOKENS STRETCH]
//!
//! Prints each row's tokens and the logits at its answer. Given a folder, also writes the gradient
//! of the ParamMute loss there, in the form of a PEFT adapter.

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use itertools::Itertools;
use parammute::data::{forest::Forest, prompt::Role, source};
use parammute::kernels::{Precision, cpu};
use parammute::model::{memory::Division, muting::Muting, peft};
use parammute::run::recipe::Loss;
use parammute::stages::open::Model;
use parammute::stages::train::{gradient::gradient, loss::Margin};
use parammute::stages::workshop::Workshop;

fn main() -> Result<()> {
    let args = std::env::args().skip(1).collect_vec();
    let [model, rows, precision, rest @ ..] = &args[..] else { anyhow::bail!("see this example's header") };
    let (model, precision) = (
        Model::open(model, None, &Default::default())?,
        Precision::from_str(precision, true).map_err(|error| anyhow!(error))?,
    );
    let rows =
        source::read(std::slice::from_ref(rows), &Default::default(), None, source::Purpose::Training)?
            .remove(0)
            .rows;
    let examples = model.encoder(Role::User).examples(&rows, usize::MAX)?;
    let decoder = Workshop::new(cpu::open(precision)).decoder(&model)?;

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
    let loss = Margin { examples: &examples, settings: &Loss::default() };
    let gradient = gradient(&decoder, &(0..examples.len()).collect_vec(), &loss, 0.0, &division);
    let mut adapter = model.adapter.clone();
    adapter
        .updates
        .values_mut()
        .flatten()
        .zip_eq(gradient.matrices)
        .for_each(|(matrix, gradient)| *matrix = gradient);
    peft::write(&model.base, &adapter, &Muting::default(), folder.as_ref())
}
