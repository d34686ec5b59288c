//! A reference model of the merge rule: it sorts all writes by stamp and applies them in order.
//! It shares no logic with the store.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use applyonce::{
    Edit, FieldsRef, Op, Record, RequestToken, ResidencyRef, State, Store, TableOptions,
    Transaction, Value, Version, Write,
};

use crate::tables;

/// A table and a key.
pub type RecordKey = (String, Vec<u8>);

/// What one key holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    /// The state that a read returns.
    pub state: State,
    /// The fields, by name.
    pub fields: BTreeMap<String, Value<'static>>,
    /// The nodes of the residency, sorted.
    pub residency: Vec<String>,
    /// The expiry.
    pub expires_at: Option<Version>,
}

impl Contents {
    /// Copies `fields` and `residency`.
    pub fn new(state: State, fields: FieldsRef, residency: ResidencyRef) -> Self {
        let fields = fields.iter().map(|(name, value)| (name.into(), value.into_owned())).collect();
        let residency = residency.iter().map(String::from).collect();
        Self { state, fields, residency, expires_at: None }
    }

    /// Copies the contents of `record`.
    pub fn of(record: &Record) -> Self {
        let contents =
            Self::new(record.state(), record.fields().unwrap_or_default(), record.residency());
        Self { expires_at: record.expires_at(), ..contents }
    }

    fn empty(state: State) -> Self {
        Self::new(state, FieldsRef::default(), ResidencyRef::default())
    }

    fn exists(&self) -> bool {
        matches!(self.state, State::Live | State::Stub)
    }

    /// `is_cancelled` returns whether a later edit with the same request token replaces one.
    fn apply_write(
        &mut self,
        version: Version,
        write: &Write,
        is_cancelled: impl Fn(&str, RequestToken) -> bool,
    ) {
        if !matches!(write.op, Op::Publish(_)) && self.expires_at.is_some_and(|at| at <= version) {
            *self = Self::empty(State::Deleted);
        }
        match write.op {
            Op::Put { fields, residency } => *self = Self::new(State::Live, fields, residency),
            Op::Invalidate { fields, residency } => {
                *self = Self::new(State::Stub, fields, residency);
            }
            Op::Delete | Op::Truncate => *self = Self::empty(State::Deleted),
            Op::Forget { .. } | Op::Erased { .. } => *self = Self::empty(State::Forgotten),
            Op::Relocate(nodes) => self.residency = nodes.iter().map(String::from).collect(),
            Op::Publish(_) => {}
            Op::Patch(_) if tables::is_update_only(write.table) && !self.exists() => return,
            Op::Patch(patch) => {
                self.state = if self.exists() { self.state } else { State::Live };
                for (name, edit) in patch.iter() {
                    let old = self.fields.remove(name);
                    let is_cancelled = edit.token().is_some_and(|token| is_cancelled(name, token));
                    let new = match edit {
                        Edit::Set(value) => Some(value.into_owned()),
                        Edit::Unset => None,
                        Edit::Add(_) if is_cancelled => Some(add_exactly(old, &Value::Int(0))),
                        Edit::Add(addend) => Some(add_exactly(old, &addend.amount.into())),
                        Edit::Max(bound) => Some(keep_extreme(old, bound, Ordering::Greater)),
                        Edit::Min(bound) => Some(keep_extreme(old, bound, Ordering::Less)),
                        Edit::Merge(..) if is_cancelled => old,
                        Edit::Merge(operand, _) => {
                            tables::merge(write.table, old.as_ref(), &operand).or(old)
                        }
                    };
                    self.fields.extend(new.map(|value| (name.into(), value)));
                }
            }
        }
        if let Some(expires_at) = write.expires_at {
            self.expires_at = Some(expires_at).filter(|at| at.0 > 0);
        }
    }

    fn as_seen_by(&self, node: &str, now: Version, stub_fields: &[String]) -> Self {
        let expires_at = self.expires_at;
        if !self.exists() {
            Self::empty(self.state)
        } else if expires_at.is_some_and(|at| at <= now) {
            Self { expires_at, ..Self::empty(State::Expired) }
        } else if self.residency.is_empty() || self.residency.iter().any(|name| name == node) {
            self.clone()
        } else {
            let mut fields = self.fields.clone();
            fields.retain(|name, _| stub_fields.contains(name));
            Self { state: State::Relocated, fields, ..self.clone() }
        }
    }
}

