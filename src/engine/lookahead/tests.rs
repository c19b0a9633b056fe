//! Whole engines, whose requests are resumed or short of memory. `integration/terms` has the rest.

use std::sync::Arc;
use std::time::Duration;

use crate::*;
use queuellm_base::memory::GIB;
use queuellm_grammar::Format;

const TERMS: &str = "the blue sky\nthe blue sea\nthe blue\ncafé au lait\nQuixotic zigzag\n";

fn engine(model: &str) -> Engine {
    let settings = EngineSettings {
        model: queuellm_base::in_checkout("integration/fixtures/models").join(model),
        // The tests share one process.
        memory: Some(64 * GIB),
        backend: BackendChoice::Cpu,
        threads: Some(1),
        kv: KvSettings { no_prefix_reuse: true, ..KvSettings::default() },
        ..EngineSettings::default()
    };
    Engine::start(settings).unwrap()
}

fn request(grammar: &LoadedGrammar, first: u32) -> Request {
    let (temperature, seed, frequency_penalty) = (Some(1.5), Some(3), Some(0.3));
    let sampling = SamplingOptions { temperature, seed, frequency_penalty, ..Default::default() };
    let params = Params {
        max_tokens: Some(90),
        ignore_eos: true,
        top_logprobs: 2,
        sampling,
        ..Params::default()
    };
    let constraint = Some(Constraint { grammar: Arc::clone(&grammar.source), thinking_budget: 0 });
    let prompt = Prompt::Tokens((first..first + 29).collect());
    Request { params, constraint, durable: true, ..Request::new(prompt) }
}

/// What a journal would hold, and the text.
fn read(handle: &RequestHandle) -> (Vec<SampledToken>, String) {
    let mut all = Delta::default();
    loop {
        match handle.wait(Duration::from_secs(120)).expect("an event comes") {
            Event::Delta(delta) => all.extend(delta),
            Event::Finished(finished) => break assert!(finished.grammar.unwrap().complete),
            other => panic!("{other:?}"),
        }
    }
    let saved = |(scored, step): (Scored, Step)| SampledToken {
        token: scored.token,
        scored: Some(scored),
        removed: step.removed,
        term: step.term,
    };
    (all.logprobs.into_iter().zip(all.steps).map(saved).collect(), all.text)
}

#[test]
fn a_journal_that_ends_at_any_token_of_a_term_goes_on_alike() {
    let engine = engine("llama");
    let grammar = engine.load_grammar(Format::DistinctTerms, TERMS).unwrap();
    let resume = |handle: &RequestHandle, saved: &[SampledToken]| {
        let resumed = handle.resolved().resume(handle.prompt_tokens().into(), vec![], saved.into());
        read(
            &engine
                .submit(Request { constraint: request(&grammar, 0).constraint, ..resumed })
                .unwrap(),
        )
    };
    let handle = engine.submit(request(&grammar, 10)).unwrap();
    let whole = read(&handle);
    assert_eq!(whole.1.split(", ").count(), 5, "{}", whole.1);
    for cut in 0..whole.0.len() {
        assert_eq!(resume(&handle, &whole.0[..cut]), whole, "from token {cut}");
    }

    // Other numerics may have begun another term, which then stays.
    let tokens = engine.tokenizer().encode_fragment("Quixotic zigzag").unwrap();
    assert!(!whole.1.starts_with('Q'));
    let begun =
        SampledToken { token: tokens[0], term: Some(TermPart::Inside), ..whole.0[0].clone() };
    assert!(resume(&handle, &[begun]).1.starts_with("Quixotic zigzag, "));
}

#[test]
fn searches_finish_in_the_least_memory_that_admits_them() {
    for model in ["llama", "qwen3_next", "deepseek_v4"] {
        let engine = engine(model);
        let grammar = engine.load_grammar(Format::DistinctTerms, TERMS).unwrap();
        let submit = |first| engine.submit(request(&grammar, first)).unwrap();
        let expected = [10, 50].map(|first| read(&submit(first)));

        let Engine { shared, .. } = &engine;
        let job = shared.processor.tokenize(shared.processor.check(request(&grammar, 10)).unwrap());
        let job = job.unwrap();
        let hold = engine.hold();
        let handles = [10, 50].map(submit);
        let least = shared.costs.admission(&job) + grammar.grammar.matcher_bytes();
        let spare = least + shared.costs.output(&job);
        let _taken = engine.ledger().reserve(engine.ledger().available() - spare).unwrap();
        drop(hold);
        assert_eq!(handles.each_ref().map(read), expected, "{model}");
    }
}
