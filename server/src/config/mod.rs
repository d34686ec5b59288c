//! A node's config file.

mod engine;
pub(crate) mod etcd;
mod fence;
mod table;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use applyonce::Retention;
use applyonce_mesh::Member;
use serde::{Deserialize, Serialize};

pub use self::engine::{Engine, VersionUnit};
pub use self::fence::FenceConfig;
pub use self::table::{BuiltInMerge, TableConfig};
use crate::api::is_reserved;
use crate::error::{Error, Result};
use crate::index::IndexConfig;

/// Prevents reading a large file, such as a backup passed by mistake, into memory.
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MIN_TOKEN_BYTES: usize = 16;
const MEMBERSHIP_FILE: &str = "store.members";

/// The settings of `node.toml`. Paths are relative to its directory, and `None` selects the default.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The member's name.
    pub node: String,
    /// The store's directory.
    pub store: PathBuf,
    /// The engine of a new store.
    pub engine: Option<Engine>,
    /// The address for clients.
    #[serde(default = "default_http")]
    pub http: SocketAddr,
    /// The address for other members.
    pub mesh: SocketAddr,
    /// The file with the cluster's bearer token.
    pub token_file: PathBuf,
    /// The trusted authority certificates, in PEM.
    pub authority_file: PathBuf,
    /// The member's certificate, in PEM.
    pub certificate_file: PathBuf,
    /// The member's private key, in PEM.
    pub key_file: PathBuf,
    /// Where the node records the membership.
    pub membership_file: Option<PathBuf>,
    /// Set by `cluster init` and `member add`: an empty store must catch up before it serves, except
    /// at the first start of a new cluster.
    pub joining: Option<bool>,
    /// An offset for the node's clock, for tests of skew.
    pub clock_offset_ms: Option<i64>,

    /// The unit of the store's versions.
    pub version_unit: Option<VersionUnit>,
    /// How long a purge waits for running copies and for more forgets.
    pub purge_delay_ms: Option<Millis>,
    /// The size to which the log is pruned.
    pub retention_bytes: Option<u64>,
    /// The size up to which cursors and backups can retain the log.
    pub retention_cap_bytes: Option<u64>,

    /// How many members must hold a write.
    pub write_quorum: Option<NonZeroUsize>,
    /// How long a write waits for its quorum.
    pub quorum_timeout_ms: Option<Millis>,
    /// How long a forget, or a starting node, waits for every member.
    pub barrier_timeout_ms: Option<Millis>,
    /// How long a forget waits for members that are purging.
    pub purge_timeout_ms: Option<Millis>,
    /// How long a silent member counts as reachable.
    pub peer_timeout_ms: Option<Millis>,
    /// The quorum timeout while a reachable member is in a long commit.
    pub long_commit_timeout_ms: Option<Millis>,
    /// The clock skew from most peers above which the node rejects writes.
    pub max_clock_skew_ms: Option<Millis>,
    /// The minimum lag of the horizon behind the writes.
    pub horizon_delay_ms: Option<Millis>,
    /// The minimum interval between background digests.
    pub digest_interval_ms: Option<Millis>,

    /// The maximum size of a request body.
    pub max_body_bytes: Option<NonZeroU32>,
    /// The memory limit that all responses share.
    pub response_memory_bytes: Option<NonZeroU32>,
    /// The maximum number of HTTP connections.
    pub max_connections: Option<NonZeroU32>,
    /// The timeout for a handshake, headers, a body, or a stalled response.
    pub request_timeout_ms: Option<Millis>,
    /// How long an idempotency key is retained.
    pub idempotency_ms: Option<Millis>,

    /// Each member's `host:port`, by name.
    pub members: BTreeMap<String, String>,
    /// Overrides of `write_quorum`, by table.
    pub table_quorums: Option<BTreeMap<String, NonZeroUsize>>,
    /// The options of tables, by name.
    pub tables: Option<BTreeMap<String, TableConfig>>,
    /// The indexes that the node creates when it starts, by name.
    pub indexes: Option<BTreeMap<String, IndexConfig>>,
    /// TLS for the HTTP interface.
    pub https: Option<Https>,
    /// The fenced shards.
    pub fence: Option<FenceConfig>,
}

