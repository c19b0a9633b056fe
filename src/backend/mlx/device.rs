//! Starts MLX, and says what it computes on.
#![allow(unsafe_code, reason = "mlx-rs does not wrap MLX's facts about a device")]

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use crate::mlx::error::Result;
use queuellm_base::error::bad_input;
use queuellm_base::memory::{Bytes, MIB};

const LIBRARY: &str = "mlx.metallib";
/// MLX allocates only launches' tables and tokens, and keeps so many bytes of them for the next.
const CACHE_BYTES: usize = 1 << 20;

/// The sizes in which work is given to a device. None of them decides a bit.
#[derive(Clone, Copy)]
pub struct Tuning {
    /// So many threadgroups keep the largest GPU busy.
    pub busy_groups: usize,
    /// macOS kills a command buffer that runs for seconds, so attention is cut into launches of about so
    /// many operations. The smallest GPU should need under a third of a second for them.
    pub most_flops: usize,
    /// The gaps between slabs of KV.
    pub slack_bytes: usize,
    pub scratch_bytes: usize,
    /// Launches that are under way.
    pub window_bytes: usize,
    /// How much MLX and the driver may grow after the start.
    pub growth_bytes: usize,
}

impl Tuning {
    pub const METAL: Self = Self {
        busy_groups: 128,
        most_flops: 1 << 37,
        slack_bytes: 192 << 20,
        scratch_bytes: 16 << 20,
        window_bytes: 16 << 20,
        growth_bytes: 64 << 20,
    };
    /// Small, so that small models take every path, and so that a leak cannot hide in the allowance.
    pub const EMULATOR: Self = Self {
        busy_groups: 8,
        most_flops: 1 << 21,
        slack_bytes: 1 << 20,
        scratch_bytes: 1 << 20,
        window_bytes: 2 << 20,
        growth_bytes: 10 << 20,
    };
}

/// With the display on, macOS also kills much shorter work that delays the screen, unless its GPU driver finds
/// this variable. llama.cpp sets it for the same reason. Call it in `main`, before there is a second thread.
pub fn relax_gpu_watchdog() {
    // SAFETY: both texts end in a zero, and no other thread can be reading the environment.
    unsafe { libc::setenv(c"AGX_RELAX_CDM_CTXSTORE_TIMEOUT".as_ptr(), c"1".as_ptr(), 0) };
}

pub struct Device {
    /// Otherwise the kernels run in the emulator, behind MLX's CPU device.
    pub is_metal: bool,
    pub name: String,
    /// What decides the bits beside our own code: MLX, the GPU, and the system that compiles for it.
    pub identity: String,
    /// The most memory that Metal recommends using.
    pub working_set: Option<u64>,
    /// The most buffers that Metal allows.
    pub resource_limit: Option<u64>,
}

impl Device {
    /// An [`Error::Input`](queuellm_base::error::Error) says why this machine cannot run MLX.
    pub fn open() -> Result<Self> {
        let is_metal = cfg!(target_os = "macos");
        #[cfg(target_os = "macos")]
        configure_metal()?;
        // The first use of the allocator opens the GPU and loads the library.
        mlx_rs::memory::set_cache_limit(CACHE_BYTES).map_err(|cause| {
            let (cause, home) = (cause.what(), "~/.mlx/lib on the machine that built it");
            bad_input!("{cause}; this program needs a GPU, and beside it the {LIBRARY} from {home}")
        })?;
        let (version, facts) = (version(), Facts::of_default_device());
        let unknown = || "unknown".to_owned();
        let (name, hardware) = match is_metal {
            true => {
                let [name, kind] = [c"device_name", c"architecture"].map(|key| facts.text(key));
                let kind = kind.unwrap_or_else(unknown);
                (name.unwrap_or_else(unknown), format!("{kind}-darwin{}", system_release()))
            }
            false => ("the Metal emulator".into(), std::env::consts::ARCH.into()),
        };
        Ok(Self {
            is_metal,
            name: format!("{name} (MLX {version})"),
            identity: format!("{version}-{hardware}"),
            working_set: facts.size(c"max_recommended_working_set_size"),
            resource_limit: facts.size(c"resource_limit"),
        })
    }

