//! The set of nodes that serve a record's body.

use std::collections::BTreeSet;

use super::named::{self, named_list};

named_list! {
    /// The set of nodes that serve a record's body; empty means all. Collect it from their names.
    Residency, ResidencyRef
}

impl<N: AsRef<str> + Ord> FromIterator<N> for Residency {
    fn from_iter<I: IntoIterator<Item = N>>(nodes: I) -> Self {
        Self(named::encode(BTreeSet::from_iter(nodes).into_iter().map(|node| (node, ()))))
    }
}

impl<'a> ResidencyRef<'a> {
    /// The nodes, in byte order.
    pub fn iter(self) -> impl Iterator<Item = &'a str> {
        named::iter(self.0).map(|(node, ())| node)
    }

    /// Whether `node` serves the body.
    pub fn includes(self, node: &str) -> bool {
        self.is_empty() || self.iter().any(|resident| resident == node)
    }
}
