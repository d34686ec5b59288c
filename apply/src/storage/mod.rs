//! How a store's state is laid out in its directory and in the engine's rows.

mod cache_usage;
mod change_entry;
mod change_log;
mod cursors;
mod directory;
mod expiries;
mod fenced;
mod forgets;
mod import_gaps;
mod io_context;
mod iteration;
mod journal;
pub mod keys;
mod large_values;
mod markers;
pub mod metadata;
mod operands;
mod position;
mod progress;
mod receipt_cache;
mod receipts;
mod record_copy;
mod records;
mod replicated_versions;
mod table_filter;
mod tables;
mod transfers;
mod validation;

pub use cache_usage::{CountedTables, RecordUsage, TableUsage, check_usage_row};
pub use change_entry::{CHANGE_ENTRY, ChangeEntry, Image, StoredChange};
pub use change_log::{
    CHANGE_CURSOR_SUFFIX, ChangeBounds, ChangeHead, UnloggedChanges, build_change_cursor_key,
    decode_change_cursor, generate_epoch, read_change_cursors,
};
pub use cursors::{INVALID_POSITION, build_cursor_key, read_cursors};
pub use directory::{
    LockedDirectory, Manifest, ScratchEngine, StagingEngine, StoreDirectory, create_directory,
};
pub use expiries::{ExpiryWatermark, build_expiry_key, parse_expiry_key, update_expiry_entry};
pub use fenced::{FencedRange, FencedRanges};
pub use forgets::{ForgetBacklog, ForgetLocation, ForgetPositionBound, StoredForget};
pub use import_gaps::ImportGaps;
pub use io_context::IoContext;
pub use iteration::{Keyed, for_each_row, has_row, merge_join, scan_by_record};
pub use journal::{Journal, MetadataRow, append_row, build_metadata_row, decode_local_entry};
pub use keys::{Key, Keyspace, OperandKey};
pub use large_values::{
    FileReader, LoggedValueBytes, NewValue, VALUE_CHUNK_BYTES, ValueFiles, ValueOwner, ValuePin,
    ValueSeparator, ValueWriter, list_entry_references, replace_transaction_values,
};
pub use markers::{decode_marker, erase_covered, erase_write, read_marker, redact_entry};
pub use metadata::{
    HookVersions, Horizon, LogBounds, Meta, PendingLogEntry, RestoreCount, Retention,
    StoredVersionUnit,
};
pub use operands::{OperandRows, ReadOnlyOperands, TokenUses};
pub use position::PositionOffset;
pub use progress::Progress;
pub use receipt_cache::ReceiptCache;
pub use receipts::{
    are_all_origins, decode_receipt, find_receipt_interval, has_more_receipts, has_receipts,
    iter_intervals, read_receipts,
};
pub use record_copy::{OperandMap, RecordCopy, delete_operands, has_received, join_copies};
pub use records::{read_row, truncate_row, truncate_table};
pub use replicated_versions::ReplicatedVersions;
pub use table_filter::TableFilter;
pub use tables::{StoredTable, StoredTables};
pub use transfers::{
    OldestDroppedBody, PartialReplica, TransferKind, TransferScan, build_transfer_row,
    find_transfer_row, request_body_purge,
};
pub use validation::{check_record_key, check_row, check_stamp};
