//! macOS, by sysctl and IOKit.
#![allow(unsafe_code, reason = "std has neither")]

use std::ffi::{CStr, CString};

use core_foundation::base::TCFType;
use core_foundation::string::{CFString, CFStringRef};

#[link(name = "IOKit", kind = "framework")]
unsafe extern "C" {
    fn IOPMAssertionCreateWithName(
        kind: CFStringRef,
        level: u32,
        name: CFStringRef,
        id: *mut u32,
    ) -> libc::c_int;
    safe fn IOPMAssertionRelease(id: u32) -> libc::c_int;
}

/// Keeps the machine from sleeping for want of a user, until it is dropped or the process ends.
pub struct Awake(Option<u32>);

impl Awake {
    /// `pmset -g assertions` shows the reason.
    pub fn keep(reason: &str) -> Self {
        const ON: u32 = 255;
        let (kind, name) = (CFString::new("PreventUserIdleSystemSleep"), CFString::new(reason));
        let mut id = 0;
        // SAFETY: the strings outlive the call, which only writes the id.
        let status = unsafe {
            let [kind, name] = [&kind, &name].map(TCFType::as_concrete_TypeRef);
            IOPMAssertionCreateWithName(kind, ON, name, &mut id)
        };
        if status != 0 {
            tracing::debug!("cannot keep the machine awake: IOKit's error {status:#x}");
        }
        Self((status == 0).then_some(id))
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        if let Some(id) = self.0 {
            IOPMAssertionRelease(id);
        }
    }
}

pub fn processor() -> Option<String> {
    text("machdep.cpu.brand_string")
}

/// Cores come in levels, the fastest first, and a chip may have several that are fast.
pub fn efficiency_cores() -> usize {
    let levels = (0..number("hw.nperflevels").unwrap_or(0)).map(|n| format!("hw.perflevel{n}"));
    levels
        .filter(|level| text(&format!("{level}.name")).is_some_and(|name| name == "Efficiency"))
        .filter_map(|level| number(&format!("{level}.logicalcpu")))
        .sum()
}

fn number(name: &str) -> Option<usize> {
    Some(u32::from_ne_bytes(sysctl(name)?.try_into().ok()?) as usize)
}

fn text(name: &str) -> Option<String> {
    Some(CStr::from_bytes_until_nul(&sysctl(name)?).ok()?.to_string_lossy().into_owned())
}

fn sysctl(name: &str) -> Option<Vec<u8>> {
    let (name, mut value) = (CString::new(name).ok()?, vec![0; 256]);
    let (out, mut len) = (value.as_mut_ptr().cast(), value.len());
    // SAFETY: the name ends in a zero, the call writes at most `len` bytes, and it sets nothing.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), out, &mut len, std::ptr::null_mut(), 0) };
    value.truncate(len);
    (status == 0).then_some(value)
}

/// Moves this thread behind those that compute, and to the efficiency cores.
pub fn run_only_when_idle() {
    // SAFETY: the arguments are integers.
    unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_UTILITY, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysctl_gives_numbers_and_text() {
        assert_eq!(number("hw.ncpu"), std::thread::available_parallelism().ok().map(usize::from));
        assert_eq!(text("kern.ostype").as_deref(), Some("Darwin"));
        assert_eq!(sysctl("hw.no_such_thing"), None);
    }
}
