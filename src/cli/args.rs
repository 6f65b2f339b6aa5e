//! The command line.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use parammute::data::facts;
use parammute::data::prompt::Method;
use parammute::data::score::Scoring;
use parammute::kernels::Precision;
use parammute::model::embedder;
use parammute::run::limits::{MAX_NEW_TOKENS, MAX_NOISE};
use parammute::run::recipe::{Eval, Format, Locate};
use parammute::run::{plan, recipe_file};
use parammute::stages::probe::{Instrument, trace::State};

/// Makes a language model answer from the documents it is given instead of from its memory.
#[derive(Parser)]
#[command(version, after_help = "Start with:  parammute train --recipe starter")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Where to compute
    #[arg(long, global = true, value_enum, default_value = "auto", help_heading = "Common options")]
    pub device: Device,
    /// What matrix products take
    #[arg(long, global = true, value_enum, default_value = "bf16", help_heading = "Common options")]
    pub precision: Precision,
    /// Work as if the device had no more memory than this, such as 24GiB
    #[arg(long, global = true, value_name = "SIZE", help_heading = "Common options")]
    pub memory: Option<ByteSize>,
    /// Write one JSON object to standard output
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Subcommand)]
pub enum Command {
    /// Label, locate, mute, adapt, evaluate and export. The same command again resumes
    Train {
        #[command(flatten)]
        run: RunArgs,
        /// Check everything and show what would be done; write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Find the layers behind unfaithful answers, without training
    Locate(RunArgs),
    /// Answer the rows of data files and score the answers
    Eval(EvalArgs),
    /// Score rows that have a `prediction`
    Score {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<String>,
        #[arg(long, value_enum, default_value_t)]
        scoring: Scoring,
        /// Your own name for a part of a row
        #[arg(long, value_name = "PART=NAME")]
        column: Vec<String>,
    },
    /// Answer one question
    Ask {
        #[command(flatten)]
        model: ModelArgs,
        /// The document to answer from; without one the question is closed-book
        #[arg(long, allow_hyphen_values = true, value_name = "TEXT")]
        context: Option<String>,
        question: String,
    },
    /// Write a run as files that stock tools load
    Export(ExportArgs),
    /// Upload an export to the Hugging Face Hub, with a model card
    Push(PushArgs),
    /// Make a benchmark of the questions on which a model's belief conflicts with the evidence
    Build(BuildArgs),
    /// Run variants of a recipe, and compare them in one table. The same command again resumes
    Sweep(SweepArgs),
    /// Show what a model's responses resemble, and how likely it finds the gold answers
    Analyse(AnalyseArgs),
    /// Show whether a model takes a fact from its memory or from its context
    Probe(ProbeArgs),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Hold the device's kernels against their definitions
    Check {
        /// How many random cases each kernel gets
        #[arg(long, value_name = "N", default_value_t = 6, value_parser = count(10_000))]
        cases: usize,
    },
}

#[derive(Args)]
pub struct RunArgs {
    #[arg(long, value_name = "FILE|NAME", help = file_or_built_in("A recipe file", recipe_file::SHIPPED))]
    pub recipe: String,
    /// The run folder [default: checkpoints/<the recipe's name>, with -sweep for a sweep]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Change a key of the recipe; the value is TOML
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Args)]
pub struct ModelArgs {
    /// A Hub id, a model folder, an adapter folder, a run folder or a run's best.safetensors
    #[arg(long)]
    pub model: String,
    /// The base model, if it is not where an adapter or a run says
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// Mute these layers' FFNs, instead of any that the model brings
    #[arg(long, value_delimiter = ',', value_name = "19,20")]
    pub mute: Option<Vec<usize>>,
    /// What the muted FFNs are multiplied by [default: the model's own, or 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub lambda: Option<f64>,
    /// The longest answer
    #[arg(long, value_name = "N", default_value_t = Eval::default().max_new_tokens, value_parser = count(MAX_NEW_TOKENS))]
    pub max_new_tokens: usize,
}

