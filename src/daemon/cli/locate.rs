//! Finds the file and the daemon.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::config::{self, Mode, Settings};
use rustix::process::{FlockType, Pid, fcntl_getlk};
use toml::de::DeTable;

use super::options::GlobalOptions;
use crate::daemon::service::release;
use crate::daemon::wire::{Status, decode_bytes};

pub const LOCAL_FILE: &str = "pool.toml";
const SYSTEM_FILE: &str = "/etc/hotpool/pool.toml";
const SYSTEM_SOCKET: &str = "/run/hotpool.sock";

impl GlobalOptions {
    pub fn config_path(&self) -> PathBuf {
        let system = || !Path::new(LOCAL_FILE).exists() && Path::new(SYSTEM_FILE).exists();
        self.config
            .clone()
            .unwrap_or_else(|| if system() { SYSTEM_FILE } else { LOCAL_FILE }.into())
    }

    /// Where the daemon may listen, likeliest first. A project's own file never leads to the
    /// system's daemon, whose pools of the same name may do quite other work.
    pub fn sockets(&self) -> Vec<PathBuf> {
        if let Some(socket) = &self.socket {
            return vec![socket.clone()];
        }
        let file = self.config.as_deref().unwrap_or(LOCAL_FILE.as_ref());
        let mut sockets = sockets_of(file);
        if file == Path::new(SYSTEM_FILE) {
            sockets.insert(0, SYSTEM_SOCKET.into());
        } else if self.config.is_none() && !file.exists() {
            let user = std::env::var_os("XDG_RUNTIME_DIR");
            sockets.extend(user.map(|dir| Path::new(&dir).join("hotpool.sock")));
            sockets.push(SYSTEM_SOCKET.into());
            if Path::new(SYSTEM_FILE).exists() {
                sockets.extend(sockets_of(SYSTEM_FILE.as_ref()));
            }
            // A task's `dir` need not hold its daemon's file.
            sockets.extend(std::env::var_os("HOTPOOL_DAEMON_SOCKET").map(PathBuf::from));
        }
        sockets
    }
}

/// The socket in the file's `state_dir`, however broken the rest of the file is, and then the
/// socket in the default one.
fn sockets_of(file: &Path) -> Vec<PathBuf> {
    let text = config::read(file).unwrap_or_default();
    let state_dir = |text: &str| {
        let (document, _) = DeTable::parse_recoverable(text);
        let document = document.get_ref();
        let in_service = document.get("service").and_then(|table| table.get_ref().get("state_dir"));
        let dir = in_service.or(document.get("state_dir"))?.get_ref().as_str()?;
        Some(format!("service.state_dir = {}", toml::Value::from(dir)))
    };
    // A mistake can swallow the lines after it, or the heading before it.
    let named = state_dir(&text).or_else(|| text.lines().find_map(state_dir));
    let service = |line: String| {
        let settings = Settings::parse(&format!("{line}\n[pools]"), file, Mode::Client);
        Some(settings.ok()?.service)
    };
    let mut sockets = Vec::new();
    for service in named.into_iter().chain([String::new()]).filter_map(service) {
        let socket = service.socket();
        let earlier = release::left_behind(&release::through_links(file), &service.state_dir);
        sockets.push(socket.clone());
        sockets.extend(earlier.iter().filter_map(|dir| Some(dir.join(socket.file_name()?))));
    }
    sockets.dedup();
    sockets
}

/// The process of the daemon that is going to listen on this socket. It locks its state directory
/// first, and may then take a while to read or upgrade its journal.
pub fn owner_of(socket: &Path) -> Option<i32> {
    if socket.file_name()? != "hotpool.sock" {
        return None;
    }
    let lock = std::fs::File::open(socket.with_file_name("lock")).ok()?;
    let held = fcntl_getlk(&lock, &FlockType::WriteLock.into()).ok()??;
    Some(Pid::as_raw(held.pid))
}

/// A path that the API gave as text and, if it is not UTF-8, in base64 too.
pub fn exact_path(text: String, base64: Option<String>) -> PathBuf {
    OsString::from_vec(decode_bytes(Some(text), base64).unwrap_or_default()).into()
}

/// The file that a daemon reads.
pub fn file_of(Status { config, .. }: &Status) -> PathBuf {
    exact_path(config.path.clone(), config.path_base64.clone())
}

/// The folder from which a file's relative paths start, with every link resolved.
pub fn folder_of(file: &Path) -> Option<PathBuf> {
    Some(release::real(std::path::absolute(file).ok()?.parent()?))
}
