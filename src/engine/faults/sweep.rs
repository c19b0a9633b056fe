//! Every read, write and sync fails in its turn.

use super::*;
use queuellm_base::disk::faults::{Fault, FaultyDisk, sweep};
use queuellm_base::error::Error;
use queuellm_base::memory::{KIB, MIB};
use queuellm_formats::Checkpoint;
use queuellm_io::WeightFiles;
use queuellm_models::random;

/// One request, and a disk to fail under it.
struct Trial<'a> {
    disk: FaultyDisk,
    folder: &'a Path,
    request: Request,
    expected: Bits,
    failures: usize,
}

impl<'a> Trial<'a> {
    fn new(model: &Path, folder: &'a Path, request: Request) -> Self {
        let expected = expected(model, &request);
        Self { disk: FaultyDisk::under(folder), folder, request, expected, failures: 0 }
    }

    /// The exact answer, or its start and an error that names the place. Then the next request
    /// works, and the engine is healthy. Returns whether the fault struck.
    fn run(&mut self, engine: &Engine, fault: Fault) -> bool {
        self.disk.arm(fault);
        let Outcome { bits, end } = ask(engine, &self.request);
        match end {
            Ok(_) => assert_eq!(bits, self.expected),
            Err(Failure::Storage(cause) | Failure::Memory(cause)) if !fault.is_harmless() => {
                assert!(self.expected.starts_with(&bits));
                assert!(cause.contains(self.folder.to_str().unwrap()), "{cause}");
                assert!(cause.contains(" at offset ") || cause.contains("cannot spill"), "{cause}");
                self.failures += 1;
            }
            Err(other) => panic!("{other:?}"),
        }
        let struck = self.disk.heal();
        self.assert_works(engine, fault);
        eventually("the engine is healthy", || {
            engine.shared.files.probe();
            engine.status().fault.is_none()
        });
        struck
    }

    fn assert_works(&self, engine: &Engine, fault: Fault) -> Finished {
        let Outcome { bits, end } = ask(engine, &self.request);
        let finished = end.unwrap_or_else(|failure| panic!("after {fault:?}: {failure}"));
        assert_eq!(bits, self.expected, "after {fault:?}");
        finished
    }

    /// On one engine with `free_bytes` to spare, whose ledger must come back to where it was.
    fn sweep_within(&mut self, settings: &EngineSettings, free_bytes: u64) -> ([usize; 3], Stats) {
        let engine = Engine::start(settings.clone()).unwrap();
        let _ballast = leave(&engine, free_bytes);
        let (idle, mut stats) = (engine.ledger().promised(), Stats::default());
        let faulted = sweep(|fault| {
            let struck = self.run(&engine, fault);
            if !struck {
                stats = self.assert_works(&engine, fault).stats;
            }
            eventually("all memory is back", || {
                let status = engine.status();
                status.memory_reserved <= idle && status.kv_spilled_bytes == 0
            });
            struck
        });
        (faulted, stats)
    }
}

fn stop_and_audit(engine: Engine) {
    let ledger = Arc::clone(engine.ledger());
    drop(engine);
    assert_eq!(ledger.promised(), 0);
}

#[test]
fn opening_a_model() {
    for name in ["draft", "split"] {
        let model = copy_model(name);
        let open = || {
            let (checkpoint, _) = Checkpoint::open(model.path())?;
            WeightFiles::of(&checkpoint, IoChoice::Auto, None).map(|_| checkpoint.fingerprint)
        };
        let (fingerprint, disk) = (open().unwrap(), FaultyDisk::under(model.path()));
        let [reads, ..] = sweep(|fault| {
            disk.arm(fault);
            match open() {
                Ok(found) => assert_eq!(found, fingerprint),
                Err(Error::Storage(cause)) => assert!(fault.lasts && cause.contains("cannot read")),
                Err(other) => panic!("{other:?}"),
            }
            disk.heal()
        });
        assert!(reads > 4 * 40, "{reads}");
    }
}

