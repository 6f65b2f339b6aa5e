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
use parammute::interrupt::{self, Interrupted};
use parammute::report::table::printable;
use parammute::{progress, team};
use signal_hook::consts::{SIGINT, SIGTERM};

pub fn main() {
    // Without a desktop, Mesa's choice of a default GPU prints errors that are none.
    #[cfg(feature = "wgpu")]
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    let cli = Cli::parse();
    // From inside the pool, a kernel starts without waking a thread and waiting for it.
    rayon::scope(|_| run(cli).unwrap_or_else(|error| fail(error)));
}

fn run(cli: Cli) -> Result<()> {
    team::join()?;
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || signals.forever().for_each(|_| interrupt::receive()));
    if team::is_leader() {
        progress::watch(bars::Bars::default());
    }
    let (json, outcome) = (cli.json, device::run(cli)?);
    let text = if json { outcome.json.to_string() } else { outcome.text };
    team::lead(|| match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    })?;
    if let Some(failure) = outcome.failure {
        anyhow::bail!(failure);
    }
    team::leave();
    Ok(())
}

fn fail(mut error: anyhow::Error) -> ! {
    if !team::is_leader() {
        // Most errors strike all processes. Then the leader's report ends this one before it repeats that.
        std::thread::sleep(std::time::Duration::from_secs(3));
        error = error.context(format!("process {}", team::rank()));
    }
    if error.is::<Interrupted>() {
        eprintln!("{error}");
        team::abandon(interrupt::STATUS)
    }
    eprintln!("{} {}", style("error:").for_stderr().red().bold(), printable(&format!("{error:#}")));
    team::abandon(1)
}