/// The expected state after a set of distinct transactions.
#[derive(Debug, Default)]
pub struct Model {
    /// Every key that was written.
    pub keys: BTreeMap<RecordKey, Contents>,
    /// The version of each forget marker.
    pub markers: BTreeMap<RecordKey, Version>,
    /// The records of which a scan compares only the stub fields where a store lacks the body.
    pub losable_bodies: BTreeSet<RecordKey>,
}

impl Model {
    /// Runs the writes of `transactions` in stamp order.
    pub fn of<'a>(transactions: impl IntoIterator<Item = &'a Transaction>) -> Self {
        let mut writes = Vec::new();
        for transaction in transactions {
            let header = transaction.header();
            for (index, write) in transaction.writes().enumerate() {
                let (version, is_forget) = match write.op {
                    Op::Erased { forgotten_at } => (forgotten_at, true),
                    op => (get_version(transaction, &write), matches!(op, Op::Forget { .. })),
                };
                writes.push(((version, is_forget, header.origin, header.log_key, index), write));
            }
        }
        writes.sort_by_key(|(stamp, _)| *stamp);

        let mut model = Self::default();
        for (_, write) in writes.iter().filter(|(_, write)| write.op != Op::Truncate) {
            model.keys.insert(get_record_key(write), Contents::empty(State::Absent));
        }
        for (index, &((version, is_forget, ..), write)) in writes.iter().enumerate() {
            let is_cancelled = |field: &str, token: RequestToken| {
                let later = writes[index + 1..].iter();
                later.take_while(|(stamp, _)| stamp.0 < token.until).any(|(_, other)| {
                    get_record_key(other) == get_record_key(&write)
                        && has_token(other, field, token)
                })
            };
            if write.op == Op::Truncate {
                let table = model.keys.iter_mut().filter(|((table, _), _)| table == write.table);
                table.for_each(|(_, contents)| contents.apply_write(version, &write, is_cancelled));
            }
            model
                .keys
                .entry(get_record_key(&write))
                .and_modify(|contents| contents.apply_write(version, &write, is_cancelled));
            model.markers.extend(is_forget.then(|| (get_record_key(&write), version)));
        }
        model
    }

    /// Asserts that point reads, markers and a scan of `store` all agree with the model.
    #[track_caller]
    pub fn assert_matches(&self, store: &Store) {
        let view = store.view();
        let options = view.table_options().unwrap();
        let horizon = view.horizon().unwrap().effective;
        for (record_key @ (table, key), contents) in &self.keys {
            let record = view.get(table, key).unwrap();
            let expected = contents.as_seen_by(
                store.node(),
                view.expired_through(),
                &get_stub_fields(&options, table),
            );
            // Collection turns a tombstone, or a record that expired below the horizon, into nothing.
            let is_collected = horizon.is_some()
                && matches!(record.state(), State::Absent | State::Deleted)
                && (expected.expires_at.is_none_or(|at| Some(at) <= horizon))
                && matches!(
                    expected.state,
                    State::Absent | State::Deleted | State::Forgotten | State::Expired
                );
            if !is_collected {
                assert_eq!(Contents::of(&record), expected, "{record:?}");
            }
            let marker = view.forgotten_at(table, key).unwrap();
            assert_eq!(marker.as_ref(), self.markers.get(record_key), "the marker of {record:?}");
        }
        self.assert_has_records(store);
    }

    /// Asserts that a scan of `store` agrees with the model, which collection does not change.
    #[track_caller]
    pub fn assert_has_records(&self, store: &Store) {
        let [scanned, expected] = self.list_scanned_and_expected(store);
        assert_eq!(scanned, expected);
    }

    /// Whether a scan of `store` agrees with the model.
    pub fn has_records(&self, store: &Store) -> bool {
        let [scanned, expected] = self.list_scanned_and_expected(store);
        scanned == expected
    }

    fn list_scanned_and_expected(&self, store: &Store) -> [Vec<(RecordKey, Contents)>; 2] {
        let view = store.view();
        let now = view.expired_through();
        let options = view.table_options().unwrap();
        let scanned = view.records().map(Result::unwrap);
        let scanned: Vec<_> = scanned
            .map(|record| ((record.table().into(), record.key().into()), Contents::of(&record)))
            .collect();
        let existing = self.keys.iter().filter(|(_, contents)| {
            contents.exists() && contents.expires_at.is_none_or(|at| at > now)
        });
        let existing: Vec<_> = existing
            .map(|(record_key @ (table, key), contents)| {
                let stub_fields = get_stub_fields(&options, table);
                let mut expected = contents.as_seen_by(store.node(), now, &stub_fields);
                if self.losable_bodies.contains(record_key)
                    && expected.state != State::Relocated
                    && view.get(table, key).unwrap().lacks_body()
                {
                    expected.state = State::Stub;
                    expected.fields.retain(|name, _| stub_fields.contains(name));
                }
                (record_key.clone(), expected)
            })
            .collect();
        [scanned, existing]
    }

    /// Asserts that `logged` is `delivered` without no-ops, and erased where a marker covers it.
    #[track_caller]
    pub fn assert_logged_as(&self, delivered: &Transaction, logged: &Transaction) {
        assert_eq!(logged.header(), delivered.header());
        let expected = remove_no_ops(delivered);
        assert_eq!(logged.writes().count(), expected.len(), "{logged:?}");
        for (found, write) in logged.writes().zip(expected) {
            let is_covered =
                self.markers.get(&get_record_key(&write)) >= Some(&get_version(delivered, &write));
            if is_covered && write.op.has_payload() {
                assert!(matches!(found.op, Op::Erased { .. }), "{found:?} should be erased");
                assert_eq!(Write { op: write.op, expires_at: write.expires_at, ..found }, write);
            } else {
                assert_eq!(found, write);
            }
        }
    }
}

