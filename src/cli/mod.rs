//! Arguments in, tables and JSON out. The logic is the library's.

mod args;
mod bars;
mod chart;
mod commands;
mod device;
mod show;

use std::io::Write;

use anyhow::Result;
use args::Cli;
use clap::Parser;
use console::style;
use parammute::{progress, team};

pub fn main() {
    let cli = Cli::parse();
    // From inside the pool, a kernel starts without waking a thread and waiting for it.
    rayon::scope(|_| run(cli).unwrap_or_else(|error| fail(error)));
}

fn run(cli: Cli) -> Result<()> {
    team::join()?;
    if team::is_leader() {
        progress::watch(bars::Bars::default());
    }
    let (json, outcome) = (cli.json, device::run(cli)?);
    let text = if json { outcome.json.to_string() } else { outcome.text };
    team::lead(|| match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    })?;
    team::leave();
    Ok(())
}

fn fail(mut error: anyhow::Error) -> ! {
    if !team::is_leader() {
        // Most errors strike all processes. Then the leader's report ends this one before it repeats that.
        std::thread::sleep(std::time::Duration::from_secs(3));
        error = error.context(format!("process {}", team::rank()));
    }
    eprintln!("{} {}", style("error:").for_stderr().red().bold(), show::printable(&format!("{error:#}")));
    team::abandon(1)
}