/// The `[https]` table. Each setting defaults to the member's own file or name.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Https {
    /// The certificate chain, in PEM.
    pub certificate_file: Option<PathBuf>,
    /// The private key, in PEM.
    pub key_file: Option<PathBuf>,
    /// The authorities that clients trust.
    pub authority_file: Option<PathBuf>,
    /// The name that clients expect in the certificate.
    pub server_name: Option<String>,
}

/// A positive duration in milliseconds.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Millis(NonZeroU64);

impl From<Millis> for Duration {
    fn from(millis: Millis) -> Self {
        // A deadline that is added to an `Instant` must not overflow it.
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        Self::from_millis(millis.0.get()).min(CENTURY)
    }
}

fn default_http() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 7001).into()
}

impl Config {
    /// Creates a config with the standard file names and default settings.
    pub fn new(node: &str, engine: Option<Engine>, http: SocketAddr, mesh: SocketAddr) -> Self {
        Self {
            node: node.into(),
            store: "store".into(),
            engine,
            http,
            mesh,
            token_file: "token".into(),
            authority_file: "authority.pem".into(),
            certificate_file: "node.pem".into(),
            key_file: "node.key".into(),
            membership_file: None,
            joining: None,
            clock_offset_ms: None,
            version_unit: None,
            purge_delay_ms: None,
            retention_bytes: None,
            retention_cap_bytes: None,
            write_quorum: None,
            quorum_timeout_ms: None,
            barrier_timeout_ms: None,
            purge_timeout_ms: None,
            peer_timeout_ms: None,
            long_commit_timeout_ms: None,
            max_clock_skew_ms: None,
            horizon_delay_ms: None,
            digest_interval_ms: None,
            max_body_bytes: None,
            response_memory_bytes: None,
            max_connections: None,
            request_timeout_ms: None,
            idempotency_ms: None,
            members: BTreeMap::new(),
            table_quorums: None,
            tables: None,
            indexes: None,
            fence: None,
            https: (!http.ip().is_loopback()).then(Https::default),
        }
    }

    /// Copies the cluster-wide settings of `other`, and keeps the per-node ones.
    pub fn copy_settings(&mut self, other: &Self) {
        *self = Self {
            node: self.node.clone(),
            store: self.store.clone(),
            http: self.http,
            mesh: self.mesh,
            token_file: self.token_file.clone(),
            authority_file: self.authority_file.clone(),
            certificate_file: self.certificate_file.clone(),
            key_file: self.key_file.clone(),
            membership_file: self.membership_file.clone(),
            joining: self.joining,
            clock_offset_ms: self.clock_offset_ms,
            https: self.https.clone(),
            ..other.clone()
        };
    }

    /// Returns the base URL of the HTTP interface.
    pub fn get_url(&self) -> String {
        format!("http{}://{}", if self.https.is_some() { "s" } else { "" }, self.http)
    }

    /// Returns `None` if neither limit is set, which keeps the retention that the store has saved.
    pub fn get_retention(&self) -> Option<Retention> {
        let default = Retention::default();
        let bytes =
            self.retention_bytes.or(self.retention_cap_bytes.map(|cap| cap.min(default.bytes)))?;
        let cap_bytes = self.retention_cap_bytes.unwrap_or(default.cap_bytes.max(bytes));
        Some(Retention { bytes, cap_bytes })
    }

    /// Returns the replication settings.
    pub fn build_mesh_config(&self) -> applyonce_mesh::Config {
        let members = self.members.iter().map(|(name, address)| Member::new(name, address));
        let mut mesh = applyonce_mesh::Config::new(members);
        mesh.is_joining = self.joining.unwrap_or(false);
        mesh.write_quorum = self.write_quorum.map(Into::into);
        let quorums = self.table_quorums.iter().flatten();
        mesh.table_quorums = quorums.map(|(table, quorum)| (table.clone(), quorum.get())).collect();
        for (setting, configured) in [
            (&mut mesh.quorum_timeout, self.quorum_timeout_ms),
            (&mut mesh.barrier_timeout, self.barrier_timeout_ms),
            (&mut mesh.purge_timeout, self.purge_timeout_ms),
            (&mut mesh.peer_timeout, self.peer_timeout_ms),
            (&mut mesh.long_commit_timeout, self.long_commit_timeout_ms),
            (&mut mesh.max_clock_skew, self.max_clock_skew_ms),
        ] {
            *setting = configured.map_or(*setting, Into::into);
        }
        mesh.horizon_delay = self.horizon_delay_ms.map(Into::into).or(mesh.horizon_delay);
        mesh.digest_interval = self.digest_interval_ms.map(Into::into).or(mesh.digest_interval);
        mesh
    }
}

