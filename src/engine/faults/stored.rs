//! A slow state directory delays only the request that keeps its prompt there.

use super::*;
use queuellm_base::disk::faults::FaultyDisk;

#[test]
fn passes_go_on_while_a_prefix_is_being_written() {
    let (model, state) = (copy_model("qwen3_moe"), TempDir::new().unwrap());
    let kv = KvSettings { state_dir: Some(state.path().to_owned()), ..KvSettings::default() };
    let settings = EngineSettings { kv, ..settings(model.path()) };
    let (keeping, other) = (Request { keep_prefix: true, ..request(104, 0) }, request(3, 5));
    let kept = || {
        let files = fs::read_dir(state.path().join("kv")).unwrap().map(|it| it.unwrap().path());
        files.filter(|path| path.extension().unwrap() == "prefix").count()
    };
    let (engine, disk) =
        (Engine::start(settings.clone()).unwrap(), FaultyDisk::under(state.path()));

    let hanging = disk.hang();
    // One request runs at a time, so the first has ended before the second begins.
    let keeper = engine.submit(keeping.clone()).unwrap();
    assert_eq!(ask(&engine, &other).bits, expected(model.path(), &other));
    assert!(keeper.wait(Duration::ZERO).is_none() && kept() == 0);
    drop(hanging);
    read(keeper).end.unwrap();
    assert_eq!(kept(), 1);
    assert_eq!(ask(&Engine::start(settings).unwrap(), &keeping).end.unwrap().cached_tokens, 103);
}
