//! The host's own database: its column families and its row format.

use applyonce::changes::{ChangeBatch, ChangePosition};
use applyonce::{BoxError, Record};
use rocksdb::{
    BottommostLevelCompaction, ColumnFamily, CompactOptions, DB, IteratorMode, Options, WriteBatch,
};

type Result<T = ()> = std::result::Result<T, BoxError>;

const ACCOUNTS: &str = "accounts";
const META: &str = "meta";
const POSITION_KEY: &str = "position";
/// Present from a forget until the compaction that removes its bytes.
const ERASURE_KEY: &str = "erasure pending";
const COPY_BATCH_BYTES: usize = 1 << 20;

/// A row of the `accounts` column family.
pub struct Account {
    /// How many changes the row has had. A change that was applied twice would show here.
    pub change_count: u64,
    pub balance: i64,
    pub owner: String,
}

impl Account {
    pub fn from_record(record: &Record, change_count: u64) -> Self {
        let balance = record.field("balance").and_then(|value| value.as_int()).unwrap_or(0);
        let owner = record.field("owner").and_then(|value| Some(value.as_str()?.to_string()));
        Self { change_count, balance, owner: owner.unwrap_or_default() }
    }

    fn encode(&self) -> Vec<u8> {
        let numbers = [self.change_count.to_be_bytes(), self.balance.to_be_bytes()];
        [numbers.as_flattened(), self.owner.as_bytes()].concat()
    }

    fn decode(row: &[u8]) -> Result<Self> {
        let (change_count, row) = row.split_first_chunk().ok_or("truncated account row")?;
        let (balance, owner) = row.split_first_chunk().ok_or("truncated account row")?;
        Ok(Self {
            change_count: u64::from_be_bytes(*change_count),
            balance: i64::from_be_bytes(*balance),
            owner: str::from_utf8(owner)?.into(),
        })
    }
}

pub struct Database(DB);

impl Database {
    pub fn open(directory: &str) -> Result<Self> {
        let mut options = Options::default();
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        Ok(Self(DB::open_cf(&options, directory, [ACCOUNTS, META])?))
    }

    fn get_family(&self, name: &str) -> &ColumnFamily {
        self.0.cf_handle(name).expect("`open` created it")
    }

    pub fn get_account(&self, key: &[u8]) -> Result<Option<Account>> {
        self.0.get_cf(self.get_family(ACCOUNTS), key)?.as_deref().map(Account::decode).transpose()
    }

    pub fn scan_accounts(&self) -> impl Iterator<Item = Result<(Box<[u8]>, Account)>> {
        self.0.iterator_cf(self.get_family(ACCOUNTS), IteratorMode::Start).map(|row| {
            let (key, value) = row?;
            Ok((key, Account::decode(&value)?))
        })
    }

    /// The position in the change feed that the rows reflect.
    pub fn load_position(&self) -> Result<Option<ChangePosition>> {
        let bytes = self.0.get_cf(self.get_family(META), POSITION_KEY)?;
        Ok(bytes.as_deref().map(ChangePosition::from_bytes).transpose()?)
    }

    pub fn save_position(&self, position: ChangePosition) -> Result {
        Ok(self.0.put_cf(self.get_family(META), POSITION_KEY, position.to_bytes())?)
    }

    /// Writes the changes and their position in one `WriteBatch`, so a crash keeps both or neither.
    /// It needs no sync: whatever a power loss takes back, the feed yields again.
    pub fn apply_changes(&self, changes: &ChangeBatch) -> Result {
        let mut batch = WriteBatch::default();
        for change in &changes.changes {
            if change.new.exists() {
                let change_count =
                    self.get_account(change.key())?.map_or(0, |old| old.change_count);
                let account = Account::from_record(&change.new, change_count + 1);
                batch.put_cf(self.get_family(ACCOUNTS), change.key(), account.encode());
            } else {
                batch.delete_cf(self.get_family(ACCOUNTS), change.key());
            }
            if change.is_forget {
                batch.put_cf(self.get_family(META), ERASURE_KEY, []);
            }
        }
        batch.put_cf(self.get_family(META), POSITION_KEY, changes.position.to_bytes());
        Ok(self.0.write(batch)?)
    }

    /// Replaces all rows. There is no position until the last batch, so a crash means starting over.
    pub fn replace_accounts(
        &self,
        records: impl Iterator<Item = applyonce::Result<Record>>,
        position: ChangePosition,
    ) -> Result {
        let mut batch = WriteBatch::default();
        batch.delete_cf(self.get_family(META), POSITION_KEY);
        // The changes that were missed may include forgets.
        batch.put_cf(self.get_family(META), ERASURE_KEY, []);
        batch.delete_range_cf(self.get_family(ACCOUNTS), vec![], vec![u8::MAX; 1025]);
        for record in records {
            let record = record?;
            let account = Account::from_record(&record, 0);
            batch.put_cf(self.get_family(ACCOUNTS), record.key(), account.encode());
            if batch.size_in_bytes() >= COPY_BATCH_BYTES {
                self.0.write(std::mem::take(&mut batch))?;
            }
        }
        batch.put_cf(self.get_family(META), POSITION_KEY, position.to_bytes());
        Ok(self.0.write(batch)?)
    }

    /// Makes the rows durable, and removes forgotten values from the files.
    pub fn sync_and_erase(&self) -> Result {
        if self.0.get_cf(self.get_family(META), ERASURE_KEY)?.is_some() {
            // The write-ahead log is deleted once every column family has been flushed.
            for name in [ACCOUNTS, META] {
                self.0.flush_cf(self.get_family(name))?;
            }
            let mut options = CompactOptions::default();
            options.set_bottommost_level_compaction(BottommostLevelCompaction::Force);
            let unbounded = None::<&[u8]>;
            self.0.compact_range_cf_opt(self.get_family(ACCOUNTS), unbounded, unbounded, &options);
            // The compaction returns no status, but a failed one makes this write fail.
            self.0.delete_cf(self.get_family(META), ERASURE_KEY)?;
        }
        Ok(self.0.flush_wal(true)?)
    }
}
