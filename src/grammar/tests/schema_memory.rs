//! What a schema allocates, counted at the allocator, against what it has reserved.
#![allow(unsafe_code, reason = "an allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::*;
use crate::memory_need;
use queuellm_base::memory::MIB;

thread_local! {
    /// The bytes that this thread has allocated and not freed, and the most that they have been.
    static COUNT: Cell<(i64, i64)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(change: i64) {
    let (live, peak) = COUNT.get();
    COUNT.set((live + change, peak.max(live + change)));
}

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as i64);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as i64);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as i64 - layout.size() as i64);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as i64));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn peak_of<T>(work: impl FnOnce() -> T) -> (T, u64) {
    COUNT.set((0, 0));
    (work(), COUNT.get().1 as u64)
}

fn members(count: usize, make: impl Fn(usize) -> (String, Value)) -> Map<String, Value> {
    (0..count).map(make).collect()
}

/// Each definition refers to the one before it four times, with a keyword beside the reference.
fn fan_of_references() -> Value {
    let definitions = members(11, |level| {
        let earlier = json!({"$ref": format!("#/$defs/d{}", level.max(1) - 1), "minProperties": 0});
        let properties = json!({"a": earlier, "b": earlier, "c": earlier, "d": earlier});
        let object = json!({"type": "object", "properties": properties});
        (format!("d{level}"), if level == 0 { json!({"type": "string"}) } else { object })
    });
    json!({"$defs": definitions, "$ref": "#/$defs/d10"})
}

fn demanding() -> Vec<Value> {
    let either =
        |n| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]});
    let optional = members(2000, |n| (format!("name{n}"), json!({"maxLength": n})));
    vec![
        fan_of_references(),
        json!({"allOf": (0..40).map(either).collect::<Vec<_>>()}),
        json!({"pattern": "a.{40}b"}),
        json!({"pattern": "((a{1000}){1000}){1000}"}),
        json!({"pattern": r"\p{L}".repeat(3000)}),
        json!({"pattern": r"^\p{L}{20}\S\s.$"}),
        json!({"pattern": "(|a)".repeat(400)}),
        json!({"pattern": r"(?i)^[\p{Lu}\W]{3}"}),
        json!({"pattern": "a", "minLength": 1_000_000}),
        json!({"multipleOf": 99_991}),
        json!({"patternProperties": members(26, |n| (char::from(b'a' + n as u8).into(), json!({})))}),
        json!({"properties": optional, "maxProperties": 1000}),
        json!({"enum": (0..100_000).collect::<Vec<_>>()}),
        json!({"enum": vec![json!([[], {}]); 100_000]}),
        json!({"enum": ["\n".repeat(400_000)]}),
    ]
}

#[test]
fn compiling_never_allocates_beyond_its_reservation() {
    let vocabulary = json_vocabulary();
    let library = super::schemas::library_cases().map(|case| case.1);
    for source in demanding().iter().map(Value::to_string).chain(library) {
        // As a caller does, it tries again with what was wanted. So every step is seen to hold.
        let mut budget = MIB;
        while budget < 12 * MIB {
            let ledger = Ledger::new(budget);
            let (outcome, peak) =
                peak_of(|| Grammar::compile(Format::JsonSchema, &source, &vocabulary, &ledger));
            let reserved = outcome.as_ref().map_or(budget, |grammar| grammar.peak_bytes());
            assert!(peak <= reserved, "{peak} of {reserved} for {source:.100}");
            let Err(GrammarError::Memory(shortfall)) = outcome else { break };
            assert!(shortfall.wanted > budget && ledger.promised() == 0);
            budget = shortfall.wanted.max(2 * budget);
        }
    }
}

#[test]
fn what_multiplies_out_is_shared_or_refused_by_name() {
    let vocabulary = json_vocabulary();
    let grammar = schema(&fan_of_references().to_string(), &vocabulary).unwrap();
    assert!(grammar.peak_bytes() < 2 * MIB, "{}", grammar.peak_bytes());
    assert!(accepts(&grammar, &vocabulary, r#"{"a": {"d": {}}, "c": {}}"#));
    for (index, expected) in [
        (1, "the schema is too complex: compiling passes the limit of 10000 alternatives"),
        (3, "column 12: the pattern is too complex: compiling passes the limit of 128MiB"),
    ] {
        let message = refusal(schema(&demanding()[index].to_string(), &vocabulary));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_request_stays_within_what_its_grammar_and_matcher_hold() {
    let vocabulary = json_vocabulary();
    let keys: String = (0..3000).map(|n| format!("\"{n:05}\": 0, ")).collect();
    for (source, text) in [
        ("{}", format!("{{{keys}\"a\": {}", "[".repeat(300))),
        (r#"{"maxLength": 100000}"#, format!("\"{}", "aö".repeat(10_000))),
        (r#"{"format": "uri", "maxLength": 100000}"#, format!("\"a:{}", "ab/".repeat(10_000))),
    ] {
        let tokens = tokenize(&vocabulary, &text);
        let (grammar, _) = peak_of(|| schema(source, &vocabulary).unwrap());
        let (compiled, mut matcher) = (COUNT.get().0 as u64, grammar.matcher());
        let ((), running) = peak_of(|| {
            for &token in &tokens {
                assert!(matcher.mask(matcher.committed()).unwrap().allows(token));
                matcher.commit(token).unwrap();
            }
        });
        let held = grammar.memory_bytes() + grammar.matcher_bytes();
        assert!(compiled + running <= held, "{compiled} + {running} of {held} for {source}");
    }
}

#[test]
fn the_need_that_is_named_is_enough() {
    let vocabulary = json_vocabulary();
    let terms = format!("root ::= {}\"\"", "[a] \"b\" | ".repeat(500));
    for (format, source, free) in [
        (Format::JsonSchema, r#"{"format": "uri"}"#, GIB),
        (Format::Gbnf, &terms, GIB),
        (Format::Gbnf, &terms, 0),
    ] {
        let need = memory_need(format, source, &vocabulary, &Ledger::new(free)).unwrap();
        let run = |budget| {
            let ledger = Ledger::new(budget);
            let grammar = Grammar::compile(format, source, &vocabulary, &ledger).ok()?;
            ledger.reserve(grammar.matcher_bytes()).ok().map(drop)
        };
        assert!(run(need).is_some());
        assert_eq!(run(need - 1).is_none(), free > 0, "exact if there was room to translate");
    }
}
