//! Reads published tables at the snapshot of a temporary slot.

use std::collections::HashMap;

use pg_walstream::{parse_lsn, quote_ident, quote_literal};

use crate::connection::open_connection;
use crate::error::{Error, Result};
use crate::libpq::Connection;
use crate::server::{PREPARE_TABLES, query_tables, require_first_row, take_columns};
use crate::table::{Cell, Row, Table};

/// A read-only transaction. Dropping it releases its locks and its slot.
pub struct Snapshot {
    connection: Connection,
    /// The first LSN that the snapshot excludes.
    pub lsn: u64,
    /// The row filter of each table that can be copied, as SQL, by OID.
    row_filters: HashMap<u32, String>,
}

impl Snapshot {
    /// Takes a snapshot on a new replication connection, and locks `tables`. Fails if one of them
    /// is not the same in the snapshot.
    pub fn open(connection_string: &str, publication: &str, tables: &[&Table]) -> Result<Self> {
        let mut connection = open_connection(connection_string)?;
        let [pid] = require_first_row(connection.execute("SELECT pg_backend_pid()")?)?;
        connection.execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")?;
        let [_, lsn] = require_first_row(connection.execute(&format!(
            "CREATE_REPLICATION_SLOT applyonce_snapshot_{pid} TEMPORARY LOGICAL pgoutput \
             (SNAPSHOT 'use')"
        ))?)?;

        let names: Vec<_> = tables.iter().map(|table| format!("ONLY {}", table.name)).collect();
        connection.execute(&format!("LOCK {} IN ACCESS SHARE MODE NOWAIT", names.join(", ")))?;
        connection.execute(PREPARE_TABLES)?;
        let catalog = query_tables(&mut connection, publication)?;
        // The catalog's rows are those of the snapshot, but the two functions see the present. So
        // this omits a table that was renamed since, or truncated or rewritten, which would make it
        // appear empty.
        let rows = connection.execute(&format!(
            "SELECT class.oid, coalesce(rowfilter, 'true')
             FROM pg_publication_tables
             JOIN pg_namespace ON nspname = schemaname
             JOIN pg_class class ON (relnamespace, relname) = (pg_namespace.oid, tablename)
             WHERE pubname = {} AND relfilenode = pg_relation_filenode(class.oid)
                 AND class.oid::regclass::text = format('%I.%I', schemaname, tablename)",
            quote_literal(publication)?
        ))?;
        let mut row_filters = HashMap::new();
        for row in rows {
            let [oid, row_filter] = take_columns(row);
            row_filters.insert(oid.parse().map_err(|_| Error::Malformed("OID"))?, row_filter);
        }
        for &table in tables {
            let is_unchanged = catalog.tables.get(&table.name) == Some(table);
            if !is_unchanged || !row_filters.contains_key(&table.id) {
                return Err(Error::ChangedDuringCopy(table.name.clone()));
            }
        }
        Ok(Self { connection, lsn: parse_lsn(&lsn)?, row_filters })
    }

    /// Calls `visit` with each published row of `table`, which must be one of those locked.
    pub fn for_each_row(&mut self, table: &Table, mut visit: impl FnMut(Row) -> Result) -> Result {
        let columns = table.column_names().map(quote_ident).collect::<Result<Vec<_>, _>>()?;
        self.connection.execute(&format!(
            "COPY (SELECT {} FROM ONLY {} WHERE {}) TO STDOUT",
            columns.join(", "),
            table.name,
            self.row_filters[&table.id]
        ))?;
        let to_error = |cause| Error::from_row_error(cause, &format!("table {}", table.name));
        while let Some(line) = self.connection.read_copy_row().map_err(to_error)? {
            let line = line.strip_suffix(b"\n").ok_or(Error::Malformed("COPY row"))?;
            let values: Vec<_> = line.split(|&byte| byte == b'\t').map(unescape_value).collect();
            let cells = values.iter().map(|value| value.as_deref().map_or(Cell::Null, Cell::Text));
            visit(table.parse_row(cells)?)?;
        }
        Ok(())
    }
}

/// Decodes one value of `COPY TO`'s text format, which has no numeric escapes. NULL is `None`.
fn unescape_value(escaped: &[u8]) -> Option<Vec<u8>> {
    if escaped == br"\N" {
        return None;
    }
    let mut value = Vec::with_capacity(escaped.len());
    let mut bytes = escaped.iter().copied();
    while let Some(byte) = bytes.next() {
        if byte != b'\\' {
            value.push(byte);
            continue;
        }
        value.push(match bytes.next() {
            Some(b'b') => 0x08,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 0x0b,
            Some(b'f') => 0x0c,
            Some(b'r') => b'\r',
            other => other.unwrap_or(byte),
        });
    }
    Some(value)
}
