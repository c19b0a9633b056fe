//! How long a draft head's steps take.

use queuellm_backend::Backend;
use queuellm_io::Streamer;
use queuellm_models::DraftHeadBuilder;

use crate::cost_model::{Curve, memory_scan_seconds};

/// Compute is measured. Reads are forecast, since a few rows show little of how many experts more
/// rows share, and the first steps read what later ones will find in memory.
pub struct StepTimes {
    /// Against rows.
    pub layer: Curve,
    layer_reads: Curve,
    /// Against nodes.
    pub output: Curve,
    output_reads: f64,
    /// What reading all of the head's dense weights takes.
    pub dense_reads: f64,
    /// The rows of the largest step.
    most_rows: usize,
}

impl StepTimes {
    pub fn guess<B: Backend>(head: &DraftHeadBuilder<B>, most_rows: usize) -> Self {
        let [own, whole] = [&*head.plan.own, &head.model.plan].map(|it| it.touched_bytes(1));
        Self {
            layer: Curve::guess(memory_scan_seconds(own)),
            layer_reads: Curve::guess(0.0),
            output: Curve::guess(memory_scan_seconds(whole - own)),
            output_reads: 0.0,
            dense_reads: 0.0,
            most_rows,
        }
    }

    /// From the memory that is spare now, and the rate at which the target has been reading.
    pub fn forecast_reads<B: Backend>(
        &mut self,
        head: &DraftHeadBuilder<B>,
        target: &Streamer<B::Buffer>,
    ) {
        let (forecast, rate) = (target.forecast_head(&head.plan), target.read_rate());
        let seconds = |bytes: u64| if rate > 0.0 { bytes as f64 / rate } else { 0.0 };
        let rows = std::iter::successors(Some(1), |rows| Some(4 * rows));
        let rows = rows.take_while(|&rows| rows < self.most_rows).chain([self.most_rows]);
        self.layer_reads = Curve::through(rows.map(|it| (it, seconds(forecast.pass_bytes(it)))));
        self.output_reads = seconds(target.absent_output_bytes(&head.plan));
        self.dense_reads = seconds(head.plan.own.cycle_bytes());
    }

    fn layer_seconds(&self, rows: usize) -> f64 {
        self.layer.seconds(rows) + self.layer_reads.seconds(rows)
    }

    pub fn step_seconds(&self, nodes: usize) -> f64 {
        self.layer_seconds(nodes) + self.output.seconds(nodes) + self.output_reads
    }

    /// What so many rows without logits add to steps.
    pub fn catch_up_seconds(&self, rows: usize) -> f64 {
        let full_steps = (rows / self.most_rows) as f64 * self.layer_seconds(self.most_rows);
        full_steps + self.layer_seconds(rows % self.most_rows + 1) - self.layer_seconds(1)
    }
}
