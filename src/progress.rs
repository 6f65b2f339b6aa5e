//! How the library tells whoever is watching what it is doing. By default nobody is.

use std::cell::Cell;
use std::sync::OnceLock;

pub trait Watcher: Send + Sync {
    fn note(&self, text: &str);
    fn start(&self, name: &str, total: u64, unit: &str) -> Box<dyn Task>;
}

/// Work under way. It ends when this is dropped.
pub trait Task: Send + Sync {
    fn advance(&self, _amount: u64) {}
    fn status(&self, _text: String) {}
}

struct Unwatched;

impl Task for Unwatched {}

static WATCHER: OnceLock<Box<dyn Watcher>> = OnceLock::new();

/// The first watcher stays for the life of the process.
pub fn watch(watcher: impl Watcher + 'static) {
    WATCHER.get_or_init(|| Box::new(watcher));
}

pub fn note(text: impl AsRef<str>) {
    if let Some(watcher) = WATCHER.get() {
        watcher.note(text.as_ref());
    }
}

/// A task without a name is not shown.
pub fn task(name: &str, total: usize, unit: &str) -> Box<dyn Task> {
    WATCHER
        .get()
        .filter(|_| !name.is_empty())
        .map_or(Box::new(Unwatched), |watcher| watcher.start(name, total as u64, unit))
}

/// Some of a task's units that are worked on together. They count as done in step with that work.
pub struct Portion<'a> {
    task: &'a dyn Task,
    units: u64,
    work: u64,
    done: u64,
}

impl<'a> Portion<'a> {
    pub fn new(task: &'a dyn Task, units: usize, work: usize) -> Self {
        Self { task, units: units as u64, work: work as u64, done: 0 }
    }

    pub fn advance(&mut self, work: usize) {
        let before = self.done * self.units / self.work;
        self.done += work as u64;
        self.task.advance(self.done * self.units / self.work - before);
    }
}

/// Bytes on their way. Only a large transfer is shown.
pub struct Transfer {
    task: Box<dyn Task>,
    megabytes: Cell<u64>,
}

impl Transfer {
    const MEGABYTE: u64 = 1_000_000;

    pub fn start(name: &str, bytes: u64) -> Self {
        let total = (bytes / Self::MEGABYTE) as usize;
        Self {
            task: if total < 20 { Box::new(Unwatched) } else { task(name, total, "MB") },
            megabytes: Cell::new(0),
        }
    }

    pub fn reach(&self, bytes: u64) {
        let reached = (bytes / Self::MEGABYTE).max(self.megabytes.get());
        self.task.advance(reached - self.megabytes.replace(reached));
    }
}
