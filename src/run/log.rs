//! The record of each optimiser step, as JSON Lines and as TensorBoard events.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use protobuf::Message;
use serde_json::{Map, Value};
use tensorboard_proto::event::Event;
use tensorboard_rs::{record_writer::RecordWriter, summary::scalar};

use super::folder::{METRICS, TENSORBOARD};
use crate::files;

/// `step` and that step's figures.
pub type Record = Map<String, Value>;

pub struct Log {
    folder: PathBuf,
    lines: File,
    /// tensorboard-rs's own writer would panic on a full disk, and its flush does not wait.
    events: RecordWriter<File>,
}

pub fn read(folder: &Path) -> Result<Vec<Record>> {
    let path = folder.join(METRICS);
    let text = if path.exists() { files::read_text(&path)? } else { String::new() };
    // A kill may have cut the last line short.
    Ok(text.lines().map_while(|line| serde_json::from_str(line).ok()).collect())
}

impl Log {
    /// Keeps the first `steps` records. Those after the checkpoint are about to be made again.
    pub fn resume(folder: &Path, steps: usize) -> Result<Self> {
        let mut kept = read(folder)?;
        kept.truncate(steps);
        files::write_json_lines(&folder.join(METRICS), &kept)?;
        let open = || {
            std::fs::create_dir_all(folder.join(TENSORBOARD))?;
            let events = RecordWriter::new(File::create(
                folder.join(TENSORBOARD).join("events.out.tfevents.parammute"),
            )?);
            let mut log = Self {
                folder: folder.into(),
                lines: File::options().append(true).open(folder.join(METRICS))?,
                events,
            };
            log.event(0, |event| event.set_file_version("brain.Event:2".into()))?;
            kept.iter().try_for_each(|record| log.scalars(record))?;
            anyhow::Ok(log)
        };
        open().with_context(|| format!("cannot write the log in {}", folder.display()))
    }

    pub fn write(&mut self, record: &Record) -> Result<()> {
        let line = serde_json::to_string(record)? + "\n";
        let written =
            self.lines.write_all(line.as_bytes()).map_err(Into::into).and_then(|()| self.scalars(record));
        written.with_context(|| format!("cannot write the log in {}", self.folder.display()))
    }

    fn scalars(&mut self, record: &Record) -> Result<()> {
        let step = record.get("step").and_then(Value::as_i64).unwrap_or_default();
        let figures = record
            .iter()
            .filter(|(name, _)| *name != "step")
            .filter_map(|(name, value)| Some((name, value.as_f64()?)));
        for (name, value) in figures {
            let tag = name
                .strip_prefix("validation_")
                .map_or(format!("train/{name}"), |name| format!("validation/{name}"));
            self.event(step, |event| event.set_summary(scalar(&tag, value as f32)))?;
        }
        Ok(())
    }

    fn event(&mut self, step: i64, fill: impl FnOnce(&mut Event)) -> Result<()> {
        let mut event = Event::new();
        event.set_wall_time(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
        event.set_step(step);
        fill(&mut event);
        Ok(self.events.write(&event.write_to_bytes()?)?)
    }
}
