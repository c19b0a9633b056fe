//! What the engine says of itself while its disk is away, and afterwards.

use super::*;
use crate::monitor::STALL_SECONDS;
use queuellm_base::disk::faults::{Fault, FaultyDisk};

#[test]
fn a_lasting_error_is_a_fault_until_the_disk_is_back() {
    let (model, request) = (copy_model("qwen3_moe"), request(3, 4));
    let expected = expected(model.path(), &request);
    let engine = Engine::start(settings(model.path())).unwrap();
    let disk = FaultyDisk::under(model.path());
    disk.arm(Fault::UNREADABLE);
    let Err(Failure::Storage(cause)) = ask(&engine, &request).end else { panic!("no such error") };
    engine.shared.files.probe();
    for text in [cause, engine.status().fault.unwrap()] {
        let place = format!("{} at offset ", model.path().join("model.safetensors").display());
        assert!(text.contains(&place) && text.contains("os error 5"), "{text}");
    }

    disk.heal();
    // A balancer sends nothing to a server that is unhealthy, so no request may be needed.
    eventually("the engine is healthy", || engine.status().fault.is_none());
    assert_eq!(ask(&engine, &request).bits, expected);
}

#[test]
fn a_stalled_read_is_a_fault_and_fails_nothing() {
    let (model, request) = (copy_model("qwen3_moe"), request(3, 4));
    let expected = expected(model.path(), &request);
    let engine = Engine::start(settings(model.path())).unwrap();
    let disk = FaultyDisk::under(model.path());
    let hung = disk.hang();
    let handle = engine.submit(request).unwrap();
    let stall = format!("a read of {}", model.path().display());
    eventually("the stall shows", || {
        (0..STALL_SECONDS).for_each(|_| engine.shared.monitor.beat());
        engine.status().fault.is_some_and(|fault| fault.starts_with(&stall))
    });

    drop(hung);
    assert_eq!(read(handle).bits, expected);
    eventually("the stall is over", || engine.status().fault.is_none());
}
