//! `queuellm batch`: OpenAI batch JSONL in and out.
//!
//! The input is surveyed first, and the output is compared with it, so that whatever can be refused
//! is refused before anything is written. What is known about each line is kept on disk, in `index`.

mod backup;
mod entry;
mod index;
mod input;
mod job;
mod journals;
mod output;
mod record;
mod report;
mod resume;
mod runner;
mod storage;
mod window;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use self::entry::Defaults;
use self::job::Job;
use self::journals::Journals;
use self::output::Destination;
pub use self::report::span;
use self::runner::Runner;
use self::window::Window;
pub use self::workload::workload;
use super::grammar::GrammarFile;
use super::output::{note, print_line};
use super::screen::Screen;
use super::{input as files, interrupt};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::MIB;
use queuellm_config::{EngineFlags, Settings};
use queuellm_engine::Engine;
use queuellm_telemetry::{LogLevel, Telemetry};
use queuellm_text::date::today;

/// File buffers, and the record that is being written.
const BUFFER_BYTES: u64 = MIB;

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
    if args.json && output::is_stdout(&args.output) {
        return Err(bad_input!("--output and --json cannot both go to stdout"));
    }
    let grammar = GrammarFile::read(args.grammar.as_deref(), settings.model()?)?;
    let defaults = Defaults {
        grammar_id: grammar.as_ref().map(GrammarFile::id),
        thinking_budget: args.thinking_budget,
        seed: args.seed,
        ..Defaults::of(settings)?
    };
    let budget = settings.memory_budget();
    let destination = Destination::open(&args.output, &args.input)?;
    let job = Job::scan(&args.input, defaults, budget, &destination.folder())?;
    let held = destination.examine(&job)?;
    let journals = destination.path().map(Journals::beside);
    let date = held.date(settings.date)?.or_else(|| journals.as_ref()?.date());
    if !args.quiet {
        report::opening(&job, &held).into_iter().for_each(note);
    }

    let window = Window::new(&job, budget);
    let mut engine_settings = settings.engine()?;
    engine_settings.caller_bytes =
        telemetry.memory_bytes() + BUFFER_BYTES + job.parsing_bytes + window.limit_bytes;
    engine_settings.date = Some(date.unwrap_or_else(today));
    engine_settings.grammars.extend(grammar.as_ref().map(GrammarFile::setting));
    let engine = Engine::start(engine_settings)?;
    destination.check_model(&held, engine.info(), args.mix_numerics)?;
    let grammar = grammar.map(|file| file.load(&engine)).transpose()?;
    let output = destination.begin(&job, &held)?;

    let tally = report::Tally::new(&job, &held);
    let mut runner =
        Runner::new(&engine, settings.limits(), window, grammar, (output, journals), tally);
    interrupt::defer();
    let outcome = follow(&mut runner, args.quiet);
    let tally = runner.end()?;
    outcome?;
    if args.json {
        print_line(tally.json(&engine))?;
    }
    if !args.quiet {
        note(tally.summary(&engine));
    }
    job.input.check_unchanged()?;
    Ok(if tally.errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn follow(runner: &mut Runner<'_>, quiet: bool) -> Result<()> {
    let mut screen = Screen::new();
    while !interrupt::is_pending() && runner.step()? {
        for problem in runner.tally.take_problems().into_iter().filter(|_| !quiet) {
            screen.note(&problem);
        }
        if !quiet && screen.wants_progress() {
            screen.progress(&runner.progress());
        }
    }
    for problem in runner.tally.take_problems().into_iter().filter(|_| !quiet) {
        screen.note(&problem);
    }
    Ok(())
}
