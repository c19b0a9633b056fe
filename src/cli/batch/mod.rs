//! `queuellm batch`: OpenAI batch JSONL in and out.

mod report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub use self::report::span;
use super::grammar::GrammarFile;
use super::output::{note, print_line};
use super::screen::Screen;
use super::{input as files, interrupt};
use queuellm_base::error::{Result, bad_input};
use queuellm_config::{EngineFlags, Settings};
use queuellm_engine::Engine;
use queuellm_engine::estimate::{Counter, Workload};
use queuellm_jobs::batch::{self, Batch, Defaults, FileWrites, Runner};
use queuellm_telemetry::{LogLevel, Telemetry};
use queuellm_text::date::today;

#[derive(clap::Args)]
pub struct Args {
    /// Requests in OpenAI's batch format, one a line; `-` is stdin
    #[arg(short, long, value_name = "FILE")]
    input: PathBuf,

    /// Where answers go. A rerun skips those that it already holds; `-` is stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// A GBNF grammar or a JSON Schema, for every line that has none of its own
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,

    /// Let a reasoning model think freely for this many tokens before --grammar applies
    #[arg(long, value_name = "N", requires = "grammar")]
    thinking_budget: Option<u32>,

    /// A line with no seed gets one made of this and its custom_id
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Go on with an output that another backend, CPU or version began
    #[arg(long)]
    mix_numerics: bool,

    /// Print the summary as one JSON object on stdout
    #[arg(long)]
    json: bool,

    /// No progress and no summary on stderr
    #[arg(short, long)]
    quiet: bool,

    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let settings = Settings::load(&args.engine)?;
    let telemetry =
        Telemetry::start(settings.log_level.unwrap_or(LogLevel::Warn), settings.log_format)?;
    let outcome = answer_all(args, &settings, &telemetry);
    drop(telemetry);
    interrupt::deliver();
    outcome
}

fn answer_all(args: &Args, settings: &Settings, telemetry: &Telemetry) -> Result<ExitCode> {
    if files::is_stdin(&args.input) && args.grammar.as_deref().is_some_and(files::is_stdin) {
        return Err(bad_input!("--input and --grammar cannot both come from stdin"));
    }
    if args.json && batch::is_stdout(&args.output) {
        return Err(bad_input!("--output and --json cannot both go to stdout"));
    }
    let grammar = GrammarFile::read(args.grammar.as_deref(), settings.model()?)?;
    let defaults = Defaults {
        grammar_id: grammar.as_ref().map(GrammarFile::id),
        thinking_budget: args.thinking_budget,
        seed: args.seed,
        ..defaults(settings)?
    };
    let budget = settings.memory_budget();
    let (batch, destination) =
        Batch::open(file_of(&args.input), &args.output, defaults, budget, settings.date)?;
    if !args.quiet {
        report::opening(&batch).into_iter().for_each(note);
    }

    let mut engine_settings = settings.engine()?;
    engine_settings.is_offline = true;
    engine_settings.caller_bytes = telemetry.memory_bytes() + batch.memory_bytes();
    engine_settings.date = Some(batch.date.unwrap_or_else(today));
    engine_settings.grammars.extend(grammar.as_ref().map(GrammarFile::setting));
    let engine = Engine::start(engine_settings)?;
    destination.check_model(&batch.existing, engine.info(), args.mix_numerics)?;
    let grammar = grammar.map(|file| file.load(&engine)).transpose()?;
    let mut runner = batch.start(destination, &engine, settings.limits(), grammar)?;
    interrupt::defer();
    let outcome = follow(&mut runner, &engine, args.quiet);
    let tally = runner.end()?;
    outcome?;
    if args.json {
        print_line(report::json(&tally, &engine))?;
    }
    if !args.quiet {
        note(report::summary(&tally, &engine));
    }
    batch.scanned.input.check_unchanged()?;
    Ok(if tally.errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn follow(runner: &mut Runner<'_>, engine: &Engine, quiet: bool) -> Result<()> {
    let mut screen = Screen::new();
    while !interrupt::is_pending() && runner.step()?.goes_on() {
        for problem in runner.tally.take_problems().into_iter().filter(|_| !quiet) {
            screen.note(&problem);
        }
        if !quiet && screen.wants_progress() {
            screen.progress(&report::progress(runner, engine));
        }
    }
    for problem in runner.tally.take_problems().into_iter().filter(|_| !quiet) {
        screen.note(&problem);
    }
    Ok(())
}

/// An input's size in tokens and in bytes written, for `plan --input`. Bad lines are shown, and left out.
pub fn workload(
    path: &Path,
    settings: &Settings,
    counter: &Counter,
) -> Result<(Workload, FileWrites)> {
    batch::workload(file_of(path), defaults(settings)?, settings.memory_budget(), counter, note)
}

fn defaults(settings: &Settings) -> Result<Defaults> {
    let (model, max_tokens) = (settings.model()?.into(), settings.limits().default_max_tokens);
    Ok(Defaults { model, max_tokens, ..Defaults::default() })
}

/// `None` for standard input.
fn file_of(path: &Path) -> Option<&Path> {
    (!files::is_stdin(path)).then_some(path)
}
