//! How fast the disk is, and how much it and compute slow each other. They share memory and, on a
//! small or virtual machine, cores.

use std::time::Duration;

use super::trial::Bench;
use crate::EngineSettings;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_io::DiskBenchmark;
use queuellm_io::StreamerSettings;

const READING: Duration = Duration::from_millis(1000);
const COMPUTING: Duration = Duration::from_millis(400);
const BOTH: Duration = Duration::from_millis(1000);

#[derive(Clone, Copy)]
pub struct Contention {
    /// Bytes a second with no compute, within any cap.
    pub read_rate: f64,
    /// The share of its speed that each keeps while the other is at work.
    reading: f64,
    computing: f64,
}

impl Contention {
    pub fn measure<B: Backend>(
        backend: &B,
        settings: &EngineSettings,
        disk: &DiskBenchmark,
        bench: &mut Bench<B>,
    ) -> Result<Self> {
        let streaming = || StreamerSettings { device: None, ..settings.streaming(backend) };
        let cap = settings.total_read_cap().map_or(f64::INFINITY, |cap| cap as f64);
        if disk.is_small() {
            let (rate, ()) = disk.read_while(streaming(), || ())?;
            return Ok(Self { read_rate: rate.min(cap), reading: 1.0, computing: 1.0 });
        }
        let (idle_rate, ()) = disk.read_while(streaming(), || std::thread::sleep(READING))?;
        let alone = bench.work_for(COMPUTING)?;
        let (busy_rate, beside) = disk.read_while(streaming(), || bench.work_for(BOTH))?;
        let (read_rate, lost) = (idle_rate.min(cap), (1.0 - alone / beside?).max(0.0));
        Ok(Self {
            read_rate,
            reading: (busy_rate / read_rate).min(1.0),
            // A capped disk takes less from compute.
            computing: 1.0 - lost * (cap / busy_rate).min(1.0),
        })
    }

    /// What so many seconds of compute and of reading become side by side: both are slowed until
    /// one of them ends.
    pub fn stretch(self, compute: f64, read: f64) -> (f64, f64) {
        let shared = (compute / self.computing).min(read / self.reading);
        (compute + shared * (1.0 - self.computing), read + shared * (1.0 - self.reading))
    }
}

#[test]
fn the_longer_one_has_the_machine_to_itself_in_the_end() {
    let contention = Contention { read_rate: 1.0, reading: 0.75, computing: 0.5 };
    assert_eq!(contention.stretch(1.0, 10.0), (2.0, 10.5));
    assert_eq!(contention.stretch(10.0, 3.0), (12.0, 4.0));
    assert_eq!(contention.stretch(1.0, 0.0), (1.0, 0.0));
}
