//! The methods of [`Store`] that add and remove indexes and hooks.

use std::time::Instant;

use super::Store;
use crate::error::Result;
use crate::hook::Hook;
use crate::index::{Index, IndexCatalog};
use crate::storage::Meta;

impl Store {
    /// Creates `index` on this node unless it exists, and waits until it is built. Commits continue
    /// meanwhile. The store remembers the index, so every program maintains it, and resumes its
    /// build after a crash.
    ///
    /// # Errors
    ///
    /// As [`Index::validate`]; [`Error::InvalidIndex`](crate::Error::InvalidIndex) if the name has
    /// another definition; [`Error::UnknownIndex`](crate::Error::UnknownIndex) if it is dropped
    /// meanwhile; or a write error.
    pub fn create_index(&self, index: Index) -> Result<()> {
        self.create_index_until(&index, None)
    }

    /// As [`create_index`](Self::create_index), but leaves the build of a large table to
    /// [maintenance](Self::maintain). [`View::indexes`](crate::View::indexes) tells when it is
    /// ready.
    ///
    /// # Errors
    ///
    /// As [`create_index`](Self::create_index).
    pub fn create_index_in_background(&self, index: Index) -> Result<()> {
        self.create_index_until(&index, Some(Instant::now()))
    }

    pub(super) fn finish_index_rebuilds(&self) -> Result<()> {
        if self.inner.directory.locked.is_read_only() {
            return Ok(());
        }
        for index in self.inner.read(IndexCatalog::load)?.indexes {
            if index.is_rebuild && !index.is_ready() {
                self.create_index(index.definition)?;
            }
        }
        Ok(())
    }

    fn create_index_until(&self, index: &Index, deadline: Option<Instant>) -> Result<()> {
        index.validate()?;
        // This needs no write, so it also succeeds on a read-only store.
        let catalog = self.inner.read(IndexCatalog::load)?;
        if catalog.contains(index)? && catalog.get(&index.name)?.is_ready() {
            return self.inner.check_open();
        }
        let _span = tracing::info_span!("create_index", index = index.name).entered();
        self.inner
            .with_commit_lock_synced(|committer| committer.backfiller().declare_index(index))?;
        self.inner.run_backfill(deadline, |backfiller| backfiller.build_index(&index.name))?;
        Ok(())
    }

    /// Drops an index and deletes its entries, while commits continue. Returns whether the store
    /// had it.
    ///
    /// # Errors
    ///
    /// On a write error. If the index is gone by then, maintenance deletes the other entries.
    pub fn drop_index(&self, name: &str) -> Result<bool> {
        let is_dropped = self
            .inner
            .with_commit_lock_synced(|committer| committer.backfiller().drop_index(name))?;
        self.inner.delete_orphans()?;
        Ok(is_dropped)
    }

    /// Adds `hook` to the open store, or replaces the one with its name. If the store has no rows
    /// for its version and tables, this calls it for each existing record while commits continue.
    /// Those commits call it too. Its rows can be read once this returns.
    ///
    /// From then on, a program that lacks the hook can read but not write. After a crash during the
    /// backfill, the store has no such hook and deletes its rows.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) for a bad name;
    /// [`Error::MissingHook`](crate::Error::MissingHook) if the store has a higher version, or a
    /// backfill is needed while another hook is missing; [`Error::Hook`](crate::Error::Hook) if the
    /// backfill fails; or a write error. A failed backfill leaves the store without the hook, in
    /// any version.
    pub fn add_hook(&self, hook: Hook) -> Result<()> {
        hook.validate()?;
        self.inner.check_not_reentered()?;
        let _guard = self.inner.hook_changes.lock();
        let name = hook.name.clone();
        let mut unregistered = Some(hook);
        let mut replaced = None;
        // Commits would fail while the store lists a version that has been replaced, so the first
        // batch runs under the same lock as the registration.
        let reconciled = self.inner.run_backfill(None, |backfiller| {
            if let Some(hook) = unregistered.take() {
                replaced = Some(backfiller.register_hook(hook)?);
            }
            backfiller.reconcile_hooks()
        });
        let Some(replaced) = replaced else { return reconciled.map(drop) };
        self.inner.with_committer(|committer| {
            let result = match reconciled {
                Ok(_) if committer.has_hook(&name) => return Ok(()),
                Ok(_) => committer.check_writable(),
                Err(error) => Err(error),
            };
            committer.backfiller().restore_hook(&name, replaced);
            committer.backfiller().cancel_backfill()?;
            result
        })
    }

    /// Removes a hook and deletes its rows, while commits continue. The program need not have the
    /// hook. Returns whether the store had it.
    ///
    /// # Errors
    ///
    /// On a write error. If the hook is gone by then, maintenance deletes the other rows.
    pub fn retire_hook(&self, name: &str) -> Result<bool> {
        self.inner.check_not_reentered()?;
        let _guard = self.inner.hook_changes.lock();
        let is_retired = self
            .inner
            .with_commit_lock_synced(|committer| committer.backfiller().retire_hook(name))?;
        // The builder's other hooks may have waited for this one to be provided or retired.
        let reconciled = self.inner.run_backfill(None, |backfiller| {
            backfiller.unregister_hook(name);
            backfiller.reconcile_hooks()
        });
        if let Err(error) = reconciled {
            self.inner.with_committer(|committer| committer.backfiller().cancel_backfill())?;
            return Err(error);
        }
        Ok(is_retired)
    }
}
