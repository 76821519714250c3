//! Gives a file a new text, and keeps its owner and mode.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

/// Works by a rename where the file can be replaced, and otherwise in place.
pub fn replace(path: &Path, folder: &File, text: &str) -> io::Result<()> {
    // A rename needs no right to the file itself, so a read-only file has to be asked.
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?;
    let old = fs::metadata(path)?;
    if old.nlink() > 1 {
        return overwrite(path, text);
    }
    match rename_over(path, &old, text).map_err(|error| (error.kind(), error)) {
        Ok(()) => folder.sync_all(),
        // The file is a mount point, or its folder or its owner is not ours.
        Err((
            ErrorKind::ResourceBusy | ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem,
            _,
        )) => overwrite(path, text),
        Err((_, error)) => Err(error),
    }
}

fn rename_over(path: &Path, old: &fs::Metadata, text: &str) -> io::Result<()> {
    let mut new = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    new.write_all(text.as_bytes())?;
    std::os::unix::fs::fchown(&new, Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    new.as_file().sync_all()?;
    Ok(new.into_temp_path().persist(path)?)
}

/// The daemon reads the file only once this has closed it.
fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let (old, file) = (fs::read(path)?, File::options().write(true).open(path)?);
    let write = |bytes: &[u8]| {
        file.write_all_at(bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        file.sync_all()
    };
    // On a full disk the old text still fits where it was.
    write(text.as_bytes()).inspect_err(|_| drop(write(&old)))
}
