//! The options of `open` and of a table.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use applyonce::{Builder, Lmdb, MergeFunction, Retention, Store, TableOptions, Versions};
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};

const VERSION_UNITS: [Versions; 5] = [
    Versions::FloatMilliseconds,
    Versions::Milliseconds,
    Versions::Clock,
    Versions::Nanoseconds,
    Versions::Sequence,
];

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OpenOptions {
    pub node: Option<String>,
    pub engine: Option<String>,
    pub version_unit: Option<String>,
    tables: Option<BTreeMap<String, TableConfig>>,
    follower: Option<bool>,
    pub partial_replica: Option<bool>,
    buffer_bytes: Option<usize>,
    block_cache_bytes: Option<usize>,
    purge_delay_ms: Option<u64>,
    retention: Option<RetentionConfig>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RetentionConfig {
    bytes: u64,
    cap_bytes: u64,
}

impl OpenOptions {
    pub fn to_builder(&self, path: &Path) -> Result<Builder> {
        let mut builder = Store::builder(path).default_versions(Versions::FloatMilliseconds);
        if let Some(node) = &self.node {
            builder = builder.node(node);
        }
        builder = self.select_engine(builder)?;
        if let Some(name) = &self.version_unit {
            let unit = VERSION_UNITS.into_iter().find(|unit| unit.name() == name);
            builder = builder.versions(unit.ok_or_else(|| {
                let names = VERSION_UNITS.map(Versions::name);
                Failure::invalid(format!("versionUnit is {name:?}; expected one of {names:?}"))
            })?);
        }
        for (table, config) in self.tables.iter().flatten() {
            builder = builder.table(table, config.to_options()?);
        }
        if self.follower == Some(true) {
            builder = builder.follower();
        }
        if let Some(bytes) = self.buffer_bytes {
            builder = builder.buffer_bytes(bytes);
        }
        if let Some(milliseconds) = self.purge_delay_ms {
            builder = builder.purge_delay(Duration::from_millis(milliseconds));
        }
        if let Some(RetentionConfig { bytes, cap_bytes }) = self.retention {
            builder = builder.retention(Retention { bytes, cap_bytes });
        }
        Ok(builder)
    }

    fn select_engine(&self, builder: Builder) -> Result<Builder> {
        match (self.engine.as_deref(), self.block_cache_bytes) {
            #[cfg(feature = "rocksdb")]
            (Some("rocksdb"), cache_bytes) => {
                use applyonce::RocksDb;
                let options = cache_bytes.map(RocksDb::recommended_options);
                Ok(builder.engine(options.map(RocksDb::with_options).unwrap_or_default()))
            }
            #[cfg(not(feature = "rocksdb"))]
            (Some("rocksdb"), _) => Err(applyonce::Error::MissingEngine("rocksdb".into()).into()),
            (_, Some(_)) => Err(Failure::invalid("blockCacheBytes needs engine \"rocksdb\"")),
            (Some("lmdb"), None) => Ok(builder.engine(Lmdb::default())),
            (Some(name), None) => Err(Failure::invalid(format!(
                "engine is {name:?}; expected \"lmdb\" or \"rocksdb\""
            ))),
            (None, None) => Ok(builder),
        }
    }

    /// Checks that each option that is set here equals the one that the store is open with.
    pub fn check_matches(&self, open: &Self) -> Result<()> {
        let open = serde_json::to_value(open)?;
        let requested = serde_json::to_value(self)?;
        for (name, value) in requested.as_object().into_iter().flatten() {
            if !value.is_null() && *value != open[name] {
                let message = format!(
                    "this process has the store open with {name} = {}, not {value}",
                    open[name]
                );
                return Err(Failure::new("ERR_MISMATCH", message));
            }
        }
        Ok(())
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct TableConfig {
    update_only: bool,
    capture_changes: bool,
    merge: Option<String>,
    stub_fields: Vec<String>,
    cache: bool,
    budget_bytes: Option<u64>,
}

impl TableConfig {
    pub fn to_options(&self) -> Result<TableOptions> {
        let mut options = TableOptions::new()
            .set_update_only(self.update_only)
            .set_capture_changes(self.capture_changes)
            .stub_fields(&self.stub_fields)
            .set_cache(self.cache)
            .set_budget_bytes(self.budget_bytes);
        if let Some(name) = &self.merge {
            let unknown = || Failure::invalid(format!("merge is {name:?}, which is not built in"));
            options = options.merge(MergeFunction::built_in(name).ok_or_else(unknown)?);
        }
        Ok(options)
    }
}
