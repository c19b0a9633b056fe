//! Two copies of a model, and bytes that change without an error.

use std::os::unix::fs::FileExt;
use std::path::Path;

use super::*;
use queuellm_base::disk::faults::Fault;

const FAST: u64 = 1 << 40;

fn mirrored(caps: [u64; 2]) -> Rig {
    Rig::with_mirror(Some(caps), 2, 0, IoChoice::Auto, None)
}

fn paths(rig: &Rig) -> [&Path; 2] {
    [rig.file.path(), rig.mirror.as_ref().unwrap().path()]
}

fn in_use(rig: &Rig) -> Vec<usize> {
    rig.files.copies().in_use().map(|(index, _)| index).collect()
}

/// Flips a bit of band 20 as a worn disk would, which leaves the file's date.
fn flip(path: &Path) {
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let (at, modified) = ((HEADER + 20 * BAND + 77) as u64, file.metadata().unwrap().modified());
    let mut byte = [0];
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 4], at).unwrap();
    file.set_modified(modified.unwrap()).unwrap();
}

/// Waits until the read-ahead is full, so that no read sees a file while it is being changed.
fn settle(rig: &Rig) {
    while rig.streamer.reads_under_way() > 0 {
        std::thread::yield_now();
    }
}

#[test]
fn a_read_goes_to_the_copy_that_will_finish_it_first() {
    for slow in 0..2 {
        let mut caps = [FAST; 2];
        caps[slow] = 200_000;
        let rig = mirrored(caps);
        // Each copy is tried while nothing is known of it.
        (0..2).for_each(|_| _ = rig.pass(0..BANDS).unwrap());
        settle(&rig);
        assert_eq!(rig.files.route(0, BAND).copy, 1 - slow);
        assert_eq!(in_use(&rig), [0, 1]);
    }
}

#[test]
fn a_copy_that_fails_is_dropped_and_is_tried_again_once_the_last_one_fails() {
    for broken in 0..2 {
        // The other is the slower, so the broken one is sure to be asked.
        let mut caps = [20_000_000; 2];
        caps[broken] = FAST;
        let rig = mirrored(caps);
        let disks = paths(&rig).map(FaultyDisk::under);
        disks[broken].arm(Fault::UNREADABLE);
        while in_use(&rig).len() == 2 {
            rig.routed_pass(&[0, 5, 7], &[2]).unwrap();
        }
        assert_eq!((in_use(&rig), rig.files.fault()), (vec![1 - broken], None));

        disks[1 - broken].arm(Fault::UNREADABLE);
        assert!(matches!(rig.pass(0..BANDS), Err(Error::Storage(_))));
        rig.streamer.rewind();
        settle(&rig);
        disks[broken].heal();
        rig.files.probe();
        rig.routed_pass(&[0, 5, 7], &[2]).unwrap();
        assert!(in_use(&rig).contains(&broken) && rig.files.fault().is_none());
    }
}

#[test]
fn a_copy_that_is_written_to_is_dropped() {
    let rig = mirrored([FAST; 2]);
    std::fs::write(paths(&rig)[0], "something else").unwrap();
    assert_eq!((rig.files.check_unchanged(), in_use(&rig)), (Ok(()), vec![1]));
    rig.pass(0..BANDS).unwrap();
}

#[test]
fn a_flipped_bit_never_reaches_compute() {
    let rig = Rig::new(0, IoChoice::Auto, None);
    rig.pass(0..BANDS).unwrap();
    settle(&rig);
    flip(rig.file.path());
    let message = rig.pass(0..BANDS).unwrap_err().to_string();
    let place = format!("other bytes at offset {}", HEADER + 20 * BAND);
    assert!(message.contains(&place) && message.contains("doctor --model"), "{message}");
    settle(&rig);
    flip(rig.file.path());
    rig.pass(0..BANDS).unwrap();
}

#[test]
fn a_copy_that_contradicts_itself_is_dropped_but_two_that_differ_are_an_error() {
    let (rig, checksums) = (mirrored([FAST; 2]), checksums::Checksums::new(2));
    let (offset, factors) = ((HEADER + 20 * BAND) as u64, Factors::default());
    let tensor = Tensor { file: 0, offset, ty: WeightType::F32, rows: 1, cols: 1024, factors };
    let (extents, mut buffer) = (Extents::of(tensor, 0..1), Region::new(BAND).unwrap());
    let mut read = |band, copy| {
        rig.files.read_band_from(copy, extents, &mut buffer, false).unwrap();
        checksums.check(&rig.files, (band, extents), copy, &mut buffer)?;
        Ok::<_, Error>(buffer[extents.start() + 77])
    };
    let sound = Ok(rig.content[offset as usize + 77]);
    assert!(read(0, 0) == sound && read(1, 0) == sound && read(1, 1) == sound);
    settle(&rig);
    flip(paths(&rig)[1]);
    assert!(read(0, 1).unwrap_err().to_string().contains("differ after offset"));
    assert_eq!((in_use(&rig), read(1, 1), in_use(&rig)), (vec![0, 1], sound, vec![0]));
}
