//! Builds the test driver, for the crates' tests and for those of the binary.
#![allow(dead_code, reason = "each of those uses a part")]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use sha2::{Digest, Sha256};

const FLAGS: &str = "-std=c++20 -O2 -shared -fPIC -fvisibility=hidden -Wl,-soname,libcuda.so \
    -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error";

/// Whether the tests are to run on the machine's own GPU.
pub fn is_real() -> bool {
    std::env::var_os("TEST_REAL_GPU").is_some_and(|value| !value.is_empty())
}

/// Has this process use the test driver, unless it is to use a real GPU.
#[allow(unsafe_code)]
pub fn load_driver() {
    if !is_real() {
        let path = CString::new(test_driver().join("libcuda.so").as_os_str().as_bytes()).unwrap();
        // SAFETY: it is our own library. Once it is loaded, its name stands for it.
        assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null());
    }
}

/// What this thread has asked of the test driver.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub launches: u64,
    pub allocations: u64,
    /// Between the host and the device.
    pub copies: u64,
    pub copied_bytes: u64,
}

/// None on a real GPU.
#[allow(unsafe_code)]
pub fn counts() -> Option<Counts> {
    let mut counts = Counts::default();
    // SAFETY: only our own library has the name, for a function of that type which fills the struct.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let function = libc::dlsym(driver, c"test_gpu_counts".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn(*mut Counts) -> libc::c_int>>(
            function,
        )?(&mut counts);
    }
    Some(counts)
}

/// A folder with a `libcuda.so` that runs the kernels on the CPU. It is built once for each source.
pub fn test_driver() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
        let root = folders.find(|folder| folder.join("integration").is_dir()).unwrap();
        let (own, kernels) = (root.join("integration/gpu"), root.join("src/backend/cuda/kernels"));
        let mut hash = Sha256::new();
        for path in [&own, &kernels].into_iter().flat_map(|folder| files_in(folder)) {
            hash.update(std::fs::read(path).unwrap());
        }
        let name: String = hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let folder = std::env::current_exe().unwrap().with_file_name(format!("test-driver-{name}"));
        if !folder.join("libcuda.so").exists() {
            std::fs::create_dir_all(&folder).unwrap();
            // Another process may be building it too.
            let partial = folder.join(std::process::id().to_string());
            let mut compiler = Command::new("g++");
            compiler
                .args(FLAGS.split_whitespace())
                .arg("-I")
                .arg(kernels)
                .arg(own.join("driver.cpp"));
            assert!(compiler.arg("-o").arg(&partial).status().expect("g++ is needed").success());
            std::fs::rename(partial, folder.join("libcuda.so")).unwrap();
        }
        folder
    })
}

/// In the order of their names.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = entries.filter(|path| path.is_file()).collect();
    files.sort();
    files
}
