//! NVIDIA's driver API, loaded at run time, as owned handles and errors that never panic.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::result::{self, DriverError, ctx, device, event, module, primary_ctx, stream};
use cudarc::driver::sys::{self, CUdevice_attribute, CUevent_flags, CUevent_wait_flags, CUresult};

use queuellm_base::error::{Error, failed};

/// CUDA 11.0, which reads the embedded PTX and has every function that is called here.
const OLDEST_DRIVER: i32 = 11_000;

/// Waking takes a thread longer than a layer's kernels do, so it polls for this long before it sleeps.
const POLLING: Duration = Duration::from_micros(300);

/// An address on the device.
pub type Address = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Refusal {
    call: &'static str,
    cause: DriverError,
}

type Result<T> = std::result::Result<T, Refusal>;

impl Refusal {
    pub fn is_out_of_memory(self) -> bool {
        self.cause.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = self.cause.error_string().unwrap_or(c"unknown error").to_string_lossy();
        write!(f, "{text} (CUDA error {}, from {})", self.cause.0 as u32, self.call)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        failed!("the GPU failed: {refusal}")
    }
}

/// Calls the driver, with a context made current on this thread if one is given. `sys` is for the
/// calls that cudarc's `result` layer lacks.
macro_rules! call {
    (sys::$name:ident $arguments:tt) => {
        sys::$name $arguments.result().map_err(|cause| Refusal { call: stringify!($name), cause })
    };
    ($module:ident::$name:ident $arguments:tt) => {
        $module::$name $arguments
            .map_err(|cause| Refusal { call: stringify!($module::$name), cause })
    };
    ($context:expr, $($call:tt)+) => {
        call!(ctx::set_current($context.handle.0)).and_then(|()| call!($($call)+))
    };
}

struct Handle<T>(*mut T);
// SAFETY: the driver's handles are opaque, and any thread may pass them to it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// The first GPU that `CUDA_VISIBLE_DEVICES` leaves.
pub struct Context {
    handle: Handle<sys::CUctx_st>,
    device: sys::CUdevice,
    pub name: String,
    /// Such as 86, for compute capability 8.6.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have: 64 KiB or more.
    pub shared_bytes: usize,
    /// Its memory is the host's, as on a DGX Spark or a Jetson.
    pub is_integrated: bool,
    pub driver_version: i32,
}

impl Context {
    /// Why there is plainly no GPU, which it finds out without starting one.
    pub fn absence() -> Option<&'static str> {
        if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|devices| devices.is_empty()) {
            return Some("CUDA_VISIBLE_DEVICES is empty");
        }
        // SAFETY: it loads the system's own driver library.
        let is_installed = unsafe { sys::is_culib_present() };
        (!is_installed).then_some("NVIDIA's driver (libcuda.so.1) is not installed")
    }

    /// The error says why there is no GPU to use.
    pub fn open() -> std::result::Result<Arc<Self>, String> {
        // Without the library, any call would panic.
        if let Some(absence) = Self::absence() {
            return Err(absence.into());
        }
        let mut version = 0;
        // SAFETY: the pointer is to a live local.
        unsafe {
            call!(result::init()).and_then(|()| call!(sys::cuDriverGetVersion(&mut version)))
        }
        .map_err(|refusal| refusal.to_string())?;
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(format!("NVIDIA's driver is for CUDA {major}.{minor}, and 11.0 is needed"));
        }
        Self::retain(version).map(Arc::new).map_err(|refusal| refusal.to_string())
    }

    fn retain(driver_version: i32) -> Result<Self> {
        use CUdevice_attribute::*;
        let device = call!(device::get(0))?;
        let name = call!(device::get_name(device))?;
        // SAFETY: the driver gave the device.
        unsafe {
            let attribute =
                |which| call!(device::get_attribute(device, which)).map(|value| value as u32);
            let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
            let shared_bytes =
                attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
            let is_integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
            let handle = Handle(call!(primary_ctx::retain(device))?);
            Ok(Self {
                handle,
                device,
                name,
                capability,
                multiprocessors,
                shared_bytes,
                is_integrated,
                driver_version,
            })
        }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        // SAFETY: the context is alive.
        unsafe { call!(self, result::mem_get_info()) }.map(|(free, _)| free as u64)
    }

    pub fn allocate(&self, len: usize) -> Result<Address> {
        // SAFETY: the host never follows a device address.
        unsafe { call!(self, result::malloc_sync(len)) }
    }

    /// No queued work may still use the memory.
    pub fn free(&self, address: Address) {
        // SAFETY: the host never follows a device address.
        let _ = unsafe { call!(self, result::free_sync(address)) };
    }

    /// Locks pages in memory, so that the device can copy them while the host goes on.
    ///
    /// # Safety
    /// They must stay mapped until [`Context::unlock`].
    pub unsafe fn lock(&self, bytes: &mut [u8]) -> Result<()> {
        let (start, flags) = (bytes.as_mut_ptr().cast(), sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the caller's promise.
        unsafe { call!(self, sys::cuMemHostRegister_v2(start, bytes.len(), flags)) }
    }

    pub fn unlock(&self, bytes: &mut [u8]) {
        // SAFETY: the driver only looks the address up.
        let _ = unsafe { call!(self, sys::cuMemHostUnregister(bytes.as_mut_ptr().cast())) };
    }

    /// Where a kernel finds locked host memory.
    pub fn address_of(&self, locked: &[u8]) -> Result<Address> {
        let (mut address, start) = (0, locked.as_ptr().cast_mut().cast());
        // SAFETY: the driver only looks the address up.
        unsafe { call!(self, sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0)) }?;
        Ok(address)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every handle of the context holds it alive.
        let _ = unsafe { call!(primary_ctx::release(self.device)) };
    }
}

