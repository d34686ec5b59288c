//! Reads and replaces a node's TLS files, so that no reader sees a certificate with the wrong key.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use crate::config::ConfigFile;
use crate::error::{Error, Result};

/// A member's certificate and private key.
pub struct Credentials {
    /// The certificate, in PEM.
    pub certificate_pem: String,
    /// The private key, in PEM.
    pub key_pem: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// The PEM text of a node's TLS files.
#[derive(PartialEq)]
pub struct TlsContents {
    /// The content of `authority_file`.
    pub authority: Vec<u8>,
    /// The content of `certificate_file`.
    pub certificate: Vec<u8>,
    /// The content of `key_file`.
    pub key: Vec<u8>,
    /// The certificate and key for HTTPS, if the node serves it.
    pub https: Option<(Vec<u8>, Vec<u8>)>,
}

impl std::fmt::Debug for TlsContents {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("TlsContents").finish_non_exhaustive()
    }
}

impl TlsContents {
    /// Hashes the authorities and the member's certificate, but no key.
    pub fn compute_fingerprint(&self) -> String {
        let text = [&self.authority[..], &self.certificate[..]].concat();
        format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&text))
    }
}

/// Exclusive access to a node's TLS files, among the node and the commands.
#[derive(Debug)]
pub struct TlsFiles<'a> {
    file: &'a ConfigFile,
    /// `None` on a file system that cannot lock a directory.
    _directory_lock: Option<File>,
}

impl<'a> TlsFiles<'a> {
    /// Takes the lock, and completes a replacement that a crash interrupted.
    ///
    /// # Errors
    /// If that replacement cannot be completed.
    pub fn lock(file: &'a ConfigFile) -> Result<Self> {
        let directory = File::open(file.resolve(".".as_ref())).ok();
        let files = Self { file, _directory_lock: directory.filter(|open| open.lock().is_ok()) };
        let certificate_path = file.resolve(&file.config.certificate_file);
        let key_path = file.resolve(&file.config.key_file);
        if build_staging_path(&certificate_path).exists() && !build_staging_path(&key_path).exists()
        {
            commit_staged_file(&certificate_path)?;
        }
        Ok(files)
    }

    /// Reads all the TLS files.
    ///
    /// # Errors
    /// If one is unreadable.
    pub fn read(&self) -> Result<TlsContents> {
        let Self { file, .. } = self;
        let config = &file.config;
        let mut contents = TlsContents {
            authority: file.read(&config.authority_file)?,
            certificate: file.read(&config.certificate_file)?,
            key: file.read(&config.key_file)?,
            https: None,
        };
        if let Some(https) = &config.https {
            let certificate_file = https.certificate_file.as_ref();
            let certificate = file.read(certificate_file.unwrap_or(&config.certificate_file))?;
            let key = file.read(https.key_file.as_ref().unwrap_or(&config.key_file))?;
            contents.https = Some((certificate, key));
        }
        Ok(contents)
    }

    /// Replaces the member's certificate and key, atomically for callers of [`lock`](Self::lock).
    ///
    /// # Errors
    /// If a file cannot be written.
    pub fn replace_credentials(&self, credentials: &Credentials) -> Result {
        let certificate_path = self.file.resolve(&self.file.config.certificate_file);
        let key_path = self.file.resolve(&self.file.config.key_file);
        if certificate_path == key_path {
            let text = format!("{}{}", credentials.certificate_pem, credentials.key_pem);
            return replace_file(&key_path, &text);
        }
        // `lock` relies on this order: a staged certificate without a staged key is complete.
        stage_file(&key_path, &credentials.key_pem)?;
        stage_file(&certificate_path, &credentials.certificate_pem)?;
        commit_staged_file(&key_path)?;
        commit_staged_file(&certificate_path)
    }

    /// Atomically replaces the content of `authority_file` with `pem`.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn replace_authority(&self, pem: &str) -> Result {
        replace_file(&self.file.resolve(&self.file.config.authority_file), pem)
    }
}

/// Atomically replaces a file, keeping its owner and mode, or creates it with mode 0600.
///
/// # Errors
/// If the file cannot be written, or its owner cannot be kept.
pub fn replace_file(path: &Path, text: &str) -> Result {
    stage_file(path, text)?;
    commit_staged_file(path)
}

/// Durably renames `source` to `target`, in the same directory.
///
/// # Errors
/// If the rename or the sync of the directory fails.
pub fn rename_file(source: &Path, target: &Path) -> Result {
    let renamed = fs::rename(source, target).and_then(|()| sync_parent(target));
    renamed.map_err(Error::with_context(target.display()))
}

fn build_staging_path(path: &Path) -> PathBuf {
    path.with_added_extension("staged")
}

fn stage_file(path: &Path, text: &str) -> Result {
    let staging_path = build_staging_path(path);
    let write_file = || {
        let mut options = File::options();
        let mut file =
            options.write(true).create(true).truncate(true).mode(0o600).open(&staging_path)?;
        // The node must still be able to read a file that another user, such as root, has renewed.
        if let Ok(old) = fs::metadata(path) {
            match fchown(&file, Some(old.uid()), Some(old.gid())) {
                Ok(()) => file.set_permissions(old.permissions())?,
                // The owner is not in the old group. Mode 0600 gives the new group no access.
                Err(_) if old.uid() == file.metadata()?.uid() => {}
                Err(error) => return Err(error),
            }
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        sync_parent(path)
    };
    write_file().map_err(Error::with_context(staging_path.display()))
}

fn commit_staged_file(path: &Path) -> Result {
    rename_file(&build_staging_path(path), path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
