//! What a download tells stderr: a bar on a terminal, and elsewhere a line now and then.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::{environment, say};
use queuellm_base::memory::Bytes;

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    /// The bytes of the files that are complete.
    finished: u64,
    /// Not set if progress is not to be shown.
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new(total: u64) -> Self {
        let layout =
            "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}";
        let style = ProgressStyle::with_template(layout).expect("the layout is valid");
        let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
        let is_shown = !environment::is_on("HF_HUB_DISABLE_PROGRESS_BARS");
        if !is_shown {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        Self { bar, finished: 0, last_line: is_shown.then(Instant::now) }
    }

    pub fn start_file(&mut self, path: &str) {
        self.bar.set_message(path.to_owned());
    }

    /// The current file has this many bytes so far.
    pub fn reach(&mut self, bytes: u64) {
        self.bar.set_position(self.finished.saturating_add(bytes));
        if self.bar.is_hidden()
            && self.last_line.is_some_and(|last| last.elapsed() >= LINE_INTERVAL)
        {
            self.last_line = Some(Instant::now());
            let (done, total) = (self.bar.position(), self.bar.length().unwrap_or(0));
            say(format_args!("{} of {} ({})", Bytes(done), Bytes(total), self.bar.message()));
        }
    }

    pub fn finish_file(&mut self, size: u64) {
        self.finished = self.finished.saturating_add(size);
    }

    pub fn note(&self, line: impl Display) {
        self.bar.suspend(|| say(line));
    }
}
