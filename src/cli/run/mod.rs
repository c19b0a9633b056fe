//! `queuellm run`: answers one prompt.

mod options;
mod report;

use std::process::ExitCode;
use std::time::{Duration, Instant};

pub use options::Args;
use report::Transcript;

use super::generation::explain;
use super::grammar::GrammarFile;
use super::screen::Screen;
use super::{interrupt, output};
use queuellm_base::api_error::Kind;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::system;
use queuellm_config::Settings;
use queuellm_engine::{Constraint, Engine, Event, Finished, RequestHandle};
use queuellm_telemetry::observer::{Arrival, RequestObserver};
use queuellm_telemetry::{LogLevel, Telemetry};

const REDRAW: Duration = Duration::from_millis(100);

pub fn run(args: Args) -> Result<ExitCode> {
    let settings = Settings::load(&args.engine)?;
    let telemetry =
        Telemetry::start(settings.log_level.unwrap_or(LogLevel::Warn), settings.log_format)?;
    let outcome = answer(&args, &settings, &telemetry);
    drop(telemetry);
    interrupt::deliver();
    outcome.map(|()| ExitCode::SUCCESS)
}

fn answer(args: &Args, settings: &Settings, telemetry: &Telemetry) -> Result<()> {
    // Whatever can be refused without a model is refused before a download.
    let model = settings.model()?;
    let mut request = args.request(settings.limits().max_prompt_bytes)?;
    request.check_options().map_err(explain)?;
    let file = GrammarFile::read(args.grammar.as_deref(), args.distinct_terms, model)?;
    request.params.plain_masking = args.plain_masking;

    let mut engine_settings = settings.engine()?;
    engine_settings.caller_bytes = telemetry.memory_bytes();
    engine_settings.grammars.extend(file.as_ref().map(GrammarFile::setting));
    let engine = Engine::start_for(engine_settings, &request)?;
    let grammar = file.map(|file| file.load(&engine)).transpose()?;
    let thinking_budget = args.thinking_budget.unwrap_or(0);
    request.constraint =
        grammar.as_ref().map(|it| Constraint { grammar: it.source.clone(), thinking_budget });

    let mut transcript = Transcript::new(&request, args.json);
    let mut observer = engine.observe("run", &mut request, Arrival::of_command("run"));
    let submitted = engine.submit(request);
    let submitted = submitted.inspect_err(|refusal| observer.failed(&refusal.clone().into()));
    let handle = submitted.map_err(explain)?;
    let grammar_id = grammar.as_ref().map(|loaded| loaded.source.id());
    observer.accepted(&handle.resolved().accepted(handle.prompt_tokens().len(), grammar_id));

    interrupt::defer();
    let outcome = follow(args, &engine, &handle, &mut transcript, &mut observer);
    let outcome = outcome.inspect_err(|error| observer.failed(&Kind::Internal.error(error)));
    drop(observer);
    let Some(finished) = outcome? else { return Ok(()) };

    let has_reader = output::write_results(|stdout| {
        if args.json {
            transcript.write_json(&engine, &handle, grammar_id, &finished, stdout)
        } else {
            transcript.write_scores(engine.tokenizer(), stdout)
        }
    })?;
    if has_reader && !args.quiet {
        let (peak, budget) = (system::peak_resident_bytes(), engine.status().memory_budget);
        output::note(report::summary(&finished, engine.info().io_mode, peak, budget));
        if let Some(caveat) =
            report::caveat(&finished, handle.max_tokens(), handle.resolved().is_open_ended)
        {
            output::note(format_args!("note:   {caveat}"));
        }
    }
    Ok(())
}

/// Shows the request's events as they come. `None` if the user or the reader of stdout gave up.
fn follow(
    args: &Args,
    engine: &Engine,
    handle: &RequestHandle,
    transcript: &mut Transcript,
    observer: &mut RequestObserver,
) -> Result<Option<Finished>> {
    let mut screen = Screen::new();
    let started = Instant::now();
    let mut output_tokens = 0;
    while !interrupt::is_pending() {
        match handle.wait(REDRAW) {
            Some(Event::PromptScores { scores, .. }) => transcript.add_prompt_scores(scores),
            Some(Event::Delta(delta)) => {
                output_tokens += delta.tokens.len();
                observer.output(delta.tokens.len());
                if !args.json {
                    screen.reasoning(&delta.reasoning);
                    if !screen.answer(&delta.text)? {
                        break;
                    }
                }
                transcript.add_output(delta);
            }
            Some(Event::Finished(finished)) => {
                observer.completed(&finished);
                if transcript.has_scores() {
                    screen.end_answer_line()?;
                }
                return Ok(Some(finished));
            }
            Some(Event::Failed(failure)) => {
                observer.failed(&failure.clone().into());
                return Err(failed!("{failure}"));
            }
            None => {}
        }
        if !args.quiet && screen.wants_progress() {
            screen.progress(&report::progress(
                handle.progress(),
                handle.prompt_tokens().len(),
                output_tokens,
                engine.status().read_rate,
                started.elapsed(),
            ));
        }
    }
    Ok(None)
}