#[test]
fn streamed_weights() {
    let model = TempDir::new().unwrap();
    // Two layers, since the ring and the spare memory can between them hold nearly all of one.
    random::write(model.path(), 8 * MIB).unwrap();
    let mut trial = Trial::new(model.path(), model.path(), request(1, 2));
    let ([reads, ..], stats) = trial.sweep_within(&settings(model.path()), MIB);
    assert!(stats.decode_bytes_read > 2 * MIB, "{stats:?}");
    assert!(reads >= 4 * 8 && trial.failures >= 8, "{reads} {}", trial.failures);
}

#[test]
fn experts() {
    let model = copy_model("qwen3_moe");
    let mut trial = Trial::new(model.path(), model.path(), request(1, 3));
    // An engine that has read an expert keeps it, so each fault gets a new one.
    let [reads, ..] = sweep(|fault| {
        let engine = Engine::start(settings(model.path())).unwrap();
        let struck = trial.run(&engine, fault);
        stop_and_audit(engine);
        struck
    });
    assert!(reads >= 4 * 12 && trial.failures >= 12, "{reads} {}", trial.failures);
}

#[test]
fn spill() {
    let (model, state) = (copy_model("qwen3_moe"), TempDir::new().unwrap());
    let mut trial = Trial::new(model.path(), state.path(), request(100, 2));
    let mut settings = settings(model.path());
    settings.kv.state_dir = Some(state.path().to_owned());
    // Only buffered spill is synced.
    settings.io = IoChoice::Buffered;
    let (faulted, stats) = trial.sweep_within(&settings, 56 * KIB);
    assert!(stats.kv_bytes_read > 0, "{stats:?}");
    assert!(faulted.iter().all(|&count| count >= 4), "{faulted:?}");
    assert!(trial.failures >= 4, "{}", trial.failures);
    assert_eq!(fs::read_dir(state.path().join("kv")).unwrap().count(), 0);
}

#[test]
fn kept_prefixes() {
    // With so little memory a file is written a page at a time. With much less, KV would spill.
    let faulted = sweep_kept_prefixes(256 * KIB);
    assert!(faulted[0] >= 4 * 6 && faulted[1] >= 4 * 5 && faulted[2] >= 2, "{faulted:?}");
}

#[test]
fn kept_prefixes_that_are_written_from_a_copy() {
    let faulted = sweep_kept_prefixes(GIB);
    assert!(faulted[0] >= 4 * 6 && faulted[1] == 4 * 2 && faulted[2] >= 2, "{faulted:?}");
}

fn sweep_kept_prefixes(free_bytes: u64) -> [usize; 3] {
    let (model, state) = (copy_model("qwen3_moe"), TempDir::new().unwrap());
    let keeping = |tokens| Request { keep_prefix: true, ..request(tokens, 2) };
    let mut trial = Trial::new(model.path(), state.path(), keeping(104));
    let kv = KvSettings { state_dir: Some(state.path().to_owned()), ..KvSettings::default() };
    let settings = EngineSettings { kv, ..settings(model.path()) };
    let start = || Engine::start(settings.clone()).unwrap();
    let files = || fs::read_dir(state.path().join("kv")).unwrap().map(|file| file.unwrap().path());
    ask(&start(), &keeping(70)).end.unwrap();
    let shorter = files().next().unwrap();
    let bytes = fs::read(&shorter).unwrap();

    // The request reads the shorter prefix, and writes the rest of its own.
    let faulted = sweep(|fault| {
        files().for_each(|path| fs::remove_file(path).unwrap());
        fs::write(&shorter, &bytes).unwrap();
        let engine = start();
        let ballast = leave(&engine, free_bytes);
        let struck = trial.run(&engine, fault);
        drop(ballast);
        stop_and_audit(engine);
        assert!(files().all(|path| path.extension().unwrap() == "prefix"), "after {fault:?}");
        let cached = trial.assert_works(&start(), fault).cached_tokens;
        assert!(cached > 70, "{cached} after {fault:?}");
        struck
    });
    assert_eq!(trial.failures, 0, "a kept prefix is only ever a shortcut");
    faulted
}