/// A config and the path of its file.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    /// The config file.
    pub path: PathBuf,
    /// Its settings.
    pub config: Config,
}

impl ConfigFile {
    /// Reads and validates the config at `path`.
    ///
    /// # Errors
    /// If the file is unreadable or malformed, or its settings are inconsistent.
    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let file = File::open(path).map_err(Error::with_context(path.display()))?;
        let byte_count = file
            .take(MAX_CONFIG_BYTES)
            .read_to_end(&mut bytes)
            .map_err(Error::with_context(path.display()))?;
        let text = match str::from_utf8(&bytes) {
            Ok(text) if (byte_count as u64) < MAX_CONFIG_BYTES => text,
            _ => return Err(Error::invalid_file(path, "it is not a node's config file")),
        };
        // The error's `Display` quotes the line, and `path` may be a key or a token by mistake.
        let config: Config = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = memchr::memchr_iter(b'\n', &bytes[..offset]).count() + 1;
            Error::Config { path: path.into(), line, message: error.message().into() }
        })?;
        if config.https.is_none() && !config.http.ip().is_loopback() {
            return Err(Error::invalid_file(
                path,
                "`http` is not a loopback address, so it needs TLS; add an [https] table",
            ));
        }
        if config.get_retention().is_some_and(|retention| retention.cap_bytes < retention.bytes) {
            return Err(Error::invalid_file(path, "retention_cap_bytes is below retention_bytes"));
        }
        if config.tables.iter().flatten().any(|(table, _)| is_reserved(table)) {
            let reason = "[tables] names a table that begins with _applyonce, which is reserved";
            return Err(Error::invalid_file(path, reason));
        }
        if config.indexes.iter().flatten().any(|(_, index)| is_reserved(&index.table)) {
            return Err(Error::invalid_file(path, "an index cannot be on a reserved table"));
        }
        for address in config.members.values() {
            parse_member_address(address).map_err(|reason| Error::invalid_file(path, reason))?;
        }
        Ok(Self { path: path.into(), config })
    }

    /// Resolves `path` against the config's directory.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.with_file_name(path)
    }

    /// The default is in the config's directory, so that it survives the loss of the store's disk.
    pub fn get_membership_file(&self) -> PathBuf {
        self.resolve(self.config.membership_file.as_deref().unwrap_or(MEMBERSHIP_FILE.as_ref()))
    }

    /// Reads the file at `path`, relative to the config's directory.
    ///
    /// # Errors
    /// If the file is unreadable.
    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let path = self.resolve(path);
        fs::read(&path).map_err(Error::with_context(path.display()))
    }

    /// Reads the cluster's token from `token_file`.
    ///
    /// # Errors
    /// If the file is unreadable, or is not one line of at least 16 visible ASCII characters.
    pub fn read_token(&self) -> Result<String> {
        let bytes = self.read(&self.config.token_file)?;
        let token = bytes.trim_ascii();
        if token.len() < MIN_TOKEN_BYTES || !token.iter().all(u8::is_ascii_graphic) {
            return Err(Error::invalid_file(
                &self.resolve(&self.config.token_file),
                "a token is one line of at least 16 ASCII characters, without spaces",
            ));
        }
        Ok(String::from_utf8_lossy(token).into())
    }
}

/// Validates a member's address, without resolving it.
///
/// # Errors
/// If `text` is not `host:port` with a nonzero port.
pub fn parse_member_address(text: &str) -> Result<String, &'static str> {
    const MAX_ADDRESS_BYTES: usize = 300;
    if text.len() <= MAX_ADDRESS_BYTES
        && !text.contains('@')
        && let Ok(authority) = text.parse::<hyper::http::uri::Authority>()
        && !authority.host().is_empty()
        && authority.port_u16().is_some_and(|port| port > 0)
    {
        return Ok(text.into());
    }
    Err("a member's address must be host:port")
}
