//! A cache of tokens with verified signatures. The fence checks everything else on each read.

use std::collections::BTreeMap;
use std::sync::Arc;

use applyonce_fence::{Fence, Grant};
use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::RwLock;

use super::error::Result;
use super::task::run_blocking;

const CAPACITY: usize = 4096;

/// Keyed by the token's hash, so that lookup timing reveals nothing about a token.
#[derive(Default)]
pub struct GrantCache(RwLock<BTreeMap<Vec<u8>, Arc<Grant>>>);

impl GrantCache {
    pub async fn verify(&self, fence: &Fence, token: &str) -> Result<Arc<Grant>> {
        let hash = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        if let Some(grant) = self.0.read().get(&hash) {
            return Ok(Arc::clone(grant));
        }
        let fence = fence.clone();
        let token = token.to_owned();
        let grant = Arc::new(run_blocking(move || Ok(fence.verify(&token)?)).await?);
        let mut grants = self.0.write();
        if grants.len() >= CAPACITY {
            // Evicting the successor of a hash approximates random eviction.
            let successor =
                grants.range(hash.clone()..).chain(grants.range::<Vec<u8>, _>(..)).next();
            if let Some(evicted) = successor.map(|(hash, _)| hash.clone()) {
                grants.remove(&evicted);
            }
        }
        grants.insert(hash, Arc::clone(&grant));
        Ok(grant)
    }
}
