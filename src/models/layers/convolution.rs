//! A dilated convolution over a sequence's tokens, followed by SiLU.
//!
//! Its earlier inputs are recurrent state. A model's pages of state are all of one size, so it takes as
//! many of them as it needs, each for a share of the channels.

use super::StoredRecurrence;
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, Pass, Recurrence};
use queuellm_backend::{ConvolutionShape, DeltaShape, HeadPart};
use queuellm_base::error::Result;
use queuellm_formats::Fields;

pub struct Convolution {
    shares: Vec<(HeadPart, Recurrence)>,
}

/// The most channels that one page has room for, and whose inputs fit the log of a draft token.
fn page_channels(shape: ConvolutionShape, page: DeltaShape) -> usize {
    (page.key_dim * page.output_width() / shape.reach()).min(page.input_width())
}

impl Convolution {
    const MOST_PAGES: usize = 64;

    /// Refuses a shape that the backends do not have. `fields` gave it.
    pub fn check(fields: &Fields, shape: ConvolutionShape, page: DeltaShape) -> Result<()> {
        let (reach, most) = (shape.reach(), ConvolutionShape::MOST_REACH);
        if !(1..=most).contains(&reach) {
            let what =
                format_args!("a convolution looks back {reach} tokens, but must from 1 to {most}");
            return Err(fields.problem(what));
        }
        if shape.channels > Self::MOST_PAGES * page_channels(shape, page) {
            return Err(fields.problem(format_args!(
                "a convolution's state is more than {} times that of a recurrent layer",
                Self::MOST_PAGES
            )));
        }
        Ok(())
    }

    /// `page` is the shape of the model's recurrent layers.
    pub fn load(
        loader: &mut Loader,
        name: Name,
        shape: ConvolutionShape,
        page: DeltaShape,
    ) -> Result<Self> {
        let (stride, most) = (shape.channels, page_channels(shape, page));
        let tensor = loader.squeezed(name, &[stride, shape.taps])?;
        // A channel is a row, or in MLX's folders a row for each tap.
        let rows = tensor.rows / stride;
        let shares = (0..stride).step_by(most).map(|start| {
            let len = most.min(stride - start);
            let weights = tensor.slice(start * rows..(start + len) * rows);
            let stored = StoredRecurrence::convolution(
                ConvolutionShape { channels: len, ..shape },
                weights,
                page,
            );
            (HeadPart { stride, start, len }, loader.recurrence(stored))
        });
        Ok(Self { shares: shares.collect() })
    }

    /// Replaces `x` with the result.
    pub fn forward(&self, pass: &mut dyn Pass, x: Buffer, [input, output]: [Buffer; 2]) {
        for &(share, recurrence) in &self.shares {
            pass.copy_heads(x, share, HeadPart::whole(share.len), input);
            pass.recur(recurrence, input, output);
            pass.copy_heads(output, HeadPart::whole(share.len), share, x);
        }
    }
}
