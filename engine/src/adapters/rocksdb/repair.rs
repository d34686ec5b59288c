//! Repairing what RocksDB leaves in its directory after a failed ingestion or a failed open.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rocksdb::{DB, Options};

use crate::Result;

/// Opens the database without creating or modifying any file.
pub(super) fn open_for_reading(options: &Options, directory: &Path) -> Result<DB, rocksdb::Error> {
    let mut options = options.clone();
    options.create_if_missing(false);
    DB::open_for_read_only(&options, directory, false)
}

/// If the `MANIFEST` names a table that is missing, links `incoming_path` under that name.
///
/// When the sync of its `MANIFEST` fails, RocksDB deletes its link to the ingested table, although
/// the `MANIFEST` may already name it. The database would be corrupt from the next open on.
pub(super) fn restore_ingested_table(
    options: &Options,
    directory: &Path,
    incoming_path: &Path,
) -> Result<()> {
    if !incoming_path.try_exists()? {
        return Ok(());
    }
    let Some(table_path) = find_missing_table(options, directory) else { return Ok(()) };
    // Opening for writing syncs the directory, and `incoming_path` stays until that has succeeded.
    fs::hard_link(incoming_path, &table_path)?;
    // RocksDB checks a table's size and unique id against the `MANIFEST` when it loads it, so
    // another table's absence is not concealed.
    if let Err(error) = open_for_reading(options, directory) {
        fs::remove_file(&table_path)?;
        return Err(error.into());
    }
    tracing::warn!(table = %table_path.display(), "restored a table after a failed ingestion");
    Ok(())
}

/// Opening loads only some tables, so a missing one shows either in its error or in the file list.
fn find_missing_table(options: &Options, directory: &Path) -> Option<PathBuf> {
    let names = match open_for_reading(options, directory) {
        Ok(db) => Vec::from_iter(db.live_files().ok()?.into_iter().map(|table| table.name)),
        Err(error) => Vec::from_iter(error.as_ref().split([' ', ':']).map(String::from)),
    };
    let file_names = names.iter().filter_map(|name| name.rsplit('/').next());
    let table_names = file_names.filter(|name| name.ends_with(".sst"));
    let mut paths = table_names.map(|name| directory.join(name));
    paths.find(|path| path.try_exists().is_ok_and(|exists| !exists))
}

/// Each open starts an info log and a write-ahead log, and only a successful one deletes older ones.
/// Opens are retried every second, so their files would accumulate while the disk fails.
pub(super) fn remove_files_of_failed_open(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let extension = path.extension().unwrap_or_default();
        let is_empty_wal = extension == "log" && path.metadata()?.len() == 0;
        if is_empty_wal || extension == "dbtmp" || path.ends_with("LOG") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
