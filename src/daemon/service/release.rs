//! A file behind a symlink that each deploy points at a new release, such as `current`.
//!
//! State that is kept beside such a file is left behind by the next deploy, and deleted by a later
//! one. So the daemon refuses to start there, and says where the state should go.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::config::ConfigError;

/// The name that deploy tools give the link.
const CURRENT: &str = "current";
/// A file in the state directory, with the path by which the daemon last read its settings.
const SERVED: &str = "served";

/// SQLite takes paths of 512 bytes, with the name of its file and its own suffix.
const MAX_STATE_DIR: usize = 490;

/// The file by way of the links that the shell went through to reach the working directory, so
/// that `cd current && hotpool serve` follows `current`.
pub fn through_links(file: &Path) -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let shell = std::env::var_os("PWD").map(PathBuf::from).filter(|shell| {
        shell.is_absolute()
            && identity(shell) == identity(".".as_ref())
            && std::env::current_dir().is_ok_and(|real| real != *shell)
    });
    shell.map_or(file.into(), |shell| shell.join(file))
}

/// A path with every link resolved, as far as it exists.
pub fn real(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).map_or(path.into(), |real| real.components().collect())
}

/// Each link on the way to the folder of `file`, or named `current` just above it, with the
/// folder that it leads to.
fn links(file: &Path) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let folders = || file.ancestors().skip(1);
    let beside = folders().filter_map(|folder| Some(folder.parent()?.join(CURRENT)));
    let links = folders().map(PathBuf::from).chain(beside).filter(|link| link.is_symlink());
    let home = real(file.parent().unwrap_or(file));
    links
        .map(|link| (real(&link), link))
        .filter(move |(to, _)| home.starts_with(to))
        .map(|(to, link)| (link, to))
}

/// State directories that a daemon used for this same `file` while a link led to another release.
pub fn left_behind(file: &Path, state_dir: &Path) -> Vec<PathBuf> {
    let (Ok(file), state_dir) = (std::path::absolute(file), real(state_dir)) else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for (_, release) in links(&file) {
        let (Ok(inside), Some(releases)) = (state_dir.strip_prefix(&release), release.parent())
        else {
            continue;
        };
        let others = releases.read_dir().into_iter().flatten().flatten();
        found.extend(others.map(|other| real(&other.path().join(inside))).filter(|other| {
            let served = std::fs::read(other.join(SERVED));
            *other != state_dir
                && served.is_ok_and(|path| Path::new(OsStr::from_bytes(&path)) == file)
        }));
    }
    found
}

/// Refuses a state directory that lies inside a release, or too deep for the journal.
pub fn check_state_dir(file: &Path, state_dir: &Path) -> Result<(), ConfigError> {
    let (absolute, state) = (std::path::absolute(file).unwrap_or_default(), real(state_dir));
    if state.as_os_str().len() > MAX_STATE_DIR {
        let cause = format!(
            "keeps its state in a path of over {MAX_STATE_DIR} bytes, which SQLite cannot \
             open. Under [service], set state_dir to a shorter one"
        );
        return Err(ConfigError::new(file, cause));
    }
    let earlier = left_behind(file, state_dir).pop();
    let is_swapped = |link: &Path, release: &Path| {
        earlier.is_some()
            || link.ends_with(CURRENT)
            || release.parent().is_some_and(|all| all.ends_with("releases"))
    };
    let Some((link, _)) =
        links(&absolute).find(|(link, to)| state.starts_with(to) && is_swapped(link, to))
    else {
        return Ok(());
    };
    let mut cause = format!(
        "keeps its state behind the symlink {}, where each deploy would leave the backlog behind. \
         Under [service], set state_dir to a folder outside the releases, such as {:?}",
        link.display(),
        link.with_file_name("hotpool-state"),
    );
    if let Some(backlog) = earlier.or(state.exists().then_some(state)) {
        cause += &format!(", and move {} there while no daemon runs", backlog.display());
    }
    Err(ConfigError::new(file, cause))
}

/// Lets [`left_behind`] find this state directory after a deploy.
pub fn note_served(file: &Path, state_dir: &Path) -> std::io::Result<()> {
    std::fs::write(state_dir.join(SERVED), std::path::absolute(file)?.as_os_str().as_bytes())
}
