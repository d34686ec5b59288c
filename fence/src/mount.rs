//! Detects that the store's disk may have been rolled back as a whole.
//!
//! No file reveals that, because a disk snapshot restores inodes and the counter file too. But it
//! takes a reboot or a new mount, which the kernel reports.

use std::path::Path;

use applyonce::Store;
use applyonce::integration::codec;
use serde::Serialize;

use crate::Result;

const STATE_NAME: &str = "fence mounts";

/// Identifies one mount of a file system, during one boot of a machine.
#[derive(Serialize)]
pub(crate) struct MountIdentity {
    boot_id: String,
    mount_id: u64,
    /// The major and minor number, which differ between the subvolumes of one mount.
    device: (u32, u32),
}

impl MountIdentity {
    /// Returns `None` if the kernel does not report it.
    #[cfg(target_os = "linux")]
    pub fn read(directory: &Path) -> Option<Self> {
        use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

        /// `STATX_MNT_ID_UNIQUE`. Before Linux 6.8 there is only `MNT_ID`, which mounts reuse.
        const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let mask = StatxFlags::MNT_ID | UNIQUE_MOUNT_ID;
        let status = statx(CWD, directory, AtFlags::empty(), mask).ok()?;
        let device = (status.stx_dev_major, status.stx_dev_minor);
        Some(Self { boot_id, mount_id: status.stx_mnt_id, device })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn read(_directory: &Path) -> Option<Self> {
        None
    }
}

/// Whether `shard` was last hosted on another mount than `current`. An unknown one counts as
/// another.
pub(crate) fn has_mount_changed(
    store: &Store,
    shard: &str,
    current: Option<&MountIdentity>,
) -> Result<bool> {
    let stored = store.node_state(STATE_NAME, shard.as_bytes())?;
    Ok(stored.is_some_and(|row| current.is_none() || row != codec::encode(&current)))
}

pub(crate) fn save_mount(store: &Store, shard: &str, mount: Option<&MountIdentity>) -> Result<()> {
    let row = Some(codec::encode(&mount));
    if store.node_state(STATE_NAME, shard.as_bytes())? != row {
        store.set_node_state(STATE_NAME, &[(shard.into(), row)])?;
    }
    Ok(())
}
