//! Turns launches into MLX's custom kernels.
//!
//! MLX's outputs are always fresh arrays, so a kernel writes to its inputs, which MLX does not know. Its
//! one output is a *token* that the next launch takes as an input. Because of that, MLX encodes the two
//! in order, with a memory barrier between them or a fence between their encoders.
#![allow(
    unsafe_code,
    reason = "calls MLX's C library, and runs kernels that write to their inputs"
)]

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::sync::Arc;

use mlx_rs::fast::{MetalKernel, MetalKernelOptions, MetalKernelOutput};
use mlx_rs::{Array, Device, Dtype, Stream};
use parking_lot::Mutex;

use super::error::Result;
use super::kernel::{Kernel, Source};
use super::launch::Launch;
use super::memory::Mapping;
use queuellm_base::error::failed;
use queuellm_base::memory::Bytes;

/// MLX passes a smaller input in the constant address space, and so with another signature.
const TOKEN_WORDS: i32 = 8;
/// A dimension has only 31 bits, so memory is an array of rows. Any page is some of these.
const ROW_BYTES: usize = 4096;

/// It belongs to one thread, as MLX's streams do.
pub struct Dispatcher<'a> {
    arrays: &'a Mutex<BTreeMap<u64, Array>>,
    most_arrays: usize,
    kernels: HashMap<Kernel, MetalKernel>,
    /// The thread's stream, and the last launch's token.
    last: Option<(Stream, Array)>,
}

fn dimension(size: usize) -> Result<i32> {
    Ok(i32::try_from(size).map_err(|_| failed!("{size} is too large for one of MLX's launches"))?)
}

pub fn compile(Source { name, inputs, header, body }: Source) -> Result<MetalKernel> {
    let inputs = Vec::from_iter(inputs.iter().map(String::as_str));
    let options = MetalKernelOptions { header, ..Default::default() };
    Ok(MetalKernel::new(&name, &inputs, &["token"], &body, options)?)
}

impl<'a> Dispatcher<'a> {
    pub fn new(arrays: &'a Mutex<BTreeMap<u64, Array>>, most_arrays: usize) -> Self {
        Self { arrays, most_arrays, kernels: HashMap::new(), last: None }
    }

    /// Has a kernel stand for other source than its own.
    #[cfg(all(test, not(target_os = "macos")))]
    pub fn substitute(&mut self, kernel: Kernel, source: Source) {
        self.kernels.insert(kernel, compile(source).unwrap());
    }

    /// Starts the launches, and returns an array that is ready when they are done.
    pub fn send(&mut self, launches: Vec<Launch>) -> Result<Array> {
        let (stream, mut token) = match self.last.take() {
            Some(last) => last,
            None => (
                Stream::try_default_on_device(&Device::try_default()?)?,
                Array::from_slice(&[0u32; TOKEN_WORDS as usize], &[TOKEN_WORDS]),
            ),
        };
        for launch in launches {
            token = mlx_rs::with_stream(&stream, || self.apply(launch, token))?;
        }
        let marker = marker_after(&token)?;
        mlx_rs::transforms::async_eval([&marker])?;
        self.last = Some((stream, token));
        Ok(marker)
    }

    /// Waits until MLX has the outcome of every command buffer.
    pub fn synchronize(&self) -> Result<()> {
        let Some((stream, _)) = &self.last else { return Ok(()) };
        // SAFETY: the stream is alive, and is this thread's.
        match unsafe { mlx_sys::mlx_synchronize(stream.as_ptr()) } {
            0 => Ok(()),
            _ => Err(failed!("MLX failed: Metal did not finish a command buffer").into()),
        }
    }