    pub fn configure(&self, wires_memory: bool) -> Result<()> {
        if let Some(bytes) = self.working_set.filter(|_| wires_memory) {
            mlx_rs::memory::set_wired_limit(bytes as usize)?;
        }
        Ok(())
    }

    pub fn tuning(&self) -> Tuning {
        if self.is_metal { Tuning::METAL } else { Tuning::EMULATOR }
    }

    /// The largest budget. Near its working set, Metal has no room left for a command buffer's own needs.
    pub fn most_bytes(&self) -> u64 {
        self.working_set.map_or(u64::MAX, |bytes| bytes / 10 * 9)
    }

    /// For a budget that is larger.
    pub fn warning_for(&self, budget: u64) -> Option<String> {
        let working_set = self.working_set.filter(|_| budget > self.most_bytes())?;
        Some(format!(
            "using {} of the {} in --memory, since Metal's working set is {}; to use it all, run \
            `sudo sysctl iogpu.wired_limit_mb={}`, if that leaves macOS enough",
            Bytes(self.most_bytes()),
            Bytes(budget),
            Bytes(working_set),
            budget.div_ceil(9).saturating_mul(10).div_ceil(MIB),
        ))
    }

    /// How many of our own buffers Metal may have at once. The rest are for tables and tokens, and for
    /// buffers that launches under way still hold.
    pub fn most_buffers(&self) -> usize {
        self.resource_limit.map_or(usize::MAX, |limit| (limit / 10 * 9) as usize)
    }
}

#[cfg(target_os = "macos")]
fn configure_metal() -> Result<()> {
    let installed = std::env::current_exe().ok().and_then(|program| installed_library(&program));
    // Failing that, MLX looks where the build left it.
    if let Some(path) = installed.as_deref().and_then(Path::to_str) {
        mlx_rs::metal::set_metallib_path(path)?;
    }
    Ok(())
}

/// Metal's library, if it was installed with a program, which may have been started through a link.
#[cfg_attr(not(target_os = "macos"), allow(dead_code, reason = "tested everywhere"))]
pub fn installed_library(program: &Path) -> Option<PathBuf> {
    let program = program.canonicalize().ok()?;
    let folder = program.parent()?;
    let folders = [Some(folder.to_owned()), folder.parent().map(|prefix| prefix.join("lib"))];
    folders.into_iter().flatten().map(|folder| folder.join(LIBRARY)).find(|path| path.is_file())
}

fn version() -> String {
    // SAFETY: the string is read while it is live, and freed once.
    unsafe {
        let mut text = mlx_sys::mlx_string_new();
        mlx_sys::mlx_version(&mut text);
        let version = CStr::from_ptr(mlx_sys::mlx_string_data(text)).to_string_lossy().into_owned();
        mlx_sys::mlx_string_free(text);
        version
    }
}

fn system_release() -> String {
    // SAFETY: zeros are empty strings, and uname fills them with strings that end in a zero.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        CStr::from_ptr(names.release.as_ptr()).to_string_lossy().into_owned()
    }
}

struct Facts(mlx_sys::mlx_device_info);

impl Facts {
    fn of_default_device() -> Self {
        // SAFETY: both handles are made here. After a failure, looking a key up fails too.
        unsafe {
            let (mut device, mut facts) =
                (mlx_sys::mlx_device_new(), mlx_sys::mlx_device_info_new());
            mlx_sys::mlx_get_default_device(&mut device);
            mlx_sys::mlx_device_info_get(&mut facts, device);
            mlx_sys::mlx_device_free(device);
            Self(facts)
        }
    }

    fn text(&self, key: &CStr) -> Option<String> {
        let mut text = std::ptr::null();
        // SAFETY: on success `text` is a string that lives as long as the facts.
        unsafe {
            let status = mlx_sys::mlx_device_info_get_string(&mut text, self.0, key.as_ptr());
            (status == 0).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }

    fn size(&self, key: &CStr) -> Option<u64> {
        let mut size = 0;
        // SAFETY: the handle is live, and it writes one number.
        let status = unsafe { mlx_sys::mlx_device_info_get_size(&mut size, self.0, key.as_ptr()) };
        (status == 0).then_some(size as u64)
    }
}

impl Drop for Facts {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own.
        unsafe { mlx_sys::mlx_device_info_free(self.0) };
    }
}
