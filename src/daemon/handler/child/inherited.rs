//! What a task inherits from the daemon, and the daemon's tuning of itself, which it does not.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use parking_lot::RwLock;
use procfs::process::{MMapPath, Process};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The daemon's soft limit on open files, if the hard one allows.
const OPEN_FILES: u64 = 65_536;

/// What systemd tells the daemon about the daemon. A task that saw these would act as the service.
const SYSTEMD_VARIABLES: &[&str] = &[
    "CACHE_DIRECTORY",
    "CONFIGURATION_DIRECTORY",
    "CREDENTIALS_DIRECTORY",
    "FDSTORE",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "LISTEN_FDNAMES",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_PIDFDID",
    "LOGS_DIRECTORY",
    "MANAGERPID",
    "MANAGERPIDFDID",
    "MEMORY_PRESSURE_WATCH",
    "MEMORY_PRESSURE_WRITE",
    "NOTIFY_SOCKET",
    "RUNTIME_DIRECTORY",
    "STATE_DIRECTORY",
    "SYSTEMD_EXEC_PID",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
];

/// Every program needs these, and a file that reads one does not make it a secret.
const NEVER_SECRET: &[&str] = &["HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER"];

pub struct Inherited {
    /// The limit that the daemon was started with.
    pub open_files: Rlimit,
    env: RwLock<BTreeMap<OsString, OsString>>,
}

impl Inherited {
    /// Notes what the daemon was started with, and then tunes it.
    pub fn tune_daemon() -> Self {
        // Our own descriptors close on exec already. This covers those that we were started with.
        close_fds::set_fds_cloexec_threadsafe(3, &[]);
        confine_huge_page_ban();
        let open_files = getrlimit(Resource::Nofile);
        let wanted = open_files.maximum.map_or(OPEN_FILES, |hard| hard.min(OPEN_FILES));
        let current = open_files.current.map(|soft| soft.max(wanted));
        if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current, ..open_files }) {
            tracing::warn!("cannot raise the limit on open files to {wanted}: {error}");
        }
        let inherited = Self { open_files, env: RwLock::new(std::env::vars_os().collect()) };
        SYSTEMD_VARIABLES.iter().for_each(|name| inherited.hide(name));
        // A worker knows by this that it is one, and the daemon may itself have been started by one.
        inherited.hide("HOTPOOL_PER_PROCESS");
        inherited
    }

    pub fn hide(&self, name: &str) {
        if !NEVER_SECRET.contains(&name) {
            self.env.write().remove(OsStr::new(name));
        }
    }

    pub fn env(&self) -> BTreeMap<OsString, OsString> {
        self.env.read().clone()
    }
}

/// Huge pages would swell the daemon, so the allocator turns them off, in a way that every child
/// inherits. This turns them off for the allocator's arena alone, which ends at exec.
#[expect(unsafe_code)]
fn confine_huge_page_ban() {
    for map in Process::myself().and_then(|daemon| daemon.maps()).into_iter().flatten() {
        let is_named_anonymous =
            matches!(&map.pathname, MMapPath::Other(name) if name.starts_with("anon:"));
        if is_named_anonymous || map.pathname == MMapPath::Anonymous {
            let (start, end) = map.address;
            // SAFETY: This advice changes no content, whatever the range holds by now.
            unsafe { libc::madvise(start as _, (end - start) as usize, libc::MADV_NOHUGEPAGE) };
        }
    }
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}
