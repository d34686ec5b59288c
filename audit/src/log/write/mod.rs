//! Appending, group commit, pruning and rewriting.

pub(super) mod appender;
pub(super) mod frame_builder;
pub(super) mod group;
pub(super) mod lookup;
pub(super) mod preallocation;
pub(super) mod pruning;
pub(super) mod replacement;
pub(super) mod rewrite;
pub(super) mod writer;
