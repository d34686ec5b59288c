//! The origins of local writes: the node's name, `~`, and 16 random hexadecimal digits.

use applyonce_audit::{Limits, Origin};

/// The origin of the local writes of `node` that has the random suffix `number`.
pub fn build_local_origin(node: &str, number: u64) -> Origin {
    let suffix = format!("~{number:016x}");
    let node = &node[..node.floor_char_boundary(Limits::NAME_BYTES - suffix.len())];
    format!("{node}{suffix}").as_str().into()
}

/// Whether `origin` has the form of a local origin of `node`.
pub fn is_local_origin(origin: &str, node: &str) -> bool {
    origin != node && get_origin_node(origin) == node
}

/// The node whose local writes have this origin; for any other origin, the origin itself.
pub fn get_origin_node(origin: &str) -> &str {
    match origin.rsplit_once('~') {
        Some((node, suffix)) if suffix.len() == 16 => node,
        _ => origin,
    }
}
