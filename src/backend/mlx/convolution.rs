//! The dilated convolution, a token at a time, so that every token goes through arrays of the same shapes.

use mlx_rs::Dtype;
use mlx_rs::ops::sigmoid;

use super::Mlx;
use super::error::Result;
use super::ops::{Ops, join, zeros};
use super::queue::Queue;
use super::rows::Rows;
use crate::{ConvolutionShape, PAGE_SLOTS, Recurrence};

/// How many arrays of a window's size a token makes.
const ARRAYS: usize = 4;

pub fn convolve(
    queue: &mut Queue,
    shape: ConvolutionShape,
    weights: &Rows,
    sequences: &mut [Recurrence<'_, Mlx>],
    out: Option<(usize, &mut Rows)>,
) -> Result<()> {
    let (ConvolutionShape { channels, taps, dilation }, reach) = (shape, shape.reach());
    let weights = weights.values.shaped(&[taps, channels])?;
    let seen = Vec::from_iter((0..taps).map(|tap| tap * dilation));
    let (mut rows, mut outputs) = (Vec::new(), Vec::new());
    for Recurrence { state: page, walks } in sequences {
        // A page is an array of 16-bit numbers.
        let page_len = page.0.size() / 2;
        for walk in walks {
            let mut history = match walk.is_first {
                true => zeros(&[reach, channels], Dtype::Float32)?,
                false => {
                    let values = page.0.view_dtype(Dtype::Float32)?.shaped(&[page_len])?;
                    values.cut(0, 0..shape.state_len())?.shaped(&[reach, channels])?
                }
            };
            for step in &walk.steps {
                queue.reserve(ARRAYS * 4 * (reach + 1) * channels)?;
                let input = step.input.values.cut(0, step.row..step.row + 1)?;
                let window = queue.compute(join(&[&history, &input], 0)?);
                if let Some(row) = step.output {
                    let sums = window.pick(&seen)?.multiply(&weights)?.sum_axis(0, true)?;
                    rows.push(row);
                    outputs.push(queue.compute(sigmoid(&sums)?.multiply(&sums)?));
                }
                history = window.cut(0, 1..reach + 1)?;
            }
            if walk.is_committed {
                queue.reserve(2 * 4 * page_len)?;
                let values = history.shaped(&[shape.state_len()])?.padded(0, page_len)?;
                let values = values.shaped(&[PAGE_SLOTS, page_len / PAGE_SLOTS])?.contiguous()?;
                page.0 = queue.compute(values.view_dtype(Dtype::Uint16)?);
            }
        }
    }
    let Some((count, out)) = out else { return Ok(()) };
    out.begin(queue, [count, channels], 2)?;
    if rows.is_empty() {
        return Ok(());
    }
    out.set(queue, out.values.put(&rows, &join(&outputs, 0)?)?)
}
