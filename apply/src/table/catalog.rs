//! The stored table options, joined with the program's merge functions.

use std::sync::Arc;

use applyonce_audit::{Limits, Value};
use foldhash::HashMap;

use super::options::{MergeFunction, TableOptions};
use crate::error::{Error, Result};
use crate::merge::{Arithmetic, MergeFn, ResolvedFunction, Rules, ValueResolver};
use crate::storage::{Key, Keyspace, StoredTable, StoredTables, ValueFiles, keys};

/// The merge functions that a program provides, by table and name.
#[derive(Clone)]
pub struct MergeFunctions {
    by_name: HashMap<(Box<str>, Box<str>), Arc<MergeFn>>,
    resolve_value: Arc<ValueResolver>,
}

/// For tables whose functions are never called.
impl Default for MergeFunctions {
    fn default() -> Self {
        let resolve_value = Arc::new(|_: &Value| Err(Error::DamagedRow("merge operand")));
        Self { by_name: HashMap::default(), resolve_value }
    }
}

impl MergeFunctions {
    /// No functions yet. Their large arguments will be read from `values`.
    pub fn new(values: &Arc<ValueFiles>) -> Self {
        let values = Arc::clone(values);
        let resolve_value = Arc::new(move |value: &Value| values.resolve(value));
        Self { by_name: HashMap::default(), resolve_value }
    }

    pub fn insert(&mut self, table: &str, options: &TableOptions) {
        if let (Some(name), Some(call)) = (options.merge_function(), &options.merge_call) {
            self.by_name.insert((table.into(), name.into()), Arc::clone(call));
        }
    }

    fn find(&self, table: &str, name: &str) -> Option<Arc<MergeFn>> {
        let provided = self.by_name.get(&(table.into(), name.into())).cloned();
        provided.or_else(|| MergeFunction::built_in(name).map(|function| function.call))
    }
}

/// One table's options in the commit path.
#[derive(Clone)]
pub struct Table {
    pub is_update_only: bool,
    pub function: Option<ResolvedFunction>,
    pub stub_fields: Vec<Box<str>>,
    pub is_cache: bool,
}

static DEFAULT_TABLE: Table =
    Table { is_update_only: false, function: None, stub_fields: Vec::new(), is_cache: false };

impl Table {
    #[inline]
    pub fn rules(&self) -> Rules<'_> {
        let Self { is_update_only, function, stub_fields, is_cache } = self;
        Rules {
            is_update_only: *is_update_only,
            function: function.as_ref(),
            stub_fields,
            is_cache: *is_cache,
            arithmetic: Arithmetic::Exact,
        }
    }
}

/// The options of every table. Clones share them.
#[derive(Clone, Default)]
pub struct Tables {
    /// By the prefix of the table's record keys.
    by_prefix: Arc<HashMap<Key, Table>>,
}

impl Tables {
    pub fn new(stored: &StoredTables, functions: &MergeFunctions, limits: Limits) -> Self {
        let mut by_prefix = HashMap::default();
        for (table, options) in &stored.0 {
            let function = options.merge_function.as_ref().map(|name| ResolvedFunction {
                table: table.clone(),
                name: name.clone(),
                is_commutative: options.is_commutative,
                call: functions.find(table, name),
                limits,
                resolve_value: Arc::clone(&functions.resolve_value),
            });
            let StoredTable { is_update_only, is_cache, stub_fields, .. } = options.clone();
            let prefix = Keyspace::Records.build_key(table, &[]);
            by_prefix.insert(prefix, Table { is_update_only, function, stub_fields, is_cache });
        }
        Self { by_prefix: Arc::new(by_prefix) }
    }

    /// For readers, which call no merge function.
    pub fn without_functions(stored: &StoredTables) -> Self {
        Self::new(stored, &MergeFunctions::default(), Limits::default())
    }

    /// The table of the record with key `record`.
    #[inline]
    pub fn get(&self, record: &[u8]) -> &Table {
        if self.by_prefix.is_empty() {
            return &DEFAULT_TABLE;
        }
        self.by_prefix.get(keys::get_table_tombstone_key(record)).unwrap_or(&DEFAULT_TABLE)
    }

    /// Fails if the program lacks the merge function of any table.
    pub fn check_functions(&self) -> Result<(), Error> {
        let functions = self.by_prefix.values().filter_map(|table| table.function.as_ref());
        let missing = functions.filter(|function| function.call.is_none());
        match missing.min_by_key(|function| &function.table) {
            Some(function) => Err(function.build_missing_error()),
            None => Ok(()),
        }
    }
}
