mod mirrors;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::*;
use queuellm_base::disk::faults::{FaultyDisk, sweep};
use queuellm_base::error::Error;
use queuellm_base::memory::{Ledger, Region};
use queuellm_formats::{Factors, Tensor, WeightType};

const BAND: usize = 16 << 10;
const BANDS: usize = 40;
/// Tensors are not aligned in real files, and neither is a file's end.
const HEADER: usize = 1234;
/// Two mixtures follow the dense bands in the file. An expert is three matrices.
const EXPERTS: usize = 8;
const MATRIX: usize = BAND / 2;

/// A buffer that keeps a count of the bytes that are allocated.
struct Counted(Region, Arc<AtomicU64>);

impl std::ops::Deref for Counted {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::ops::DerefMut for Counted {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len() as u64, SeqCst);
    }
}

struct Rig {
    streamer: Arc<Streamer<Counted>>,
    ledger: Arc<Ledger>,
    content: Vec<u8>,
    file: tempfile::NamedTempFile,
    mirror: Option<tempfile::NamedTempFile>,
    files: Arc<WeightFiles>,
    allocated: Arc<AtomicU64>,
    reserved_bytes: u64,
}

impl Rig {
    fn new(spare: u64, io: IoChoice, read_ahead: Option<u64>) -> Self {
        Self::with_mixtures(0, spare, io, read_ahead)
    }

    fn with_mixtures(mixtures: usize, spare: u64, io: IoChoice, read_ahead: Option<u64>) -> Self {
        Self::with_mirror(None, mixtures, spare, io, read_ahead)
    }

    /// `mirror` is the cap on each of two copies.
    fn with_mirror(
        mirror: Option<[u64; 2]>,
        mixtures: usize,
        spare: u64,
        io: IoChoice,
        read_ahead: Option<u64>,
    ) -> Self {
        let byte = |at: usize| (at.wrapping_mul(2_654_435_761) >> 13) as u8;
        let content: Vec<_> =
            (0..HEADER + BANDS * BAND + mixtures * EXPERTS * 3 * MATRIX).map(byte).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &content).unwrap();
        let mut plan = ReadPlan::new(BAND);
        let (offset, ty) = (HEADER as u64, WeightType::F32);
        plan.add(Tensor {
            file: 0,
            offset,
            ty,
            rows: BANDS * 64,
            cols: BAND / 256,
            factors: Factors::default(),
        });
        for _ in 0..mixtures {
            let experts = (0..EXPERTS).map(|_| {
                for _ in 0..3 {
                    let (offset, factors) = (offset + plan.total_bytes(), Factors::default());
                    plan.add_table(Tensor {
                        file: 0,
                        offset,
                        ty,
                        rows: 8,
                        cols: MATRIX / 32,
                        factors,
                    });
                }
                plan.bands.len() - 3..plan.bands.len()
            });
            let experts = experts.collect();
            plan.mixtures.push(Mixture { experts, used: 2 });
        }
        let (caps, mirror) = (mirror, mirror.map(|_| tempfile::NamedTempFile::new().unwrap()));
        mirror.iter().for_each(|mirror| std::fs::write(mirror, &content).unwrap());
        let copies = [&file].into_iter().chain(&mirror).enumerate().map(|(index, file)| {
            let cap = caps.map(|caps| Arc::new(throttle::Throttle::new(caps[index])));
            copies::ModelCopy::open(&[file.path().into()], io, cap).unwrap()
        });
        let files = Arc::new(WeightFiles::new(copies.collect()));
        let (ledger, allocated) = (Ledger::new(spare), Arc::new(AtomicU64::new(0)));
        let count = Arc::clone(&allocated);
        let allocator = Box::new(move |len| {
            count.fetch_add(len as u64, SeqCst);
            Ok(Counted(Region::new(len)?, Arc::clone(&count)))
        });
        let settings = StreamerSettings { device: None, allocator, read_ahead, checks_reads: true };
        let reserved_bytes = (weight_cache::RESERVED_RING * plan.buffer_len()) as u64
            + experts::Footprints::of(&plan).reserved;
        let streamer = Streamer::start(plan, files.clone(), ledger.clone(), settings).unwrap();
        Self { streamer, ledger, content, file, mirror, files, allocated, reserved_bytes }
    }

    /// Checks the bytes of each band, and returns how many bands had to be read.
    fn pass(&self, bands: Range<usize>) -> Result<usize> {
        for band in bands {
            self.streamer.visit(band, &mut |buffer, start| {
                assert!(buffer[start..][..BAND] == self.content[HEADER + band * BAND..][..BAND]);
                Ok(())
            })?;
        }
        Ok(self.streamer.take_stats().read_bytes as usize / BAND)
    }

    /// Half of the dense weights and then some experts, twice. Returns how many experts had to be read.
    fn routed_pass(&self, chosen: &[usize], guessed: &[usize]) -> Result<usize> {
        let mut read_bytes = 0;
        for mixture in 0..2 {
            self.pass(mixture * BANDS / 2..(mixture + 1) * BANDS / 2)?;
            let demands: Vec<_> = chosen.iter().map(|&expert| Demand { expert, rows: 1 }).collect();
            self.streamer.request_experts(mixture, chosen.len().div_ceil(2), &demands);
            let guess = |&expert| Guess { mixture: 1 - mixture, expert, chance: 1.0 };
            self.streamer.expect_experts(&Vec::from_iter(guessed.iter().map(guess)));
            self.streamer.visit_if_loaded(BANDS / 2, &mut |buffer, start| {
                assert!(
                    buffer[start..][..BAND] == self.content[HEADER + BANDS / 2 * BAND..][..BAND]
                );
                Ok(())
            })?;
            let firsts = chosen.iter().map(|expert| 3 * (mixture * EXPERTS + expert));
            for matrix in firsts.flat_map(|first| first..first + 3) {
                let stored = &self.content[HEADER + BANDS * BAND + matrix * MATRIX..][..MATRIX];
                self.streamer.visit(BANDS + matrix, &mut |buffer, start| {
                    assert!(buffer[start..][..MATRIX] == *stored);
                    Ok(())
                })?;
            }
            read_bytes += self.streamer.take_stats().expert_bytes as usize;
        }
        Ok(read_bytes / (3 * MATRIX))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.streamer.close();
    }
}

