use queuellm_base::disk::faults::{FaultyDisk, sweep};

use super::*;
use crate::journal::Token;

/// Every later release must read it. Journals 1 and 3 are live, and 2 was removed.
const VERSION_1: &[u8] = include_bytes!("../../../integration/fixtures/stored/v1.log");

fn entries(bytes: &[u8]) -> std::result::Result<(Index, Vec<(Key, Entry)>), Problem> {
    let mut all = Vec::new();
    let index = Index::scan(
        bytes,
        |_, _, _| true,
        |key, entry| {
            all.push((key, entry));
            Ok(())
        },
    )?;
    Ok((index, all))
}

fn opening() -> Opening {
    let (_, Entry::Begin(_, opening)) = entries(VERSION_1).unwrap().1.remove(0) else { panic!() };
    *opening
}

fn records(log: &mut Log, key: Key) -> Option<Vec<Record>> {
    let offsets = log.find(key).unwrap()?.offsets;
    Some(offsets.into_iter().map(|offset| log.record_at(offset).unwrap()).collect())
}

fn output(log: &mut Log, key: u128) -> Option<Vec<TokenId>> {
    let ids = |record| match record {
        Record::Tokens(tokens) => Vec::from_iter(tokens.iter().map(|token| token.id)),
        _ => Vec::new(),
    };
    Some(records(log, Key(key))?.into_iter().flat_map(ids).collect())
}

fn opened(folder: &Path, bytes: &[u8]) -> Result<Option<Log>> {
    fs::write(folder.join("log"), bytes).unwrap();
    Log::open(&folder.join("log"), usize::MAX)
}

#[test]
fn version_1_is_read_and_written() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = opened(folder.path(), VERSION_1).unwrap().unwrap();
    assert_eq!(log.date().unwrap().to_string(), "2026-01-31");
    let outputs = [1, 2, 3].map(|key| output(&mut log, key));
    assert_eq!(outputs, [Some(vec![40, 43, 58]), None, Some(vec![7])]);

    let path = folder.path().join("copy");
    let mut copy = Log::create(&path, log.date()).unwrap();
    entries(VERSION_1).unwrap().1.into_iter().for_each(|(key, it)| copy.append(key, it).unwrap());
    copy.flush().unwrap();
    assert!(fs::read(&path).unwrap() == VERSION_1);

    let newer = [b"queuellm-log 2", &VERSION_1[14..], b"torn"].concat();
    let problem = opened(folder.path(), &newer).err().unwrap().problem;
    assert!(matches!(problem, Problem::Newer(2)));
    assert!(fs::read(folder.path().join("log")).unwrap() == newer);
}

#[test]
fn a_cut_or_a_changed_byte_leaves_just_the_entries_before_it() {
    let folder = tempfile::tempdir().unwrap();
    for index in (0..VERSION_1.len()).step_by(3) {
        let mut changed = VERSION_1.to_vec();
        changed[index] ^= 4;
        let whole = VERSION_1[..index].iter().rposition(|&it| it == b'\n').map_or(0, |at| at + 1);
        let expected = entries(&VERSION_1[..whole]).ok().map(|(index, _)| index);
        for bytes in [&VERSION_1[..index], &changed] {
            let found = opened(folder.path(), bytes).ok().flatten().map(|log| log.tail.index);
            assert_eq!(found, expected, "at {index}");
            let left = fs::read(folder.path().join("log")).unwrap();
            assert!(left == if found.is_some() { &bytes[..whole] } else { bytes }, "at {index}");
        }
    }
}

#[test]
fn a_journal_whose_records_do_not_follow_spoils_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = opened(folder.path(), VERSION_1).unwrap().unwrap();
    log.add(Key(1), Record::Prompt(vec![1])).unwrap();
    log.begin(Key(2), opening()).unwrap();
    assert!(matches!(log.find(Key(1)).err().unwrap().problem, Problem::Damaged(_)));
    assert_eq!([2, 3].map(|key| output(&mut log, key)), [None, Some(vec![7])]);
    assert_eq!(Log::open(&log.path, 1).unwrap().unwrap().keys().len(), 1);
}

fn token(id: TokenId) -> Record {
    Record::Tokens(vec![Token { id, logprob: Some(-1.0), ..Token::default() }])
}

#[test]
fn compaction_bounds_the_file_and_keeps_the_live_journals() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = opened(folder.path(), VERSION_1).unwrap().unwrap();
    let (opening, mut compactions) = (Opening { caller: "c".repeat(60_000), ..opening() }, 0);
    // Ten journals are live at a time, and each gets a token in every round.
    for round in 10..320 {
        log.begin(Key(round), opening.clone()).unwrap();
        log.add(Key(round), Record::Prompt(vec![1; 4])).unwrap();
        (10.max(round - 9)..=round).for_each(|key| log.add(Key(key), token(round as u32)).unwrap());
        if round >= 20 {
            log.remove(Key(round - 10)).unwrap();
        }
        if log.wants_compaction() {
            log.compact(log.date()).unwrap();
            compactions += 1;
        }
        log.flush().unwrap();
        assert!(fs::metadata(&log.path).unwrap().len() < LEAST_DEAD_BYTES + MIB);
    }
    let mut again = Log::open(&log.path, usize::MAX).unwrap().unwrap();
    assert_eq!((compactions, again.keys().len(), &again.tail.index), (2, 12, &log.tail.index));
    assert_eq!(output(&mut again, 1).unwrap(), [40, 43, 58]);
    assert_eq!(output(&mut again, 310).unwrap(), Vec::from_iter(310..320));
}

#[test]
fn under_any_fault_what_was_flushed_is_there_and_the_rest_can_follow() {
    let counts = sweep(|fault| {
        let folder = tempfile::tempdir().unwrap();
        let mut log = opened(folder.path(), VERSION_1).unwrap().unwrap();
        let (disk, mut flushed) = (FaultyDisk::under(folder.path()), 1);
        disk.arm(fault);
        let outcome = (8..11).try_for_each(|id| {
            log.compact(log.date())?;
            log.add(Key(3), token(id))?;
            log.sync().map(|()| flushed += 1)
        });
        let struck = disk.heal();
        assert_eq!(outcome.is_ok(), !struck || fault.is_harmless(), "{fault:?}");
        let on_disk = |log: &Log| {
            let copy = tempfile::tempdir().unwrap();
            let mut found = opened(copy.path(), &fs::read(&log.path).unwrap()).unwrap().unwrap();
            assert_eq!(output(&mut found, 1).unwrap(), [40, 43, 58], "{fault:?}");
            output(&mut found, 3).unwrap()
        };
        assert!(on_disk(&log).starts_with(&[7, 8, 9, 10][..flushed]), "{fault:?}");

        let held = log.tail.index.chains[&Key(3)].tokens as u32;
        (7 + held..12).for_each(|id| log.add(Key(3), token(id)).unwrap());
        if log.is_in_place() { log.sync() } else { log.compact(None) }.unwrap();
        assert_eq!(on_disk(&log), [7, 8, 9, 10, 11], "{fault:?}");
        struck
    });
    assert!(counts.iter().all(|&count| count >= 4), "{counts:?}");
}
