//! Large, deep and ambiguous grammars, and the memory that grammars hold.

use super::*;
use crate::MAX_SOURCE_BYTES;
use crate::gbnf::{Gbnf, GbnfWalker};
use queuellm_base::memory::MIB;

#[test]
fn sources_beyond_a_limit_are_refused() {
    let vocabulary = bytes_and(&[]);
    for (source, limit) in [
        (format!("root ::= {}", "(".repeat(100_000)), "limit of 1000"),
        (r#"root ::= "a"{1,100001}"#.into(), "limit of 100000"),
        (r#"root ::= "a"{99999999999999999999999}"#.into(), "limit of 100000"),
        (format!("root ::= [{}]", "a".repeat(20_000)), "limit of 16384"),
        ("#".repeat(MAX_SOURCE_BYTES as usize + 1), "limit of 16MiB"),
    ] {
        let message = refusal(gbnf(&source, &vocabulary));
        assert!(message.contains(limit), "{message}");
    }
}

#[test]
fn depth_in_the_source_needs_no_stack() {
    let vocabulary = bytes_and(&[]);
    let chain: String = (0..20_000).map(|n| format!("r{n} ::= r{} \"\"\n", n + 1)).collect();
    let sources = [
        format!("root ::= r0\n{chain}r20000 ::= \"a\""),
        format!("root ::= {}\"a\"{}", "(\"b\" | ".repeat(1000), ")".repeat(1000)),
        format!("root ::= \"a\"{}", "?".repeat(5000)),
    ];
    let small_stack = std::thread::Builder::new().stack_size(128 << 10);
    let test = move || {
        for source in sources {
            assert!(accepts(&gbnf(&source, &vocabulary).unwrap(), &vocabulary, "a"));
        }
    };
    small_stack.spawn(test).unwrap().join().unwrap();
}

#[test]
fn a_rule_for_each_of_many_terms_is_within_the_limits() {
    let vocabulary = bytes_and(&["t1", ", t"]);
    let names: Vec<_> = (0..20_000).map(|n| format!("t{n}")).collect();
    let rules: String =
        names.iter().map(|name| format!("{name} ::= [Tt] \"{}\"\n", &name[1..])).collect();
    let list = names.join(" | ");
    let source = format!("root ::= ({list}) (\", \" ({list}))*\n{rules}");
    let grammar = gbnf(&source, &vocabulary).unwrap();
    assert!(accepts(&grammar, &vocabulary, "t19999, T7, t123"));
    assert!(!accepts(&grammar, &vocabulary, "t20000"));
}

#[test]
fn long_counted_repeats_are_exact_and_share_their_masks() {
    let vocabulary = bytes_and(&["aaaa"]);
    let grammar = gbnf(r#"root ::= [^,]{500,2000} ",""#, &vocabulary).unwrap();
    for (count, verdict) in [(499, false), (500, true), (2000, true), (2001, false)] {
        assert_eq!(accepts(&grammar, &vocabulary, &("a".repeat(count) + ",")), verdict);
    }
    let [early, late] = [600, 1900].map(|count| {
        let mut matcher = after(&grammar, &vocabulary, &"a".repeat(count));
        matcher.mask(matcher.committed()).unwrap()
    });
    assert!(Arc::ptr_eq(&early, &late));

    let words = gbnf(r#"root ::= ([a-z]+ " "?){1,1000}"#, &vocabulary).unwrap();
    assert!(accepts(&words, &vocabulary, &"word ".repeat(1000)));
    assert!(!accepts(&words, &vocabulary, &"word ".repeat(1001)));
}

#[test]
fn lists_reach_no_new_states_as_they_grow() {
    let vocabulary = bytes_and(&[]);
    for root in [r#"term ("," term)*"#, r#"term ("," root)?"#, r#"term "," root "" | term"#] {
        let source = format!("root ::= {root}\nterm ::= \"u\" | \"uv\"");
        let grammar = Arc::new(Gbnf::cramped(&source, &vocabulary, 4000).unwrap());
        let mut matcher = Matcher(GbnfWalker::new(Arc::clone(&grammar)));
        for token in tokenize(&vocabulary, &"u,uv,".repeat(500)) {
            assert!(matcher.mask(matcher.committed()).unwrap().allows(token));
            matcher.commit(token).unwrap();
        }
        assert_eq!(grammar.evictions(), 0, "{root}");
    }
}

#[test]
fn ambiguity_and_depth_fail_one_matcher_and_always_at_the_same_token() {
    let vocabulary = bytes_and(&[]);
    for (source, unit, at_least) in [
        (r#"root ::= "n" | "n+" root | "n+" root "+" root"#, "n+", 100),
        (r#"root ::= "n" | "(" root ")""#, "(", 10_000),
    ] {
        let grammar = gbnf(source, &vocabulary).unwrap();
        let mut bystander = after(&grammar, &vocabulary, "n");
        let tokens = tokenize(&vocabulary, unit);
        let [cold, warm] = [(); 2].map(|()| {
            let mut matcher = grammar.matcher();
            tokens.iter().cycle().take(50_000).position(|&token| matcher.commit(token).is_err())
        });
        assert!(cold > Some(at_least), "{cold:?}");
        assert_eq!(cold, warm);
        assert!(bystander.mask(bystander.committed()).unwrap().allows(END));
    }
}

#[test]
fn a_grammar_holds_its_share_of_the_budget_until_it_is_dropped() {
    let (vocabulary, ledger) = (bytes_and(&[]), Ledger::new(64 * MIB));
    for (format, source) in [(Format::Gbnf, "root ::= [a-z]+"), (Format::JsonSchema, "{}")] {
        let grammar = Grammar::compile(format, source, &vocabulary, &ledger).unwrap();
        let (promised, held) = (ledger.promised(), grammar.memory_bytes());
        assert!(held < 5 * MIB && grammar.matcher_bytes() < MIB);
        let matcher = grammar.matcher();
        drop(grammar);
        assert_eq!(ledger.promised(), promised);
        drop(matcher);
        assert_eq!(ledger.promised(), promised - held);

        let tight = Grammar::compile(format, source, &vocabulary, &Ledger::new(held - 1));
        assert!(matches!(tight, Err(GrammarError::Memory(_))));
    }
}