#[test]
fn every_band_arrives_whatever_the_memory_and_mode() {
    for io in [IoChoice::Auto, IoChoice::Buffered] {
        for (spare, read_ahead) in [(0, Some(0)), (0, None), (300 << 10, None), (1 << 30, Some(0))]
        {
            let rig = Rig::new(spare, io, read_ahead);
            for bands in [0..BANDS, 0..7, 0..BANDS, 20..BANDS, 0..BANDS] {
                rig.pass(bands).unwrap();
            }
            let mut peeked = Vec::new();
            rig.streamer.peek(30, 5..5000, &mut |bytes| peeked = bytes.to_vec()).unwrap();
            assert_eq!(peeked, rig.content[HEADER + 30 * BAND..][5..5000]);
        }
    }
}

#[test]
fn resident_weights_follow_the_spare_memory_down_and_up() {
    let buffer = Region::footprint(BAND + 4096);
    let rig = Rig::new(100 * buffer, IoChoice::Auto, Some(2 * buffer));
    assert_eq!(rig.pass(0..BANDS), Ok(BANDS));
    assert_eq!(rig.pass(0..BANDS), Ok(0));

    let claim = rig.ledger.reserve(90 * buffer).unwrap();
    assert!(rig.allocated.load(SeqCst) <= 13 * buffer);
    rig.pass(0..BANDS).unwrap();
    assert_eq!(rig.pass(0..BANDS), Ok(BANDS - 10));

    drop(claim);
    rig.pass(0..BANDS).unwrap();
    rig.pass(0..BANDS).unwrap();
    assert_eq!(rig.pass(0..BANDS), Ok(0));
}

#[test]
fn claims_from_another_thread_are_honoured_in_mid_pass() {
    let buffer = Region::footprint(BAND + 4096);
    let rig = Rig::new(30 * buffer, IoChoice::Buffered, None);
    std::thread::scope(|scope| {
        let compute = scope.spawn(|| (0..50).map(|_| rig.pass(0..BANDS).unwrap()).sum::<usize>());
        for taken in (0..=30).cycle().step_by(7).take_while(|_| !compute.is_finished()) {
            let _claim = rig.ledger.reserve(taken * buffer).unwrap();
            assert!(rig.allocated.load(SeqCst) <= (33 - taken) * buffer);
        }
    });
}

#[test]
fn a_failed_read_names_the_file_and_is_tried_again() {
    let rig = Rig::new(0, IoChoice::Auto, None);
    let disk = FaultyDisk::under(rig.file.path());
    disk.spoil((30 * BAND + 9000) as u64..(30 * BAND + 9001) as u64);
    let message = rig.pass(0..BANDS).unwrap_err().to_string();
    let place = format!("{} at offset {}", rig.file.path().display(), HEADER + 30 * BAND);
    assert!(message.contains(&place) && message.contains("os error 5"), "{message}");
    disk.heal();
    rig.pass(0..BANDS).unwrap();
}

