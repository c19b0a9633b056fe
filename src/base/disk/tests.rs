use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::faults::{Fault, FaultyDisk, Symptom, sweep};
use super::{ALIGNMENT, DiskFile, Watch, rename, sync_folder};
use crate::memory::Region;

fn create(path: &Path) -> io::Result<DiskFile> {
    DiskFile::open_with(path, File::options().read(true).write(true).create(true).truncate(true))
}

#[test]
fn a_transfer_is_whole_or_an_error_whatever_fails() {
    let folder = tempfile::tempdir().unwrap();
    let (draft, path) = (folder.path().join("draft"), folder.path().join("file"));
    let disk = FaultyDisk::under(folder.path());
    for (len, direct) in [(1001, false), (3 * ALIGNMENT, true)] {
        let mut bytes = Region::new(len).unwrap();
        bytes.iter_mut().zip(0u32..).for_each(|(byte, index)| *byte = (index % 251) as u8);
        let round_trip = || -> io::Result<Region> {
            let file = create(&draft)?;
            // Not every file system has it.
            let _ = file.set_direct(direct);
            file.write(ALIGNMENT as u64, &bytes)?;
            file.sync()?;
            rename(&draft, &path)?;
            sync_folder(folder.path())?;
            let mut back = Region::new(len).unwrap();
            file.read(ALIGNMENT as u64, &mut back).map(|()| back)
        };
        let faulted = sweep(|fault| {
            disk.arm(fault);
            let outcome = round_trip().map(|back| assert_eq!(back[..], bytes[..], "{fault:?}"));
            let struck = disk.heal();
            // A rename cannot be short.
            let is_vain = (fault.symptom, fault.after) == (Symptom::Short, 1);
            assert_eq!(outcome.is_ok(), !struck || fault.is_harmless() || is_vain, "{fault:?}");
            struck
        });
        assert_eq!(faulted, [4, 8, 4]);
    }
}

#[test]
fn a_lasting_error_and_the_end_of_the_file_are_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let file = create(&folder.path().join("file")).unwrap();
    file.write(0, b"abc").unwrap();
    let mut buffer = [0; 4];
    assert_eq!(file.read(0, &mut buffer).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    file.read_at_least(1, 2, &mut buffer).unwrap();
    assert_eq!(&buffer[..2], b"bc");

    let disk = FaultyDisk::under(folder.path());
    disk.arm(Fault::UNREADABLE);
    assert_eq!(file.read(0, &mut buffer[..3]).unwrap_err().raw_os_error(), Some(libc::EIO));
}

#[test]
fn a_stall_is_measured_in_beats_and_ends_with_its_call() {
    let folder = tempfile::tempdir().unwrap();
    let file = create(&folder.path().join("file")).unwrap();
    file.write(0, b"abc").unwrap();
    let (disk, mut watch) = (FaultyDisk::under(folder.path()), Watch::default());
    let path = file.path().to_str().unwrap();
    let stall = |watch: &Watch, beats| watch.stalls(beats).into_iter().find(|it| it.contains(path));
    std::thread::scope(|scope| {
        let _hung = disk.hang();
        scope.spawn(|| file.read(2, &mut [0]).unwrap());
        while stall(&watch, 0).is_none() {
            std::thread::yield_now();
        }
        // However long a suspension lasts, it is one beat.
        watch.beat();
        assert_eq!(stall(&watch, 2), None);
        watch.beat();
        let expected = format!("a read of {path} at offset 2 has stalled for 2 s");
        assert_eq!(stall(&watch, 2), Some(expected));
    });
    assert_eq!(stall(&watch, 0), None);
}

#[test]
fn only_a_full_sync_that_the_volume_lacks_falls_back() {
    let file = tempfile::tempfile().unwrap();
    let after = |code| super::or_fsync(&file, Err(std::io::Error::from_raw_os_error(code)));
    assert!([libc::ENOTSUP, libc::EINVAL, libc::ENOTTY].into_iter().all(|it| after(it).is_ok()));
    for code in [libc::EIO, libc::ENOSPC] {
        assert_eq!(after(code).unwrap_err().raw_os_error(), Some(code));
    }
}
