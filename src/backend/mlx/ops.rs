//! Array operations with sizes as `usize`, and those of MLX's that mlx-rs does not wrap.
#![allow(unsafe_code, reason = "calls MLX's C library")]

use std::ffi::c_int;
use std::ops::Range;

use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{mlx_array, mlx_stream};

use crate::mlx::error::Result;
use queuellm_base::error::failed;

type Binary = unsafe extern "C" fn(*mut mlx_array, mlx_array, mlx_array, mlx_stream) -> c_int;

/// Owns what `call` puts in the empty handle that it is given.
fn made_by(name: &str, call: impl FnOnce(&mut mlx_array, mlx_stream) -> c_int) -> Result<Array> {
    // SAFETY: it takes nothing, and makes an empty handle.
    let mut handle = unsafe { mlx_sys::mlx_array_new() };
    let status = call(&mut handle, Stream::thread_local_or_default().as_ptr());
    // SAFETY: nothing else owns the handle, and an empty one may be freed too.
    let array = unsafe { Array::from_ptr(handle) };
    if status == 0 { Ok(array) } else { Err(failed!("MLX failed in {name}").into()) }
}

pub fn dims(sizes: &[usize]) -> Vec<i32> {
    sizes.iter().map(|&size| i32::try_from(size).expect("a dimension is under 2^31")).collect()
}

pub fn runs(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |first| first..all.end.min(first + len))
}

/// Zeros that take no memory.
pub fn zeros(shape: &[usize], dtype: Dtype) -> Result<Array> {
    Ok(mlx_rs::ops::broadcast_to(Array::from_int(0).as_dtype(dtype)?, &dims(shape))?)
}

pub fn join(parts: &[impl AsRef<Array>], axis: usize) -> Result<Array> {
    Ok(mlx_rs::ops::concatenate(parts, axis as i32)?)
}

fn indices(places: &[usize]) -> Array {
    Array::from_slice(&dims(places), &dims(&[places.len()]))
}

/// An array that is ready once all of `work` is, and that holds none of their memory.
pub fn marker_after(work: &[Array]) -> Result<Array> {
    let (scalar, work) = (Array::from_int(0), Vec::from_iter(work.iter().map(Array::as_ptr)));
    // SAFETY: the handles are live, and each vector is freed once.
    made_by("depends", |out, _| unsafe {
        let inputs = mlx_sys::mlx_vector_array_new_value(scalar.as_ptr());
        let work = mlx_sys::mlx_vector_array_new_data(work.as_ptr(), work.len());
        let mut outputs = mlx_sys::mlx_vector_array_new();
        let status = mlx_sys::mlx_depends(&mut outputs, inputs, work)
            | mlx_sys::mlx_vector_array_get(out, outputs, 0);
        for vector in [inputs, work, outputs] {
            mlx_sys::mlx_vector_array_free(vector);
        }
        status
    })
}

pub trait Ops: AsRef<Array> {
    fn sizes(&self) -> Vec<usize> {
        self.as_ref().shape().iter().map(|&size| size as usize).collect()
    }

    fn shaped(&self, shape: &[usize]) -> Result<Array> {
        Ok(self.as_ref().reshape(&dims(shape))?)
    }

    fn floats(&self) -> Result<Array> {
        Ok(self.as_ref().as_dtype(Dtype::Float32)?)
    }

    /// A view of a part of one axis.
    fn cut(&self, axis: usize, part: Range<usize>) -> Result<Array> {
        let (array, mut end) = (self.as_ref(), self.sizes());
        let mut start = vec![0; end.len()];
        if end.get(axis).is_none_or(|&size| part.end > size) {
            return Err(failed!("MLX has no {part:?} along axis {axis} of {end:?}").into());
        }
        (start[axis], end[axis]) = (part.start, part.end);
        let (n, steps, start, end) = (end.len(), vec![1; end.len()], dims(&start), dims(&end));
        let [start, end, steps] = [&start, &end, &steps].map(|list| list.as_ptr());
        // SAFETY: the handles are live, and each list has `n` numbers.
        made_by("slice", |out, stream| unsafe {
            mlx_sys::mlx_slice(out, array.as_ptr(), start, n, end, n, steps, n, stream)
        })
    }

