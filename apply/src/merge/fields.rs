//! A record's fields in decoded form, so that they can be edited individually.

use std::collections::BTreeMap;

use applyonce_audit::Fields;

use super::fold::Field;
use super::history::History;
use super::row::Row;

pub struct FieldTable<'a> {
    /// In order of name, as the row has them.
    stored: Vec<(&'a str, Field<'a>)>,
    /// The new fields. Inserting many of them into `stored` would take quadratic time.
    added: BTreeMap<&'a str, Field<'a>>,
}

impl<'a> FieldTable<'a> {
    /// Decodes the fields of `row`, which must be [retained](Row::retained).
    pub fn from_row(row: &Row<'a>) -> Self {
        let mut stored = Vec::with_capacity(16);
        let mut histories = row.histories().peekable();
        let build_unset_field =
            |(name, history): (&'a str, History<'a>)| (name, history.into_field(None));
        for (name, value) in row.fields.iter() {
            while let Some(unset) = histories.next_if(|(other, _)| *other < name) {
                stored.push(build_unset_field(unset));
            }
            let field = match histories.next_if(|(other, _)| *other == name) {
                Some((_, history)) => history.into_field(Some(value)),
                None => Field::from_value(Some(value)),
            };
            stored.push((name, field));
        }
        stored.extend(histories.map(build_unset_field));
        Self { stored, added: BTreeMap::new() }
    }

    pub fn entry(&mut self, name: &'a str) -> &mut Field<'a> {
        match self.stored.binary_search_by_key(&name, |(name, _)| name) {
            Ok(index) => &mut self.stored[index].1,
            Err(_) => self.added.entry(name).or_default(),
        }
    }

    pub fn get(&self, name: &str) -> Option<&Field<'a>> {
        match self.stored.binary_search_by_key(&name, |(name, _)| name) {
            Ok(index) => Some(&self.stored[index].1),
            Err(_) => self.added.get(name),
        }
    }

    /// All fields, in order of name.
    pub fn as_sorted_mut(&mut self) -> &mut [(&'a str, Field<'a>)] {
        if !self.added.is_empty() {
            self.stored.extend(std::mem::take(&mut self.added));
            self.stored.sort_by_key(|(name, _)| *name);
        }
        &mut self.stored
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.stored.retain(|(name, _)| is_kept(name));
        self.added.retain(|name, _| is_kept(name));
    }

    /// The encoded values and histories.
    pub fn encode(mut self, histories_capacity: usize) -> (Fields, Vec<u8>) {
        let sorted_fields = &*self.as_sorted_mut();
        let mut histories = Vec::with_capacity(histories_capacity);
        for (name, field) in sorted_fields {
            if field.replaced.is_some() || field.fold.count > 0 {
                History::of(field).append_to(&mut histories, name);
            }
        }
        let values =
            sorted_fields.iter().filter_map(|(name, field)| Some((*name, field.value.as_ref()?)));
        (Fields::from_sorted(values), histories)
    }
}
