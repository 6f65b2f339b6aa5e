//! Ctrl-C, and a scheduler's request to end. Training saves first; all else ends at once.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::{files, progress};

/// The status that a shell gives a program that Ctrl-C ended.
pub const STATUS: i32 = 130;

static IS_DEFERRED: AtomicBool = AtomicBool::new(false);
static IS_REQUESTED: AtomicBool = AtomicBool::new(false);

/// To be called at each signal. Ends the process, unless it is the first and is being deferred.
pub fn receive() {
    if IS_DEFERRED.load(SeqCst) && !IS_REQUESTED.swap(true, SeqCst) {
        return progress::note("Saving once this step is done; Ctrl-C again ends at once");
    }
    files::discard_drafts();
    std::process::exit(STATUS)
}

/// While this lives, its holder decides when to stop.
pub struct Deferral(());

pub fn defer() -> Deferral {
    IS_DEFERRED.store(true, SeqCst);
    Deferral(())
}

impl Deferral {
    pub fn is_requested(&self) -> bool {
        IS_REQUESTED.load(SeqCst)
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        IS_DEFERRED.store(false, SeqCst);
    }
}

/// The error of work that has stopped on request, after saving this step.
#[derive(Debug)]
pub struct Interrupted(pub usize);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Stopped, and saved after step {}. The same command goes on from there.", self.0)
    }
}

impl std::error::Error for Interrupted {}