fn get_stub_fields(options: &BTreeMap<String, TableOptions>, table: &str) -> Vec<String> {
    options
        .get(table)
        .into_iter()
        .flat_map(TableOptions::get_stub_fields)
        .map(String::from)
        .collect()
}

fn has_token(write: &Write, field: &str, token: RequestToken) -> bool {
    let Op::Patch(patch) = write.op else { return false };
    patch.iter().any(|(name, edit)| {
        name == field && edit.token().is_some_and(|other| other.hash == token.hash)
    })
}

fn keep_extreme(old: Option<Value<'static>>, bound: Value, kept: Ordering) -> Value<'static> {
    let Some(old) = old.filter(|old| !old.is_null()) else { return bound.into_owned() };
    match to_hundredths(&old) {
        Some(current) if to_hundredths(&bound).unwrap().cmp(&current) == kept => bound.into_owned(),
        _ => old,
    }
}

/// Fixed-point arithmetic in hundredths, which is all the precision that the streams use.
fn add_exactly(old: Option<Value<'static>>, amount: &Value) -> Value<'static> {
    let old = old.filter(|old| *old != Value::Json("null".into())).unwrap_or(Value::Int(0));
    let Some(hundredths) = to_hundredths(&old) else { return old };
    let sum = hundredths + to_hundredths(amount).unwrap();
    let sign = if sum < 0 { "-" } else { "" };
    let text = format!("{sign}{}.{:02}", sum.abs() / 100, sum.abs() % 100);
    Value::json(text.trim_end_matches('0').trim_end_matches('.')).unwrap().into_owned()
}

fn to_hundredths(value: &Value) -> Option<i128> {
    match value {
        Value::Int(number) => Some(i128::from(*number) * 100),
        Value::Json(text) => {
            let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
            assert!(fraction.len() <= 2 || whole.parse::<i128>().is_err(), "{text} is too precise");
            format!("{whole}{fraction:0<2}").parse().ok()
        }
        Value::Bytes(_) => None,
    }
}

/// Finds repeated writes by a backward search, unlike the store.
fn remove_no_ops(transaction: &Transaction) -> Vec<Write<'_>> {
    let mut kept: Vec<Write> = Vec::new();
    for write in transaction.writes() {
        let is_on_key = |earlier: &&Write| match earlier.op {
            Op::Publish(_) => false,
            Op::Truncate => earlier.table == write.table,
            _ => get_record_key(earlier) == get_record_key(&write),
        };

        let is_repeat = (kept.iter().rfind(is_on_key)).is_some_and(|last| {
            (last.op, last.expires_at) == (write.op, write.expires_at)
                && get_version(transaction, last) == get_version(transaction, &write)
        });
        if !(is_repeat && matches!(write.op, Op::Delete | Op::Invalidate { .. } | Op::Relocate(_)))
        {
            kept.push(write);
        }
    }
    kept
}

fn get_record_key(write: &Write) -> RecordKey {
    (write.table.into(), write.key.into())
}

fn get_version(transaction: &Transaction, write: &Write) -> Version {
    let header = transaction.header();
    write.version.or(header.version).unwrap_or(Version(header.log_key.0))
}
