//! Detecting a hook or write closure that calls back into its own store.

use std::cell::RefCell;

use super::StoreInner;
use crate::error::{Error, Result};

thread_local! {
    /// The addresses of the stores whose commit lock this thread holds.
    static LOCKED_STORES: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// Records that the thread holds a commit lock, so that a hook or closure that calls back into its
/// store gets an error instead of a deadlock.
pub struct ReentrancyGuard;

impl ReentrancyGuard {
    pub fn new(inner: &StoreInner) -> Result<Self> {
        let address = std::ptr::from_ref(inner).addr();
        let try_insert = |held: &RefCell<Vec<usize>>| {
            let mut addresses = held.borrow_mut();
            if addresses.contains(&address) {
                return Err(Error::Reentered);
            }
            addresses.push(address);
            Ok(())
        };
        // During thread exit the list may already be destroyed, and then no lock is held.
        LOCKED_STORES.try_with(try_insert).unwrap_or(Ok(()))?;
        Ok(Self)
    }
}

impl Drop for ReentrancyGuard {
    fn drop(&mut self) {
        let _ = LOCKED_STORES.try_with(|held| held.borrow_mut().pop());
    }
}
