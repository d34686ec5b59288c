//! Shard names and scopes, which are paths of `/`-separated segments.

use applyonce::Limits;

use crate::{Error, Result};

pub(crate) fn validate_path(path: &str) -> Result<()> {
    let max_bytes = Limits::NAME_BYTES;
    if path.len() > max_bytes || path.split('/').any(str::is_empty) {
        let path: String = path.chars().take(max_bytes).collect();
        return Err(Error::Invalid(format!(
            "{path:?} is not a path of up to {max_bytes} bytes with no empty segment"
        )));
    }
    Ok(())
}

/// Whether `path` equals `shard` or its leading segments.
pub(crate) fn path_covers(path: &str, shard: &str) -> bool {
    shard.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
