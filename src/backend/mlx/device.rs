//! Starts MLX, and says what it computes on.
#![allow(unsafe_code, reason = "mlx-rs does not wrap MLX's facts about a device")]

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use crate::mlx::error::Result;
use queuellm_base::error::bad_input;

const LIBRARY: &str = "mlx.metallib";

pub struct Device {
    /// Otherwise it is MLX's CPU device.
    pub is_metal: bool,
    pub name: String,
    /// What decides the bits beside our own code: MLX, the GPU, and the system that compiles for it.
    pub identity: String,
    /// The most memory that Metal recommends using.
    pub working_set: Option<u64>,
}

impl Device {
    /// An [`Error::Input`](queuellm_base::error::Error) says why this machine cannot run MLX.
    pub fn open() -> Result<Self> {
        let is_metal = cfg!(target_os = "macos");
        #[cfg(target_os = "macos")]
        configure_metal()?;
        // The first use of the allocator opens the GPU and loads the library.
        mlx_rs::memory::clear_cache().map_err(|cause| {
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
            false => ("MLX's CPU device".into(), std::env::consts::ARCH.into()),
        };
        Ok(Self {
            is_metal,
            name: format!("{name} (MLX {version})"),
            identity: format!("{version}-{hardware}"),
            working_set: facts.size(c"max_recommended_working_set_size"),
        })
    }
}

#[cfg(target_os = "macos")]
fn configure_metal() -> Result<()> {
    // Newer GPUs would otherwise multiply f32 with ten bits of fraction.
    // SAFETY: this runs only on macOS, whose C library locks the environment.
    unsafe { std::env::set_var("MLX_ENABLE_TF32", "0") };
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
