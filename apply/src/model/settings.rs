//! The settings of an open store.

use std::sync::Arc;
use std::time::Duration;

use applyonce_audit::Limits;

use super::clock::{Clock, SystemClock};
use super::version_unit::Versions;

/// When a blocking commit returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// Once it is synced. Concurrent commits share a sync.
    #[default]
    Synced,
    /// Before it is synced; the sync starts within 100 ms. This is for hosts that have their own
    /// log and redeliver after a crash. Duplicate outcomes and new views still wait for the sync.
    Deferred,
}

/// The [`Builder`](crate::Builder) settings, which are constant while the store is open.
#[derive(Clone)]
pub struct Settings {
    pub node: Arc<str>,
    pub clock: Arc<dyn Clock>,
    /// Generates origin suffixes and randomized log keys; `None` for the system's random source.
    pub origin_suffixes: Option<Arc<dyn Fn() -> u64 + Send + Sync>>,
    pub durability: Durability,
    /// `None` if neither the program nor the store names a unit.
    pub versions: Option<Versions>,
    /// The unit of a store that has none and has received no write.
    pub default_versions: Option<Versions>,
    pub limits: Limits,
    pub is_follower: bool,
    pub buffer_bytes: usize,
    pub segment_bytes: u64,
    pub large_value_bytes: usize,
    pub purge_delay: Duration,
    pub view_lifetime: Duration,
    pub has_maintenance_thread: bool,
}

impl Settings {
    pub fn draw_random(&self) -> std::io::Result<u64> {
        match &self.origin_suffixes {
            Some(next_number) => Ok(next_number()),
            None => Ok(getrandom::u64()?),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            node: "local".into(),
            clock: Arc::new(SystemClock),
            origin_suffixes: None,
            durability: Durability::default(),
            versions: None,
            default_versions: None,
            limits: Limits::default(),
            is_follower: false,
            buffer_bytes: 128 << 20,
            segment_bytes: 32 << 20,
            large_value_bytes: 256 << 10,
            purge_delay: Duration::from_secs(600),
            view_lifetime: Duration::from_secs(600),
            has_maintenance_thread: true,
        }
    }
}
