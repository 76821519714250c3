//! A library to preload, which makes each sync take 5 ms longer. `rig.rs` compiles it on its own.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

unsafe extern "C" {
    fn dlsym(handle: isize, name: *const c_char) -> extern "C" fn(c_int) -> c_int;
}

fn slowly(name: &CStr, descriptor: c_int) -> c_int {
    const RTLD_NEXT: isize = -1;
    std::thread::sleep(Duration::from_millis(5));
    // SAFETY: libc has both functions, and each takes a descriptor and gives a status.
    let real = unsafe { dlsym(RTLD_NEXT, name.as_ptr()) };
    real(descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    slowly(c"fsync", descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    slowly(c"fdatasync", descriptor)
}
