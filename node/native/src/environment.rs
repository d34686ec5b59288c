//! Releasing what one JavaScript thread has left open when it ends. RocksDB's threads must not
//! outlive its static objects, and a terminated worker must not keep a store locked.

use std::cell::RefCell;
use std::sync::Arc;

use napi::Env;
use napi_derive::napi;

use crate::failure::{Result, catch_panic};
use crate::pipe::PipeThread;
use crate::registry::StoreReference;

#[derive(Default)]
struct Resources {
    has_cleanup_hook: bool,
    stores: Vec<Arc<StoreReference>>,
    pipes: Vec<Arc<PipeThread>>,
}

thread_local! {
    static RESOURCES: RefCell<Resources> = RefCell::default();
}

pub fn register_store(env: &Env, store: &Arc<StoreReference>) -> Result<()> {
    update_resources(env, |resources| {
        resources.stores.retain(|store| !store.is_released());
        resources.stores.push(Arc::clone(store));
    })
}

pub fn register_pipe(env: &Env, pipe: &Arc<PipeThread>) -> Result<()> {
    update_resources(env, |resources| {
        resources.pipes.retain(|pipe| !pipe.is_finished());
        resources.pipes.push(Arc::clone(pipe));
    })
}

fn update_resources(env: &Env, update: impl FnOnce(&mut Resources)) -> Result<()> {
    RESOURCES.with_borrow_mut(|resources| {
        if !resources.has_cleanup_hook {
            env.add_env_cleanup_hook((), |()| release_resources())?;
            resources.has_cleanup_hook = true;
        }
        update(resources);
        Ok(())
    })
}

/// Closes this thread's pipes and stores, and waits for them. `process.exit` runs no cleanup hook
/// on the main thread, so JavaScript calls this too.
#[napi]
pub fn release_resources() {
    let (stores, pipes) = RESOURCES.with_borrow_mut(|resources| {
        (std::mem::take(&mut resources.stores), std::mem::take(&mut resources.pipes))
    });
    pipes.iter().for_each(|pipe| pipe.disconnect());
    for store in stores {
        // Every acknowledged commit is durable without the final checkpoint.
        let _ = catch_panic(|| store.release());
    }
    pipes.iter().for_each(|pipe| pipe.join());
}
