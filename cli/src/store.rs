//! The arguments that name a store, and opening it.

use std::path::{Path, PathBuf};

use applyonce::{Builder, Store};
use applyonce_server::config::{Engine, VersionUnit};
use applyonce_server::store::add_path_context;

use crate::error::{Error, Result};

/// A store that must exist.
#[derive(clap::Args)]
pub struct ExistingStore {
    /// The store's directory
    #[arg(value_name = "STORE")]
    path: PathBuf,
}

impl ExistingStore {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens the store without background maintenance, so a read-only command never prunes, collects
    /// or purges. A command that writes ends with [`finish_write`](crate::closing::finish_write).
    pub fn open(&self) -> Result<Store> {
        self.open_with(|builder| builder)
    }

    pub fn open_with(&self, configure: impl FnOnce(Builder) -> Builder) -> Result<Store> {
        if self.path().is_file() {
            let reason = "it is a file, and this command needs a store's directory";
            return Err(Error::unusable(self.path.display(), reason));
        }
        let builder = configure(Store::builder(&self.path).manual_maintenance());
        Ok(add_path_context(&self.path, builder.open_existing())?)
    }
}

/// A store that is created if it is missing.
#[derive(clap::Args)]
pub struct CreatableStore {
    /// The store's directory, which is created if it is missing
    #[arg(value_name = "STORE")]
    path: PathBuf,
    /// The engine of a new store [default: lmdb]
    #[arg(long)]
    engine: Option<Engine>,
    /// The node name of a new store [default: local]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    versions: VersionOptions,
}

impl CreatableStore {
    /// Opens the store with background maintenance, as the input can stay open indefinitely.
    pub fn open(&self) -> Result<Store> {
        let mut builder = self.versions.configure(Store::builder(&self.path));
        if let Some(engine) = self.engine {
            builder = engine.configure(builder)?;
        }
        if let Some(node) = &self.node {
            builder = builder.node(node);
        }
        Ok(add_path_context(&self.path, builder.open())?)
    }
}

/// The options that name the unit of a store's versions.
#[derive(clap::Args)]
pub struct VersionOptions {
    /// The unit of versions. It is saved in the store, and cannot be changed
    #[arg(long, value_name = "UNIT")]
    version_unit: Option<VersionUnit>,
    /// The same as `--version-unit sequence`
    #[arg(long, conflicts_with = "version_unit")]
    sequence_versions: bool,
}

impl VersionOptions {
    pub fn configure(&self, builder: Builder) -> Builder {
        let unit =
            if self.sequence_versions { Some(VersionUnit::Sequence) } else { self.version_unit };
        match unit {
            Some(unit) => builder.versions(unit.into()),
            None => builder,
        }
    }
}
