//! A handler of JSON lines on SQLite: an insert into a log table, and an upsert of each record.

use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use applyonce::{Fields, Version};
use rusqlite::{Connection, OptionalExtension};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{CACHE_BYTES, Handler, StoredRecord};
use crate::Result;
use crate::workload::TABLE;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = 16384;
    CREATE TABLE log (origin TEXT, log_key INTEGER, line BLOB, PRIMARY KEY (origin, log_key))
        WITHOUT ROWID;
    CREATE TABLE records (tab TEXT, key BLOB, version INTEGER, fields TEXT, PRIMARY KEY (tab, key))
        WITHOUT ROWID;";
const LOG: &str = "INSERT OR IGNORE INTO log VALUES (?, ?, ?)";
const UPSERT: &str = "
    INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET version = excluded.version, fields = excluded.fields WHERE excluded.version > version";
const SELECT: &str = "SELECT version, fields FROM records WHERE tab = ? AND key = ?";

#[derive(Deserialize)]
struct Line<'a> {
    origin: &'a str,
    log_key: i64,
    version: i64,
    writes: Vec<Put<'a>>,
}

#[derive(Deserialize)]
struct Put<'a> {
    table: &'a str,
    #[serde(with = "applyonce::json::key")]
    key: Vec<u8>,
    fields: &'a RawValue,
}

pub struct Sqlite(Mutex<Connection>);

impl Sqlite {
    pub fn open(directory: &Path) -> Result<Self> {
        let connection = Connection::open(directory.join("store.sqlite"))?;
        connection.execute_batch(SCHEMA)?;
        connection.pragma_update(None, "cache_size", -(CACHE_BYTES as i64 >> 10))?;
        Ok(Self(connection.into()))
    }

    fn lock_connection(&self) -> Result<MutexGuard<'_, Connection>> {
        Ok(self.0.lock().map_err(|_| "a commit panicked")?)
    }
}

impl Handler for Sqlite {
    fn commit(&self, lines: &[&[u8]]) -> Result<usize> {
        let mut connection = self.lock_connection()?;
        let mut applied = 0;
        let commit = connection.transaction()?;
        let mut log = commit.prepare(LOG)?;
        let mut upsert = commit.prepare(UPSERT)?;
        for text in lines {
            let line: Line = serde_json::from_slice(text)?;
            if log.execute((line.origin, line.log_key, text))? == 1 {
                for put in line.writes {
                    upsert.execute((put.table, put.key, line.version, put.fields.get()))?;
                }
                applied += 1;
            }
        }
        drop((log, upsert));
        commit.commit()?;
        Ok(applied)
    }

    fn get_record(&self, key: &[u8]) -> Result<Option<StoredRecord>> {
        let row = self.lock_connection()?.query_row(SELECT, (TABLE, key), |row| row.try_into());
        let stored = |(version, fields): (i64, String)| {
            Ok(StoredRecord {
                version: Version(version as u64),
                fields: Fields::from_json(&fields)?,
            })
        };
        row.optional()?.map(stored).transpose()
    }

    fn checkpoint(&self) -> Result<()> {
        Ok(self.lock_connection()?.execute_batch("PRAGMA wal_checkpoint(RESTART)")?)
    }

    fn warm_up(&self) -> Result<usize> {
        self.checkpoint()?;
        let count = "SELECT count(fields) FROM records";
        Ok(self.lock_connection()?.query_row(count, (), |row| row.get::<_, u32>(0))? as usize)
    }
}