    fn apply(&mut self, launch: Launch, token: Array) -> Result<Array> {
        let Launch { kernel, buffers, groups: [x, y, z], threads, table, .. } = launch;
        let shape = [dimension(table.len())?];
        let table = Array::from_iter(table.into_iter().map(u32::cast_signed), &shape);
        if table.as_ptr().ctx.is_null() {
            return Err(failed!("MLX cannot allocate a kernel's arguments").into());
        }
        let buffers = buffers.iter().map(|it| self.array_of(it)).collect::<Result<Vec<_>>>()?;
        // The kernel never touches the buffers that it does not need.
        let unused = std::iter::repeat_n(&token, kernel.function.buffers() - buffers.len());
        let inputs = Vec::from_iter([&table, &token].into_iter().chain(&buffers).chain(unused));
        let kernel = match self.kernels.entry(kernel) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let compiled = compile(new.key().source())?;
                new.insert(compiled)
            }
        };
        let output = [MetalKernelOutput { shape: vec![TOKEN_WORDS], dtype: Dtype::Uint32 }];
        let grid = (dimension(x * threads)?, dimension(y)?, dimension(z)?);
        let group = (dimension(threads)?, 1, 1);
        // SAFETY: a kernel stays within the views that its launch declares. The inputs that it writes
        // to are our own memory, which MLX never reads or reuses, and tokens order all access to them.
        // No token is ever read.
        let tokens = unsafe { kernel.apply(&inputs, &output, grid, group, Default::default()) }?;
        Ok(tokens.into_iter().next().ok_or_else(|| failed!("MLX's kernel has no output"))?)
    }

    /// Metal allows only so many buffers. At that limit the newest memory gives up its own, since passes
    /// go through the weights in a cycle, and gets another when it is next used.
    fn array_of(&self, mapping: &Arc<Mapping>) -> Result<Array> {
        let mut arrays = self.arrays.lock();
        if let Some(array) = arrays.get(&mapping.id) {
            return Ok(array.clone());
        }
        if arrays.len() >= self.most_arrays {
            arrays.pop_last();
        }
        let array = wrap(mapping)?;
        arrays.insert(mapping.id, array.clone());
        Ok(array)
    }
}

/// An array whose bytes are the mapping's own.
fn wrap(mapping: &Arc<Mapping>) -> Result<Array> {
    unsafe extern "C" fn release(mapping: *mut c_void) {
        // SAFETY: MLX gives back the reference below once, when it has done with the pages.
        drop(unsafe { Arc::from_raw(mapping.cast::<Mapping>()) });
    }
    let shape = [dimension(mapping.len / ROW_BYTES)?, dimension(ROW_BYTES / 4)?];
    let pages = mapping.start.as_ptr();
    // SAFETY: the pages are as large as the shape, and live until `release`. Nothing else owns the
    // handle, and an empty one may be freed too.
    let (array, first) = unsafe {
        let handle = mlx_sys::mlx_array_new_data_managed_payload(
            pages.cast(),
            shape.as_ptr(),
            2,
            Dtype::Uint32.into(),
            Arc::into_raw(Arc::clone(mapping)).cast_mut().cast(),
            Some(release),
        );
        (Array::from_ptr(handle), mlx_sys::mlx_array_data_uint32(handle))
    };
    // Where Metal refuses the pages, MLX makes a copy.
    match std::ptr::eq(first.cast(), pages) {
        true => Ok(array),
        false => Err(failed!("Metal refused a buffer of {}", Bytes(mapping.len as u64)).into()),
    }
}

/// An array that is ready once the token is, and that no later launch refers to.
fn marker_after(token: &Array) -> Result<Array> {
    let scalar = Array::from_int(0);
    // SAFETY: the handles are live, each vector is freed once, and nothing else owns the new handle.
    let (marker, status) = unsafe {
        let [inputs, work] =
            [&scalar, token].map(|it| mlx_sys::mlx_vector_array_new_value(it.as_ptr()));
        let (mut outputs, mut marker) = (mlx_sys::mlx_vector_array_new(), mlx_sys::mlx_array_new());
        let status = mlx_sys::mlx_depends(&mut outputs, inputs, work)
            | mlx_sys::mlx_vector_array_get(&mut marker, outputs, 0);
        for vector in [inputs, work, outputs] {
            mlx_sys::mlx_vector_array_free(vector);
        }
        (Array::from_ptr(marker), status)
    };
    if status == 0 { Ok(marker) } else { Err(failed!("MLX failed to order two launches").into()) }
}
