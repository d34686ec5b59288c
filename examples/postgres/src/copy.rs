//! Copies tables through an import: at the first start, and whenever one has changed.

use applyonce::{Fields, Import, Store, Transaction};

use crate::error::{Error, Result};
use crate::log_line;
use crate::server::Server;
use crate::snapshot::Snapshot;
use crate::state::{COPY_ORIGIN, State, build_receipts};
use crate::table::{Catalog, Table};

/// Makes the store's tables those of `catalog`. After an interruption it starts again.
pub fn refresh_tables(
    store: &Store,
    server: &mut Server<'_>,
    state: &mut State,
    catalog: Catalog,
) -> Result {
    state.copy_lsns.retain(|name, _| catalog.tables.get(name) == state.tables.get(name));
    let lacks_copy = |name: &str| !state.copy_lsns.contains_key(name);
    let outdated_names: Vec<_> =
        state.tables.keys().filter(|name| lacks_copy(name)).cloned().collect();
    let tables_to_copy: Vec<_> =
        catalog.tables.values().filter(|table| lacks_copy(&table.name)).collect();
    if outdated_names.is_empty() && tables_to_copy.is_empty() {
        return Ok(());
    }
    state.tables.extend(catalog.tables.clone());
    state.save(store)?;

    let mut import = store.import(COPY_ORIGIN)?;
    let mut last_lsn = server.flush_lsn;
    if !tables_to_copy.is_empty() {
        let copy_lsn = match copy_rows(server, &tables_to_copy, &mut import) {
            Ok(copy_lsn) => copy_lsn,
            Err(error @ Error::Server(_)) => {
                check_tables_unchanged(server, &tables_to_copy, &catalog)?;
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        last_lsn = copy_lsn.saturating_sub(1);
        for table in tables_to_copy {
            state.copy_lsns.insert(table.name.clone(), copy_lsn);
            state.file_nodes.insert(table.name.clone(), catalog.storage[&table.name].file_node);
        }
    }
    // The truncates have a version between the old rows' and the new rows'. So they can be applied
    // last, and a reader never finds a table empty.
    if !outdated_names.is_empty() {
        import.flush()?;
        truncate_tables(store, &outdated_names, server.flush_lsn)?;
    }
    state.file_nodes.retain(|name, _| catalog.tables.contains_key(name));
    state.tables = catalog.tables;
    state.finish_import(import, &build_receipts(COPY_ORIGIN, last_lsn))
}

/// Adds every row of `tables` to `import`, and returns the first LSN that the snapshot excludes.
fn copy_rows(server: &Server<'_>, tables: &[&Table], import: &mut Import) -> Result<u64> {
    let names: Vec<_> = tables.iter().map(|table| &*table.name).collect();
    log_line(&format!("copying {}", names.join(", ")));
    let mut snapshot = Snapshot::open(
        &server.connection_strings.replication,
        &server.upstream.publication,
        tables,
    )?;
    let copy_lsn = snapshot.lsn;
    for table in tables {
        let mut row_number = 0;
        snapshot.for_each_row(table, |row| {
            row_number += 1;
            let key = table.build_insert_key(&row, 0, row_number);
            let fields: Fields = table.name_values(row).collect();
            let transaction = Transaction::new(COPY_ORIGIN, copy_lsn.saturating_sub(1));
            match import.add(&transaction.put(&table.name, key, fields)) {
                Err(applyonce::Error::Invalid(cause)) => {
                    Err(Error::from_exceeded_limit(&table.name, copy_lsn, cause))
                }
                result => Ok(result?),
            }
        })?;
    }
    Ok(copy_lsn)
}

/// Concurrent DDL fails a copy with the same errors as permanent faults do. So a failed copy is
/// retried only if one of its `tables` now differs from `old_catalog`.
fn check_tables_unchanged(server: &mut Server, tables: &[&Table], old_catalog: &Catalog) -> Result {
    let new_catalog = server.read_catalog()?;
    for Table { name, .. } in tables {
        if new_catalog.tables.get(name) != old_catalog.tables.get(name)
            || new_catalog.storage.get(name) != old_catalog.storage.get(name)
        {
            return Err(Error::ChangedDuringCopy(name.clone()));
        }
    }
    Ok(())
}

fn truncate_tables(store: &Store, names: &[String], lsn: u64) -> Result {
    let mut transaction = Transaction::new(COPY_ORIGIN, lsn);
    for name in names {
        transaction = transaction.truncate(name);
    }
    let mut source = store.source(COPY_ORIGIN)?.without_horizon();
    source.submit(&transaction)?;
    source.flush()?;
    Ok(())
}
