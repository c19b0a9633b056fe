//! `queuellm batch`: a table or OpenAI's batch JSONL, in and out.

mod dry_run;
mod options;
mod report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub use self::options::InputOptions;
pub use self::report::span;
use super::grammar::GrammarFile;
use super::output::{note, print_line};
use super::screen::Screen;
use super::{input as files, interrupt};
use queuellm_base::error::{Result, bad_input};
use queuellm_config::{EngineFlags, Settings};
use queuellm_engine::Engine;
use queuellm_engine::estimate::{Counter, Workload};
use queuellm_jobs::batch::{self, Batch, FileWrites, Options, Runner, TableOutput};
use queuellm_telemetry::{LogLevel, Telemetry};
use queuellm_text::date::today;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A table (CSV, TSV, Parquet, JSON or JSONL), or requests in OpenAI's batch format; `-` is stdin
    #[arg(short, long, value_name = "FILE")]
    input: PathBuf,

    /// Where answers go, in the format of its extension. A rerun skips those that it holds; `-` is stdout
    #[arg(short, long, value_name = "FILE", required_unless_present = "dry_run")]
    output: Option<PathBuf>,

    #[command(flatten)]
    options: InputOptions,

    /// Answer what has changed since the output was written, and what a lower --max-tokens cut short
    #[arg(long)]
    redo: bool,

    /// Check the input and show its first prompt as the model will see it, but answer nothing
    #[arg(long, conflicts_with = "json")]
    dry_run: bool,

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
    let (output, grammar) = (args.output.as_deref().unwrap_or("-".as_ref()), &args.options.grammar);
    if files::is_stdin(&args.input) && grammar.as_deref().is_some_and(files::is_stdin) {
        return Err(bad_input!("--input and --grammar cannot both come from stdin"));
    }
    if args.json && batch::is_stdout(output) {
        return Err(bad_input!("--output and --json cannot both go to stdout"));
    }
    let grammar = args.options.read_grammar(settings)?;
    let mut options = args.options.resolve(settings, grammar.as_ref())?;
    options.scope.redo = args.redo;
    let budget = settings.memory_budget();
    let (batch, destination, mut table) =
        Batch::open_any(file_of(&args.input), output, options, budget, settings.date)?;
    if !args.quiet {
        report::opening(&batch, &destination).into_iter().for_each(note);
    }
    if args.dry_run {
        return dry_run::show(&batch, settings, grammar.as_ref(), args.quiet);
    }

    let mut engine_settings = settings.engine()?;
    engine_settings.is_offline = true;
    let own_bytes = batch.memory_bytes() + table.as_ref().map_or(0, TableOutput::memory_bytes);
    engine_settings.caller_bytes = telemetry.memory_bytes() + own_bytes;
    engine_settings.date = Some(batch.date.unwrap_or_else(today));
    engine_settings.grammars.extend(grammar.as_ref().map(GrammarFile::setting));
    let engine = Engine::start(engine_settings)?;
    destination.check_model(&batch.existing, engine.info(), args.mix_numerics)?;
    let grammar = grammar.map(|file| file.load(&engine)).transpose()?;
    let mut runner = batch.start(destination, &engine, settings.limits(), grammar)?;
    interrupt::defer();
    let outcome = follow(&mut runner, &engine, args.quiet, |recorded| {
        table.iter_mut().for_each(|table| table.refresh(&batch.scanned, recorded, engine.ledger()));
    });
    let (tally, status) = (runner.end()?, engine.status());
    drop(engine);
    outcome.and(table.map_or(Ok(()), |table| table.finish(&batch.scanned)))?;
    if args.json {
        print_line(report::json(&tally, &status, batch.scanned.repeats))?;
    }
    if !args.quiet {
        note(report::summary(&tally, &status));
    }
    batch.scanned.input.check_unchanged()?;
    Ok(if tally.errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// `after_step` is told how many lines have a record.
fn follow(
    runner: &mut Runner<'_>,
    engine: &Engine,
    quiet: bool,
    mut after_step: impl FnMut(u64),
) -> Result<()> {
    let mut screen = Screen::new();
    while !interrupt::is_pending() && runner.step()?.goes_on() {
        after_step(runner.tally.recorded());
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
    options: Options,
    settings: &Settings,
    counter: &Counter,
) -> Result<(Workload, FileWrites)> {
    batch::workload(file_of(path), options, settings.memory_budget(), counter, note)
}

/// `None` for standard input.
fn file_of(path: &Path) -> Option<&Path> {
    (!files::is_stdin(path)).then_some(path)
}