#[test]
fn experts_are_cached_only_once_the_dense_weights_are_resident() {
    let (dense, all) = (BANDS as u64 * Region::footprint(BAND + 4096), Vec::from_iter(0..EXPERTS));
    let rig = Rig::with_mixtures(2, 10 * dense, IoChoice::Auto, Some(0));
    assert_eq!(rig.routed_pass(&[1, 6], &[]), Ok(4));
    assert_eq!(rig.routed_pass(&all, &[]), Ok(2 * EXPERTS - 4));
    assert_eq!(rig.routed_pass(&all, &[]), Ok(0));
    assert!(!rig.streamer.lacks_experts(1) && rig.streamer.expert_traffic().bytes(9) == 0);

    let _claim = rig.ledger.reserve(9 * dense).unwrap();
    assert_eq!(rig.pass(0..BANDS), Ok(0));
    assert!(rig.routed_pass(&all, &[]).unwrap() >= 2 * EXPERTS - 2);
}

#[test]
fn experts_arrive_and_give_way_while_another_thread_claims() {
    let buffer = Region::footprint(BAND + 2 * 4096);
    let rig = Rig::with_mixtures(2, 70 * buffer, IoChoice::Buffered, None);
    std::thread::scope(|scope| {
        let compute = scope.spawn(|| {
            for pass in 0..40 {
                rig.routed_pass(&[pass % 3, 3 + pass % 2, 5 + pass % 3], &[4, 7, 0]).unwrap();
            }
        });
        for taken in (0..=70).cycle().step_by(14).take_while(|_| !compute.is_finished()) {
            let _claim = rig.ledger.reserve(taken * buffer).unwrap();
            assert!(rig.allocated.load(SeqCst) <= (77 - taken) * buffer);
        }
    });
}

#[test]
fn a_failed_or_abandoned_request_leaves_nothing_stuck() {
    let rig = Rig::with_mixtures(2, 0, IoChoice::Auto, None);
    let disk = FaultyDisk::under(rig.file.path());
    disk.spoil((rig.content.len() - 6 * MATRIX) as u64..u64::MAX);
    let message = rig.routed_pass(&[0, 5, 6, 7], &[7]).unwrap_err().to_string();
    assert!(message.contains("os error 5"), "{message}");
    rig.streamer.rewind();
    rig.routed_pass(&[0, 1], &[7, 6]).expect("a guess that cannot be read fails nothing");
    disk.heal();
    rig.streamer.request_experts(1, 1, &[2, 3].map(|expert| Demand { expert, rows: 1 }));
    rig.streamer.rewind();
    rig.routed_pass(&[0, 5, 6, 7], &[]).unwrap();
}

#[test]
fn every_buffer_comes_back_whichever_read_fails() {
    let rig = Rig::with_mixtures(2, 0, IoChoice::Auto, None);
    let (disk, reserved) = (FaultyDisk::under(rig.file.path()), rig.reserved_bytes);
    let pass = || {
        let outcome = rig.routed_pass(&[0, 5, 7], &[7, 2]);
        rig.streamer.rewind();
        outcome
    };
    let [reads, ..] = sweep(|fault| {
        disk.arm(fault);
        let outcome = pass();
        let struck = disk.heal();
        assert!(matches!((outcome, fault.lasts), (Ok(_), _) | (Err(Error::Storage(_)), true)));
        // A buffer that was lost would starve this pass, or be made again.
        pass().unwrap();
        assert!(rig.allocated.load(SeqCst) <= reserved);
        struck
    });
    assert!(reads >= 4 * BANDS, "{reads}");
    let allocated = Arc::clone(&rig.allocated);
    drop(rig);
    while allocated.load(SeqCst) > 0 {
        std::thread::yield_now();
    }
}

#[test]
fn bands_cover_a_matrix_within_their_limit() {
    for (rows, cols) in [(1, 256), (1000, 256), (49_153, 2048), (130, 53_248), (3, 1 << 23)] {
        let mut plan = ReadPlan::new(4 << 20);
        let ty = WeightType::Q6_K;
        plan.add(Tensor { file: 0, offset: 10, ty, rows, cols, factors: Factors::default() });
        assert_eq!(plan.total_bytes(), (rows * ty.row_bytes(cols)) as u64);
        assert!(plan.bands.iter().all(|band| band.bytes() <= ty.row_bytes(cols).max(4 << 20)));
        let last = plan.bands[plan.bands.len() - 1];
        assert_eq!(last.locate(last.span()..last.span()).offset, 10 + plan.total_bytes());
    }
}
