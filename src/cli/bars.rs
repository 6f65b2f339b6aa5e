//! Progress on standard error: bars on a terminal, and a line now and then in a log.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressState, ProgressStyle};
use parammute::progress::{Task, Watcher};

const LOG_EVERY: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Bars(MultiProgress);

struct Bar {
    bars: MultiProgress,
    bar: ProgressBar,
    unit: String,
    logged: Mutex<Instant>,
}

impl Watcher for Bars {
    fn note(&self, text: &str) {
        self.0.suspend(|| eprintln!("{text}"));
    }

    fn start(&self, name: &str, total: u64, unit: &str) -> Box<dyn Task> {
        let rate_unit = unit.to_string();
        let rate = move |state: &ProgressState, text: &mut dyn std::fmt::Write| {
            let _ = write!(text, "{:.1} {rate_unit}/s", state.pos() as f64 / state.elapsed().as_secs_f64());
        };
        let style = ProgressStyle::with_template(
            "{prefix:.bold} {bar:10.cyan/blue} {pos}/{len}, {rate}, {eta} left {wide_msg}",
        );
        let style = style.expect("a valid template").progress_chars("━╸─").with_key("rate", rate);
        let bar = self.0.add(ProgressBar::new(total).with_style(style).with_prefix(name.to_string()));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Box::new(Bar { bars: self.0.clone(), bar, unit: unit.into(), logged: Mutex::new(Instant::now()) })
    }
}

impl Bar {
    fn line(&self, time: String) -> String {
        let Self { bar, unit, .. } = self;
        let (done, total, rate) =
            (bar.position(), bar.length().unwrap_or(0), bar.position() as f64 / bar.elapsed().as_secs_f64());
        format!("{}: {done}/{total} {unit}, {rate:.1}/s, {time} {}", bar.prefix(), bar.message())
            .trim_end()
            .into()
    }
}

impl Task for Bar {
    fn advance(&self, amount: u64) {
        self.bar.inc(amount);
        let mut logged = self.logged.lock().expect("logging does not panic");
        if self.bar.is_hidden() && logged.elapsed() > LOG_EVERY {
            eprintln!("{}", self.line(format!("{} left", HumanDuration(self.bar.eta()))));
            *logged = Instant::now();
        }
    }

    fn status(&self, text: String) {
        self.bar.set_message(format!("({text})"));
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        let line = (self.bar.position() > 1)
            .then(|| self.line(format!("{:.1} s", self.bar.elapsed().as_secs_f64())));
        self.bar.finish_and_clear();
        line.iter().for_each(|line| self.bars.suspend(|| eprintln!("{line}")));
    }
}
