//! Arguments in, tables and JSON out. The logic is the library's.

mod args;
mod bars;
mod chart;
mod commands;
mod show;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use args::{Cli, Device};
use clap::Parser;
use commands::{Outcome, Session};
use console::style;
use parammute::kernels::cpu::{self, Cpu};

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    parammute::progress::watch(bars::Bars::default());
    let json = cli.json;
    // From inside the pool, a kernel starts without waking a thread and waiting for it.
    match rayon::scope(|_| run(cli)) {
        Ok(outcome) => {
            let text = if json { outcome.json.to_string() } else { outcome.text };
            match writeln!(std::io::stdout(), "{}", text.trim_end()) {
                Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => fail(error.into()),
                _ => ExitCode::SUCCESS,
            }
        }
        Err(error) => fail(error),
    }
}

fn fail(error: anyhow::Error) -> ExitCode {
    eprintln!("{} {}", style("error:").for_stderr().red().bold(), show::printable(&format!("{error:#}")));
    ExitCode::FAILURE
}

fn run(cli: Cli) -> Result<Outcome> {
    match cli.device {
        Device::Auto | Device::Cpu => {
            let name = format!("the CPU, {} threads, {}", rayon::current_num_threads(), cpu::instructions());
            Session::<Cpu> { device: Default::default(), name, precision: cli.precision }.run(cli.command)
        }
        Device::Cuda | Device::Wgpu => bail!("this build has no GPU back end; use --device cpu"),
    }
}
