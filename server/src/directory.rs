//! Creates the files of a new cluster or member, and never overwrites one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::tls::Authority;

/// The name of a node's config file.
pub const CONFIG_FILE: &str = "node.toml";
pub(crate) const WITNESS_FILE: &str = "witness";
const FIRST_START_FILE: &str = "first-start";

/// Creates `directory` with mode 0700, and calls `fill`. If `fill` fails, it removes `directory`.
///
/// # Errors
/// If `directory` exists or cannot be created, or the error of `fill`.
pub fn create_private_directory<E: From<Error>>(
    directory: &Path,
    fill: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    DirBuilder::new().mode(0o700).create(directory).map_err(map_create_error(directory))?;
    fill().inspect_err(|_| _ = fs::remove_dir_all(directory))
}

/// Writes a node's config, token and TLS files, so that `directory` is self-contained.
///
/// # Errors
/// If a file exists or cannot be written, or no certificate can be issued for the node's name.
pub fn write_node_directory(
    directory: &Path,
    config: &Config,
    authority: &Authority,
    token: &str,
) -> Result {
    let credentials = authority.issue(&config.node)?;
    let text =
        toml::to_string(config).map_err(io::Error::other).map_err(map_create_error(directory))?;
    write_private_file(&directory.join(&config.authority_file), &authority.certificate_pem)?;
    write_private_file(&directory.join(&config.certificate_file), &credentials.certificate_pem)?;
    write_private_file(&directory.join(&config.key_file), &credentials.key_pem)?;
    write_private_file(&directory.join(&config.token_file), &format!("{token}\n"))?;
    write_private_file(&directory.join(CONFIG_FILE), &text)?;
    sync_directory(directory)
}

/// Records in `directory` that a store of this node may have issued fence generations.
///
/// # Errors
/// If the witness file exists or cannot be written.
pub fn mark_witness(directory: &Path) -> Result {
    let text =
        "A store of this node may have issued generations. Keep this file with the config.\n";
    write_private_file(&directory.join(WITNESS_FILE), text)?;
    sync_directory(directory)
}

/// Lets the node in `directory` serve without its peers at its next start, as the first of a new
/// cluster.
///
/// # Errors
/// If the file exists or cannot be written.
pub fn mark_first_start(directory: &Path) -> Result {
    let text =
        "This node has never run, so it may start a new cluster alone. It deletes this file.\n";
    write_private_file(&directory.join(FIRST_START_FILE), text)?;
    sync_directory(directory)
}

/// Deletes the file of [`mark_first_start`], and returns whether it did. A file that cannot be
/// deleted is ignored, because it would still exist after the loss of the store.
pub(crate) fn take_first_start(directory: &Path) -> Result<bool> {
    let path = directory.join(FIRST_START_FILE);
    match fs::remove_file(&path) {
        Ok(()) => sync_directory(directory).map(|()| true),
        Err(error) => {
            if path.exists() {
                let path = path.display();
                tracing::warn!(%path, %error, "cannot delete the file, so the node needs its peers to start");
            }
            Ok(false)
        }
    }
}

fn sync_directory(directory: &Path) -> Result {
    File::open(directory)
        .and_then(|directory| directory.sync_all())
        .map_err(map_create_error(directory))
}

/// Creates and syncs a file with mode 0600.
///
/// # Errors
/// If `path` exists or cannot be written.
pub fn write_private_file(path: &Path, text: &str) -> Result {
    let write_file = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()
    };
    write_file().map_err(map_create_error(path))
}

/// Checks that `path` can be created without overwriting anything.
///
/// # Errors
/// If `path` exists, even as a dangling symbolic link.
pub fn check_absent(path: &Path) -> Result {
    match fs::symlink_metadata(path) {
        Ok(_) => Err(map_create_error(path)(ErrorKind::AlreadyExists.into())),
        Err(_) => Ok(()),
    }
}

fn map_create_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| match cause.kind() {
        ErrorKind::AlreadyExists => {
            Error::invalid_file(path, "it already exists, and is never overwritten")
        }
        _ => Error::with_context(path.display())(cause),
    }
}
