//! Deciding whether this process may write to a store.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;

use super::{LOG_DIRECTORY, MANIFEST, parse_engine_number};
use crate::storage::large_values::VALUE_DIRECTORY;

/// Why the store in `directory` must be opened read-only, if it must. Errors that are not about
/// permissions are left to the call that opens the file.
pub fn find_read_only_reason(directory: &Path) -> Option<String> {
    let owner = fs::metadata(directory.join(MANIFEST)).ok()?.uid();
    let user = rustix::process::geteuid().as_raw();
    if user != owner {
        // New files are private to their creator, and engines create files on their own.
        return Some(format!(
            "it belongs to user {owner}, who could not open the files that user {user} would \
             create; run as user {owner}, or change the owner of the whole directory"
        ));
    }

    let mut paths = vec![directory.to_owned()];
    for entry in fs::read_dir(directory).ok()?.flatten() {
        let name = entry.file_name();
        if name == LOG_DIRECTORY || parse_engine_number(&name).is_some() {
            paths.push(entry.path());
            let files = fs::read_dir(entry.path()).into_iter().flatten().flatten();
            paths.extend(files.map(|file| file.path()));
        } else if name == VALUE_DIRECTORY {
            // Its files are never written again.
            paths.push(entry.path());
        }
    }
    paths.iter().find_map(|path| describe_write_protection(path))
}

fn describe_write_protection(path: &Path) -> Option<String> {
    match rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) {
        Err(errno @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) => Some(format!(
            "{} is not writable: {errno}; make it writable and reopen the store",
            path.display()
        )),
        _ => None,
    }
}