#[derive(Args)]
pub struct DataArgs {
    /// JSON, CSV, TSV or Parquet files, folders, patterns, or data sets on the Hub
    #[arg(long, required = true, num_args = 1.., value_name = "FILE")]
    pub data: Vec<String>,
    /// Only the first rows of each file
    #[arg(long, value_name = "N", value_parser = count(u32::MAX as usize))]
    pub limit: Option<usize>,
    /// Your own name for a part of a row: question, context, answers or parametric_answer
    #[arg(long, value_name = "PART=NAME")]
    pub column: Vec<String>,
    /// Decides whatever is drawn at random
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// How a model is asked for its belief
    #[arg(long, value_name = "TEXT", default_value_t = Locate::default().belief_prompt, hide_default_value = true, help_heading = "Beliefs")]
    pub belief_prompt: String,
    /// How often it is asked
    #[arg(long, value_name = "N", default_value_t = Locate::default().samples, value_parser = count(100), help_heading = "Beliefs")]
    pub belief_samples: usize,
    /// The temperature of those samples
    #[arg(long, value_name = "X", default_value_t = Locate::default().temperature, help_heading = "Beliefs")]
    pub belief_temperature: f64,
}

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub data: DataArgs,
    #[arg(long, value_enum, default_value_t)]
    pub method: Method,
    #[arg(long, value_enum, default_value_t)]
    pub scoring: Scoring,
    /// Where a row has no memory answer, ask the base model for its belief
    #[arg(long)]
    pub elicit: bool,
    /// Put each context among this many unrelated ones
    #[arg(long, value_name = "N", value_parser = count(MAX_NOISE))]
    pub noise: Option<usize>,
    /// Write DIR/predictions.jsonl and DIR/report.html
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct AnalyseArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub data: DataArgs,
    /// A BERT encoder of sentences
    #[arg(long, value_name = "MODEL", default_value = embedder::USUAL)]
    pub embedder: String,
    /// Write DIR/report.html
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct BuildArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub data: DataArgs,
    /// Where faithful.jsonl and unfaithful.jsonl go
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// An OpenAI-compatible judge, as MODEL[@URL][#KEY_VARIABLE]; several must agree [default: string match]
    #[arg(long, value_name = "ENDPOINT")]
    pub judge: Vec<String>,
    /// An endpoint that answers from the context where a row has no gold answer
    #[arg(long, value_name = "ENDPOINT")]
    pub labeller: Option<String>,
    /// The most requests under way at once
    #[arg(long, value_name = "N", default_value_t = parammute::endpoint::CONCURRENCY, value_parser = count(256))]
    pub concurrency: usize,
}

#[derive(Args)]
pub struct SweepArgs {
    #[command(flatten)]
    pub run: RunArgs,
    #[arg(long, value_name = "FILE|NAME", help = file_or_built_in("A file of variants", plan::SHIPPED))]
    pub plan: Option<String>,
    /// Try each of these values of a key, as in 'mute.lambda=[0, 0.5, 1]'
    #[arg(long, value_name = "KEY=LIST")]
    pub vary: Vec<String>,
    /// The variant to compare the others with [default: the plan's, or the base model]
    #[arg(long, value_name = "NAME")]
    pub against: Option<String>,
    /// List the cells; run nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct ProbeArgs {
    pub instrument: Instrument,
    #[command(flatten)]
    pub model: ModelArgs,
    /// Rows with `subject`, `attribute` and `prompt`, and perhaps a `context`
    #[arg(long, value_name = "FILE", default_value = facts::BUILT_IN)]
    pub facts: Vec<String>,
    /// Probe no more facts than this
    #[arg(long, value_name = "N", value_parser = count(u32::MAX as usize))]
    pub limit: Option<usize>,
    /// Also probe the facts that the model does not know
    #[arg(long)]
    pub all: bool,
    /// An endpoint that writes the contexts that facts lack [default: built-in frames]
    #[arg(long, value_name = "ENDPOINT", requires = "out")]
    pub writer: Option<String>,
    /// Decides whatever is drawn at random
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Write DIR/report.html and DIR/readings.jsonl
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// The states to restore
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "mlp,attention,hidden",
        help_heading = "Tracing"
    )]
    pub restore: Vec<State>,
    /// The noise samples for each fact
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count(100), help_heading = "Tracing")]
    pub samples: usize,
    /// Also write DIR/noise.safetensors
    #[arg(long, requires = "out", help_heading = "Tracing")]
    pub keep_noise: bool,
}

#[derive(Args)]
pub struct ExportArgs {
    /// A run folder, or its best.safetensors
    pub run: PathBuf,
    #[arg(long, value_enum)]
    pub format: Format,
    /// A new folder, or a new .gguf file
    #[arg(long, value_name = "PATH")]
    pub out: PathBuf,
    /// Another λ than the run was trained with
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub lambda: Option<f64>,
    /// The base model, if it is not where the run says
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
}

#[derive(Args)]
pub struct PushArgs {
    /// The folder of an export; or a run folder, for its merged model
    pub path: PathBuf,
    #[arg(long, value_name = "USER/NAME")]
    pub repo: String,
    /// Let anyone see it
    #[arg(long)]
    pub public: bool,
    /// The base model's Hub id, if the run had it as a folder
    #[arg(long, value_name = "OWNER/NAME")]
    pub base: Option<String>,
}

fn count(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

fn file_or_built_in(file: &str, shipped: &[(&str, &str)]) -> String {
    format!(
        "{file}, or one that is built in: {}",
        itertools::join(shipped.iter().map(|(name, _)| name), ", ")
    )
}
