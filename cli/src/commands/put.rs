//! `applyonce put`, which replaces one record.

use applyonce::{Fields, Limits, Op, Residency, Version, Write};

use crate::error::Result;
use crate::output::Output;
use crate::record::{self, RecordArgs};
use crate::store::CreatableStore;

/// Replace one record, as a local write
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: CreatableStore,
    #[command(flatten)]
    record: RecordArgs,
    /// The record's fields as a JSON object, such as '{"name":"Ada","logins":1}'
    fields: String,
    /// When the record expires, in the store's version unit: by default microseconds since 1970
    #[arg(long, value_name = "VERSION")]
    expires_at: Option<u64>,
    /// The nodes that hold the record's body [default: all]
    #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
    residency: Vec<String>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let key = self.record.decode_key()?;
        let fields = Fields::from_json(&self.fields)?;
        let residency = Residency::from_iter(&self.residency);
        let op = Op::Put { fields: fields.as_ref(), residency: residency.as_ref() };
        let write = Write::new(&self.record.table, &key, op);
        let write = Write { expires_at: self.expires_at.map(Version), ..write };
        // Checked here too, so that a refused write does not create a store.
        Limits::default().check_write(&write)?;
        record::commit_write(self.store.open()?, write, output)
    }
}
