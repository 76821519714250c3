//! Starts a program with none of the daemon's own tuning.
//!
//! `posix_spawn` can neither set a limit nor give up a terminal, and `fork` costs time in
//! proportion to the daemon's memory. So this does what `posix_spawn` does inside: the child runs
//! on the daemon's memory until it calls exec, while the thread that made it waits.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::{io, ptr};

use rustix::process::{Pid, Resource, Rlimit, setrlimit};

/// In 16-byte words, which is the alignment that a stack needs.
const STACK_WORDS: usize = 4096;

/// A program, and all that it starts with. It leads a new process group.
pub struct Spawn<'a> {
    pub path: &'a CStr,
    pub argv: &'a [CString],
    /// Each as `NAME=value`.
    pub env: &'a [CString],
    pub dir: &'a CStr,
    /// Its stdin, stdout and stderr. None may be one of the daemon's own three.
    pub stdio: [BorrowedFd<'a>; 3],
    pub open_files: Rlimit,
}

/// What the child reads, and where it leaves its error.
struct Handover<'a> {
    spawn: &'a Spawn<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    errno: AtomicI32,
}

impl Spawn<'_> {
    /// Blocks until the child has called exec. One that fails to is left for the reaper.
    pub fn start(&self) -> io::Result<Pid> {
        let pointers =
            |all: &[CString]| all.iter().map(|one| one.as_ptr()).chain([ptr::null()]).collect();
        let (argv, env) = (pointers(self.argv), pointers(self.env));
        let handover = Handover { spawn: self, argv, env, errno: AtomicI32::new(0) };
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_WORDS);
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: CLONE_VFORK suspends this thread until the child has called exec or exited, so
        // the stack and the handover outlive its use of them. Every signal is blocked meanwhile,
        // so none of the daemon's handlers runs in the child.
        let (pid, error) = unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let pid = libc::clone(
                child,
                stack.as_mut_ptr_range().end.cast(),
                libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD,
                ptr::from_ref(&handover).cast_mut().cast(),
            );
            let error = io::Error::last_os_error();
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            (pid, error)
        };
        match handover.errno.load(Relaxed) {
            0 => Pid::from_raw(pid.max(0)).ok_or(error),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

/// The daemon's other threads go on running, so this must not allocate, lock or unwind.
extern "C" fn child(handover: *mut c_void) -> c_int {
    // SAFETY: `start` passes a handover, and keeps it alive. The calls below are plain system
    // calls on valid pointers. They change only the child, which has its own copy of the
    // descriptors, the folder, the limits and the signal handlers.
    unsafe {
        let Handover { spawn, argv, env, errno } = &*handover.cast::<Handover<'_>>();
        // All zeros is the default action. The C library's wrapper would skip its own signals.
        let (default, set_size) = ([0_u64; 8], (libc::SIGRTMAX() as usize).div_ceil(8));
        for signal in 1..=libc::c_long::from(libc::SIGRTMAX()) {
            let old = ptr::null_mut::<c_void>();
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), old, set_size);
        }
        // A background group that reads its terminal is stopped for ever. With none, it fails.
        let terminal = libc::open(c"/dev/tty".as_ptr(), libc::O_RDONLY | libc::O_NONBLOCK);
        if terminal >= 0 {
            libc::ioctl(terminal, libc::TIOCNOTTY);
            libc::close(terminal);
        }
        let is_set_up = libc::setpgid(0, 0) == 0
            && (0..).zip(spawn.stdio).all(|(to, from)| libc::dup2(from.as_raw_fd(), to) == to)
            && libc::chdir(spawn.dir.as_ptr()) == 0;
        if is_set_up {
            // It fails only if the hard limit has been lowered since, which then stands.
            let _ = setrlimit(Resource::Nofile, spawn.open_files);
            let mut none = MaybeUninit::uninit();
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
            libc::execve(spawn.path.as_ptr(), argv.as_ptr(), env.as_ptr());
        }
        errno.store(*libc::__errno_location(), Relaxed);
        libc::_exit(127)
    }
}
