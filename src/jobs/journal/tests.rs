use super::*;

/// Every later release must read it.
fn version_1() -> Vec<u8> {
    let folder = queuellm_base::in_checkout("integration/data/requests-1");
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    fs::read(paths.find(|path| path.is_file()).unwrap()).unwrap()
}

fn read(bytes: &[u8]) -> std::result::Result<(Summary, Vec<Record>), Problem> {
    let mut records = Vec::new();
    Summary::scan(bytes, |record| records.push(record)).map(|summary| (summary, records))
}

/// A new journal with the fixture's request, and the records that followed its start.
fn begin(path: &Path) -> Result<(Journal, Vec<Record>)> {
    let (summary, mut records) = read(&version_1()).unwrap();
    let rest = records.split_off(2);
    let [Record::Prompt(prompt), Record::Started] = &records[..] else { panic!("{records:?}") };
    Ok((Journal::create(path, summary.opening, prompt)?, rest))
}

#[test]
fn version_1_is_written_as_it_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/a.journal");
    let (mut journal, records) = begin(&path).unwrap();
    records.iter().for_each(|record| journal.append(record).unwrap());
    assert_eq!(fs::read(&path).unwrap(), version_1());
    assert!(matches!(Journal::open(&path), Err(JournalError { problem: Problem::Taken, .. })));
    journal.release();
    assert_eq!(Journal::open(&path).unwrap().unwrap().summary(), journal.summary());
}

#[test]
fn a_cut_or_a_changed_byte_leaves_just_the_records_before_it() {
    let (whole, (_, records)) = (version_1(), read(&version_1()).unwrap());
    for index in 0..whole.len() {
        let mut changed = whole.clone();
        changed[index] ^= 4;
        let lines = whole[..index].iter().filter(|&&byte| byte == b'\n').count();
        for bytes in [&whole[..index], &changed] {
            // The heading, the opening and the prompt are written in one step.
            let expected = (lines >= 3).then(|| records[..lines - 2].to_vec());
            assert_eq!(read(bytes).ok().map(|(_, records)| records), expected, "at {index}");
        }
    }
}

#[test]
fn records_that_do_not_follow_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let token = Token { logprob: Some(-1.0), ..Token::default() };
    let ended = Record::Ended(Ending::Cancelled);
    for (index, records) in [
        vec![Record::Prompt(vec![1])],
        vec![Record::Tokens(vec![token.clone(); 25])],
        vec![Record::Tokens(vec![Token::default()])],
        vec![Record::Tokens(vec![Token { top: vec![(1, -1.0); 2], ..token.clone() }])],
        vec![Record::Scores(vec![token; 99])],
        vec![ended, Record::Started],
    ]
    .iter()
    .enumerate()
    {
        let path = folder.path().join(index.to_string());
        drop(begin(&path).unwrap());
        let mut bytes = fs::read(&path).unwrap();
        records.iter().for_each(|it| bytes.extend(format::line(it, bytes.len() as u64).unwrap()));
        fs::write(&path, &bytes).unwrap();
        let problem = Journal::open(&path).err().map(|error| error.problem);
        assert!(matches!(problem, Some(Problem::Damaged(_))), "{records:?}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[test]
fn under_any_fault_what_was_synced_is_there_and_the_rest_can_follow() {
    use queuellm_base::disk::faults::{FaultyDisk, sweep};
    let counts = sweep(|fault| {
        let folder = tempfile::tempdir().unwrap();
        let (path, disk) = (folder.path().join("a.journal"), FaultyDisk::under(folder.path()));
        let mut synced = None;
        disk.arm(fault);
        let outcome = begin(&path).and_then(|(mut journal, records)| {
            synced = Some(journal.synced_bytes());
            for record in &records {
                journal.append(record).and_then(|()| journal.sync())?;
                synced = Some(journal.synced_bytes());
            }
            drop(journal);
            Journal::open(&path)?.unwrap().request().map(drop)
        });
        let struck = disk.heal();
        assert_eq!(outcome.is_ok(), !struck || fault.is_harmless(), "{fault:?}");

        let Some(mut journal) = Journal::open(&path).unwrap() else {
            assert_eq!((synced, fs::read_dir(folder.path()).unwrap().count()), (None, 0));
            return struck;
        };
        assert!(journal.synced_bytes() >= synced.unwrap(), "{fault:?}");
        let held = read(&fs::read(&path).unwrap()).unwrap().1.len();
        read(&version_1()).unwrap().1[held..].iter().for_each(|it| journal.append(it).unwrap());
        assert_eq!(fs::read(&path).unwrap(), version_1(), "{fault:?}");
        struck
    });
    assert!(counts.iter().all(|&count| count >= 4), "{counts:?}");
}

#[test]
fn many_journals_share_one_sync_and_its_failure() {
    use queuellm_base::disk::faults::{Fault, FaultyDisk, Operation, Symptom};
    let folder = tempfile::tempdir().unwrap();
    let begin = |index: usize| begin(&folder.path().join(index.to_string())).unwrap().0;
    let mut journals = Vec::from_iter((0..2 * LEAST_SYNCED_TOGETHER).map(begin));
    let disk = FaultyDisk::under(folder.path());
    // The second sync would fail, and then the first does. The last journal has nothing to sync.
    for after in [1, 0] {
        let (_, written) = journals.split_last_mut().unwrap();
        written.iter_mut().for_each(|journal| journal.append(&Record::Paused).unwrap());
        disk.arm(Fault { operation: Operation::Sync, symptom: Symptom::Io, after, lasts: false });
        let outcomes = Journal::sync_together(&mut Vec::from_iter(&mut journals));
        assert_eq!(disk.heal(), after == 0);
        for (index, (journal, outcome)) in journals.iter().zip(outcomes).enumerate() {
            let is_good = after == 1 || index == journals.len() - 1;
            let is_synced = journal.synced_bytes() == journal.summary().bytes;
            assert_eq!([outcome.is_ok(), is_synced, !journal.is_broken], [is_good; 3]);
        }
    }
}
