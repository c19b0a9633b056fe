//! Seeded properties of masks on random grammars.

use super::oracle::{ALPHABET, Oracle};
use super::*;
use crate::gbnf::{Gbnf, GbnfWalker};
use crate::{State, Verdict, check};

/// Each byte of the alphabet, and tokens that span and split its characters.
fn vocabulary() -> Arc<Vocabulary> {
    let mut texts: Vec<_> = String::from_iter(ALPHABET).bytes().map(|byte| vec![byte]).collect();
    let longer: [&[u8]; 8] =
        [b"aa", b"ab", b"ba", b"bbab", b"a\xC3", b"\xA9a", "é".as_bytes(), "b東".as_bytes()];
    texts.extend(longer.map(<[u8]>::to_vec));
    vocabulary_of(&texts)
}

fn matcher_of(grammar: &Arc<Gbnf>) -> Matcher {
    Matcher(GbnfWalker::new(Arc::clone(grammar)))
}

fn expected(oracle: &Oracle, vocabulary: &Vocabulary, text: &[u8]) -> Vec<TokenId> {
    let viable = |&token: &TokenId| oracle.judge(&[text, vocabulary.spelling(token)].concat()).0;
    let end = oracle.judge(text).1.then_some(END);
    end.into_iter().chain((FIRST_TEXT..vocabulary.size() as TokenId).filter(viable)).collect()
}

/// Grows a tree in no particular order, and returns each state with its path and its mask.
pub fn explore(
    matcher: &mut Matcher,
    random: &mut Random,
    size: usize,
) -> Vec<(Vec<TokenId>, Arc<TokenMask>)> {
    let mut states: Vec<(State, Vec<TokenId>)> = vec![(matcher.committed(), Vec::new())];
    for _ in 0..size {
        let (parent, path) = random.pick(&states);
        if let Some(token) = matcher.mask(parent).ok().and_then(|mask| random.token(&mask))
            && let Ok(child) = matcher.advance(parent, token)
        {
            states.push((child, [path, vec![token]].concat()));
        }
    }
    states.into_iter().filter_map(|(state, path)| Some((path, matcher.mask(state).ok()?))).collect()
}

#[test]
fn masks_agree_with_a_brute_force_recogniser() {
    let vocabulary = vocabulary();
    let mut compared = 0;
    for seed in 0..300 {
        let mut random = Random(seed);
        let oracle = Oracle::random(&mut random);
        let source = oracle.source();
        let grammar = match gbnf(&source, &vocabulary) {
            Ok(grammar) => grammar,
            Err(error) if error.to_string().contains("left recursion") => continue,
            Err(error) => {
                assert!(!oracle.judge(b"").0, "{source}{error}");
                continue;
            }
        };
        let (mut matcher, mut text) = (grammar.matcher(), Vec::new());
        for _ in 0..14 {
            let mask = matcher.mask(matcher.committed()).unwrap();
            assert_eq!(allowed(&mask), expected(&oracle, &vocabulary, &text), "{source}{text:?}");
            compared += 1;
            let Some(token) = random.token(&mask) else { break };
            matcher.commit(token).unwrap();
            text.extend(vocabulary.spelling(token));
        }
    }
    assert!(compared > 1000, "only {compared} masks were compared");
}

#[test]
fn eviction_and_exploration_change_no_mask_and_no_error() {
    let vocabulary = vocabulary();
    let (mut evictions, mut failures) = (0, 0);
    for seed in 0..400 {
        let mut random = Random(seed);
        let source = Oracle::random(&mut random).source();
        let cache_bytes = random.pick(&[1500, 2000, 3000, 8000]);
        let cramped = || Gbnf::cramped(&source, &vocabulary, cache_bytes).map(Arc::new);
        let (Ok(busy), Ok(quiet)) = (cramped(), cramped()) else { continue };
        let mut roomy = gbnf(&source, &vocabulary).unwrap().matcher();
        let [mut explorer, mut neighbour] = [(); 2].map(|()| matcher_of(&busy));
        let mut alone = matcher_of(&quiet);
        for _ in 0..40 {
            explore(&mut neighbour, &mut random, 4);
            neighbour.discard_tentative();
            for (path, mask) in explore(&mut explorer, &mut random, 8) {
                let step = |state, &token| roomy.advance(state, token).unwrap();
                let state = path.iter().fold(State::COMMITTED, step);
                assert_eq!(mask, roomy.mask(state).unwrap(), "{source}");
            }
            let mask = alone.mask(alone.committed());
            assert_eq!(explorer.mask(explorer.committed()), mask, "{source}");
            failures += usize::from(mask.is_err());
            let Some(token) = mask.ok().and_then(|mask| random.token(&mask)) else { break };
            let committed = alone.commit(token);
            assert_eq!(explorer.commit(token), committed, "{source}");
            if committed.is_err() {
                break;
            }
            roomy.commit(token).unwrap();
        }
        evictions += busy.evictions();
    }
    assert!(evictions > 1000 && failures > 0, "{evictions} evictions, {failures} failures");
}

#[test]
fn a_walk_that_takes_any_allowed_token_never_leaves_the_language() {
    let vocabulary = vocabulary();
    let mut finished = 0;
    for seed in 1000..1400 {
        let mut random = Random(seed);
        let oracle = Oracle::random(&mut random);
        let Ok(grammar) = gbnf(&oracle.source(), &vocabulary) else { continue };
        let (mut matcher, mut text) = (grammar.matcher(), Vec::new());
        while text.len() < 60 {
            let token = random.pick(&allowed(&matcher.mask(matcher.committed()).unwrap()));
            if token == END {
                let verdict = check(Format::Gbnf, &oracle.source(), str::from_utf8(&text).ok());
                assert_eq!(verdict.unwrap().verdict, Some(Verdict::Match));
                assert!(oracle.judge(&text).1, "{}{text:?}", oracle.source());
                finished += 1;
                break;
            }
            matcher.commit(token).unwrap();
            text.extend(vocabulary.spelling(token));
        }
        assert!(oracle.judge(&text).0, "{}{text:?}", oracle.source());
    }
    assert!(finished > 100, "only {finished} walks finished");
}

#[test]
fn mangled_sources_compile_or_are_refused_with_a_place() {
    let vocabulary = vocabulary();
    let syntax: Vec<char> = "\"\\[]^-()|*+?{},<>!#:=\n\r .0x\u{0}é".chars().collect();
    for seed in 0..1500 {
        let mut random = Random(seed);
        let mut source: Vec<char> = Oracle::random(&mut random).source().chars().collect();
        for _ in 0..=random.below(3) {
            let at = random.below(source.len());
            source.splice(at..at + random.below(2), [random.pick(&syntax)]);
        }
        let source = String::from_iter(source);
        match gbnf(&source, &vocabulary) {
            Ok(grammar) => assert!(grammar.rules() > 0),
            Err(error) => assert!(error.to_string().starts_with("line "), "{source}{error}"),
        }
    }
}