pub struct Module {
    context: Arc<Context>,
    handle: Handle<sys::CUmod_st>,
}

/// It must not outlive its [`Module`].
pub struct Function(Handle<sys::CUfunc_st>);

impl Module {
    /// The driver compiles the PTX for its GPU, and keeps the result on disk for the next time.
    pub fn load(context: &Arc<Context>, ptx: &str) -> Result<Self> {
        let ptx = CString::new(ptx).unwrap_or_default();
        // SAFETY: the text ends in a zero, and is not used after the call.
        let handle = unsafe { call!(context, module::load_data(ptx.as_ptr().cast())) }?;
        Ok(Self { context: Arc::clone(context), handle: Handle(handle) })
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the module is loaded.
        let handle = unsafe { call!(self.context, module::get_function(self.handle.0, name)) }?;
        // A launch gets more than 48 KiB only if its function has asked.
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = self.context.shared_bytes as i32;
        // SAFETY: the driver gave the handle.
        unsafe { call!(self.context, sys::cuFuncSetAttribute(handle, limit, bytes)) }?;
        Ok(Function(Handle(handle)))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let _ = unsafe { call!(self.context, module::unload(self.handle.0)) };
    }
}

/// The shape of a launch.
#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// Work that the device does in order.
pub struct Stream {
    context: Arc<Context>,
    handle: Handle<sys::CUstream_st>,
    end: Event,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let end = Event::new(context)?;
        // SAFETY: the context is alive.
        let handle = unsafe { call!(context, stream::create(stream::StreamKind::NonBlocking)) }?;
        Ok(Self { context: Arc::clone(context), handle: Handle(handle), end })
    }

    pub fn multiprocessors(&self) -> usize {
        self.context.multiprocessors
    }

    /// # Safety
    /// `A` must be the struct that the kernel takes, and the function's module must be loaded.
    pub unsafe fn launch<A>(&self, function: &Function, grid: Grid, arguments: &A) -> Result<()> {
        // A size that does not fit becomes one that the driver refuses.
        let size = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let (blocks, threads) = (grid.blocks.map(size).into(), (size(grid.threads), 1, 1));
        let (shared, stream) = (size(grid.shared_bytes), self.handle.0);
        let mut all = [std::ptr::from_ref(arguments).cast_mut().cast::<c_void>()];
        let (function, all) = (function.0.0, &mut all);
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            call!(
                self.context,
                result::launch_kernel(function, blocks, threads, shared, stream, all)
            )
        }
    }

    /// # Safety
    /// The bytes must live, unchanged, until the stream has passed this point.
    pub unsafe fn copy_in(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context, result::memcpy_htod_async(to, from, self.handle.0)) }
    }

    /// Copies to the device after all queued work, and waits for that.
    pub fn write(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the bytes are borrowed until the stream is empty.
        unsafe { self.copy_in(from, to) }.and(self.finish())
    }

    /// Copies from the device after all queued work, and waits for that.
    pub fn read(&self, from: Address, to: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed until the stream is empty.
        unsafe { call!(self.context, result::memcpy_dtoh_async(to, from, self.handle.0)) }
            .and(self.finish())
    }

    /// Makes the event stand for all that is queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(self.context, event::record(event.handle.0, self.handle.0)) }
    }

    /// Holds later work back until what the event stands for now is done.
    pub fn follow(&self, event: &Event) -> Result<()> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are alive.
        unsafe { call!(self.context, stream::wait_event(self.handle.0, event.handle.0, flags)) }
    }

    /// The driver's own call for this would keep a core busy for as long as it waits.
    pub fn finish(&self) -> Result<()> {
        self.record(&self.end)?;
        let started = Instant::now();
        while started.elapsed() < POLLING && !self.end.has_passed() {
            std::hint::spin_loop();
        }
        self.end.wait()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let _ = unsafe { call!(self.context, stream::destroy(self.handle.0)) };
    }
}

/// A point in a stream. A thread that waits for one sleeps, since a run may wait for days in all.
pub struct Event {
    context: Arc<Context>,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<Context>, flags: CUevent_flags) -> Result<Self> {
        let mut handle = null_mut();
        // `event::create` takes only one flag.
        let flags = flags as u32 | CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(context, sys::cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { context: Arc::clone(context), handle: Handle(handle) })
    }

    fn has_passed(&self) -> bool {
        // SAFETY: the handle is alive.
        unsafe { call!(self.context, sys::cuEventQuery(self.handle.0)) }.is_ok()
    }

    /// Returns at once if the event was never recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { call!(self.context, event::synchronize(self.handle.0)) }
    }

    /// Both events must be timed, and passed.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both handles are alive.
        let millis = unsafe { call!(self.context, event::elapsed(start.handle.0, self.handle.0)) }?;
        Ok(Duration::try_from_secs_f32(millis / 1000.0).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. The driver lets queued work keep what it needs.
        let _ = unsafe { call!(self.context, event::destroy(self.handle.0)) };
    }
}