    /// The array, with `part` in place of what it had from `corner` on.
    fn paste(&self, corner: &[usize], part: &Array) -> Result<Array> {
        let end: Vec<_> = corner.iter().zip(part.sizes()).map(|(at, size)| at + size).collect();
        let (n, steps, start, end) = (end.len(), vec![1; end.len()], dims(corner), dims(&end));
        let [start, end, steps] = [&start, &end, &steps].map(|list| list.as_ptr());
        let (array, part) = (self.as_ref().as_ptr(), part.as_ptr());
        // SAFETY: the handles are live, and each list has at least `n` numbers.
        made_by("slice_update", |out, stream| unsafe {
            mlx_sys::mlx_slice_update(out, array, part, start, n, end, n, steps, n, stream)
        })
    }

    /// The array, with zeros at the end of one axis to make it `len` long.
    fn padded(&self, axis: usize, len: usize) -> Result<Array> {
        let (array, mut rest) = (self.as_ref(), self.sizes());
        match rest.get_mut(axis) {
            Some(size) if *size < len => *size = len - *size,
            _ => return Ok(array.clone()),
        }
        join(&[array, &zeros(&rest, array.dtype())?], axis)
    }

    /// Some of the rows, in this order.
    fn pick(&self, rows: &[usize]) -> Result<Array> {
        Ok(self.as_ref().take_axis(indices(rows), 0)?)
    }

    /// Some of the columns, in this order.
    fn pick_columns(&self, columns: &[usize]) -> Result<Array> {
        Ok(self.as_ref().take_axis(indices(columns), 1)?)
    }

    /// The table's entry for each index.
    fn looked_up<'a, T>(&self, table: &'a [T]) -> Result<Array>
    where
        &'a [T]: Into<Array>,
    {
        Ok(table.into().take(self.as_ref())?)
    }

    /// A matrix with `values` in these distinct rows. It is never a view of `values`.
    fn put(&self, rows: &[usize], values: &Array) -> Result<Array> {
        let updates = values.expand_dims(1)?;
        Ok(mlx_rs::ops::indexing::scatter_single(self.as_ref(), indices(rows), updates, 0)?)
    }

    fn and(&self, mask: u32) -> Result<Array> {
        bitwise(mlx_sys::mlx_bitwise_and, self.as_ref(), &numbers(&[mask], self.as_ref())?)
    }

    fn xor(&self, bits: u32) -> Result<Array> {
        bitwise(mlx_sys::mlx_bitwise_xor, self.as_ref(), &numbers(&[bits], self.as_ref())?)
    }

    fn or(&self, other: &Array) -> Result<Array> {
        bitwise(mlx_sys::mlx_bitwise_or, self.as_ref(), other)
    }

    /// Each place along the last axis shifted down by a count of its own.
    fn each_shifted_down(&self, counts: &[u32]) -> Result<Array> {
        bitwise(mlx_sys::mlx_right_shift, self.as_ref(), &numbers(counts, self.as_ref())?)
    }

    /// Each row of the last axis shifted down by each count in turn.
    fn shifted_down(&self, counts: &[u32]) -> Result<Array> {
        let counts = numbers(counts, self.as_ref())?.shaped(&[counts.len(), 1])?;
        bitwise(mlx_sys::mlx_right_shift, &self.as_ref().expand_dims(-2)?, &counts)
    }

    /// `self << count | low`.
    fn above(&self, count: u32, low: &Array) -> Result<Array> {
        let count = numbers(&[count], self.as_ref())?;
        let high = bitwise(mlx_sys::mlx_left_shift, self.as_ref(), &count)?;
        bitwise(mlx_sys::mlx_bitwise_or, &high, low)
    }
}

impl Ops for Array {}

/// In the type of `like`, which keeps their low bits, so that no operand is widened.
fn numbers(values: &[u32], like: &Array) -> Result<Array> {
    let shape = dims(&[values.len()]);
    Ok(match like.dtype() {
        Dtype::Uint8 => Array::from_iter(values.iter().map(|&value| value as u8), &shape),
        Dtype::Uint16 => Array::from_iter(values.iter().map(|&value| value as u16), &shape),
        Dtype::Uint32 => Array::from_slice(values, &shape),
        other => return Err(failed!("{other:?} has no bits to work on").into()),
    })
}

fn bitwise(operation: Binary, a: &Array, b: &Array) -> Result<Array> {
    // SAFETY: the handles are live.
    made_by("a bitwise operation", |out, stream| unsafe {
        operation(out, a.as_ptr(), b.as_ptr(), stream)
    })
}
