//! Writing a transaction as JSON text.

use applyonce::{Edit, FieldsRef, Op, PatchRef, Transaction, Value, Write};

use super::{COMPUTED_INDEX_PREFIX, Output, get_unnamed_value};

impl Output {
    /// Writes `transaction` in the form that `apply` takes.
    pub fn write_transaction(&mut self, transaction: &Transaction) {
        let header = transaction.header();
        self.write_object(|output| {
            output.write_identity_members(&header.identity());
            output.write_optional_number("prev", header.prev.map(|prev| prev.0));
            output.write_optional_number("version", header.version.map(|version| version.0));
            if header.provenance != Default::default() {
                output.begin_member("provenance").write_object(|output| {
                    if let Some(actor) = header.provenance.actor {
                        output.begin_member("actor").write_plain(actor);
                    }
                    if let Some(client_time) = header.provenance.client_time {
                        output.begin_member("clientTime").write_plain(client_time);
                    }
                });
            }
            output.begin_member("writes").write_array(|output| {
                for write in transaction.writes() {
                    output.begin_item().write_object(|output| output.write_write_members(&write));
                }
            });
        });
    }

    fn write_write_members(&mut self, write: &Write) {
        self.begin_member("op").write_plain(write.op.name());
        self.begin_member("table").write_plain(write.table);
        if write.op != Op::Truncate {
            self.begin_member("key").write_key(write.key);
        }
        self.write_optional_number("version", write.version.map(|version| version.0));
        self.write_optional_number("expiresAt", write.expires_at.map(|version| version.0));
        if write.is_projected {
            self.begin_member("projected").write_plain(true);
        }
        match write.op {
            Op::Put { fields, residency } | Op::Invalidate { fields, residency } => {
                self.write_payload_members(fields);
                self.write_residency(residency);
            }
            Op::Publish(fields) => self.write_payload_members(fields),
            Op::Patch(patch) => self.write_patch_members(patch),
            Op::Relocate(residency) => {
                self.begin_member("residency").write_plain(Vec::from_iter(residency.iter()));
            }
            Op::Forget { requestor, basis } => {
                self.begin_member("requestor").write_plain(requestor);
                self.begin_member("basis").write_plain(basis);
            }
            Op::Erased { forgotten_at } => {
                self.begin_member("forgottenAt").write_number(forgotten_at.0);
            }
            Op::Delete | Op::Truncate => {}
        }
    }

    fn write_payload_members(&mut self, fields: FieldsRef) {
        let name = if get_unnamed_value(fields).is_some() { "value" } else { "fields" };
        self.begin_member(name).write_record_value(fields);
        let entries = fields
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix(COMPUTED_INDEX_PREFIX)?, value)));
        self.write_named_values("index", entries.collect());
    }

    fn write_patch_members(&mut self, patch: PatchRef) {
        let mut groups = ["set", "add", "max", "min", "merge", "index"].map(|name| (name, vec![]));
        let [(_, set), (_, add), (_, max), (_, min), (_, merge), (_, index)] = &mut groups;
        let mut unset = Vec::new();
        for (name, edit) in patch.iter() {
            match edit {
                Edit::Set(value) => match name.strip_prefix(COMPUTED_INDEX_PREFIX) {
                    Some(index_name) => index.push((index_name, value)),
                    None => set.push((name, value)),
                },
                Edit::Unset => unset.push(name),
                Edit::Add(addend) => add.push((name, addend.amount.into())),
                Edit::Max(value) => max.push((name, value)),
                Edit::Min(value) => min.push((name, value)),
                Edit::Merge(value, _) => merge.push((name, value)),
            }
        }
        for (group_name, values) in groups {
            self.write_named_values(group_name, values);
        }
        if !unset.is_empty() {
            self.begin_member("unset").write_plain(unset);
        }
    }

    fn write_named_values(&mut self, member_name: &str, values: Vec<(&str, Value)>) {
        if values.is_empty() {
            return;
        }
        self.begin_member(member_name).write_object(|output| {
            for (name, value) in &values {
                output.begin_member(name).write_value(value);
            }
        });
    }
}
