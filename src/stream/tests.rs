use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::*;
use crate::checkpoint::{Factors, Tensor, WeightType};
use crate::memory::{Ledger, Region};

const BAND: usize = 16 << 10;
const BANDS: usize = 40;
/// Tensors are not aligned in real files, and neither is a file's end.
const HEADER: usize = 1234;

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
    allocated: Arc<AtomicU64>,
}

impl Rig {
    fn new(spare: u64, io: IoChoice, read_ahead: Option<u64>) -> Self {
        let byte = |at: usize| (at.wrapping_mul(2_654_435_761) >> 13) as u8;
        let content: Vec<_> = (0..HEADER + BANDS * BAND).map(byte).collect();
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
        let files = Arc::new(WeightFiles::open(&[file.path().into()], io, None).unwrap());
        let (ledger, allocated) = (Ledger::new(spare), Arc::new(AtomicU64::new(0)));
        let count = Arc::clone(&allocated);
        let allocator = Box::new(move |len| {
            count.fetch_add(len as u64, SeqCst);
            Ok(Counted(Region::new(len)?, Arc::clone(&count)))
        });
        let settings = StreamerSettings { allocator, read_ahead };
        let streamer = Streamer::start(plan, files, ledger.clone(), settings).unwrap();
        Self { streamer, ledger, content, file, allocated }
    }

    /// Checks the bytes of each band, and returns how many bands had to be read.
    fn pass(&self, bands: Range<usize>) -> Result<usize> {
        for band in bands {
            self.streamer.visit(band, &mut |buffer, start| {
                assert!(buffer[start..][..BAND] == self.content[HEADER + band * BAND..][..BAND]);
                Ok(())
            })?;
        }
        Ok(self.streamer.take_supply().read_bytes as usize / BAND)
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
fn pins_follow_the_spare_memory_down_and_up() {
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
    rig.file.as_file().set_len((HEADER + 30 * BAND) as u64).unwrap();
    let message = rig.pass(0..BANDS).unwrap_err().to_string();
    let place = format!("{} at offset {}", rig.file.path().display(), HEADER + 30 * BAND);
    assert!(message.contains(&place) && message.contains("truncated"), "{message}");
    std::fs::write(&rig.file, &rig.content).unwrap();
    rig.pass(0..BANDS).unwrap();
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
