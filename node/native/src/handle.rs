//! One JavaScript thread's handle to a store.

use std::path::Path;
use std::sync::Arc;

use applyonce::{Error, Store, Transaction};
use napi::Env;
use napi::bindgen_prelude::{Buffer, Object};
use napi_derive::napi;

use crate::command::Command;
use crate::commit::CommitQueue;
use crate::environment::register_store;
use crate::failure::{Result, run_export};
use crate::feed::{ChangeQuery, LogQuery, serve_changes};
use crate::input::Input;
use crate::output::Output;
use crate::pipe::Pipe;
use crate::promise::{Responder, Response, spawn_task};
use crate::reader::Reader;
use crate::registry::StoreReference;
use crate::transfer::Transfer;

#[napi]
pub struct Handle {
    reference: Arc<StoreReference>,
    /// `None` once closed, so that the queue's thread and the engine's cache do not wait for
    /// garbage collection.
    open: Option<(Store, CommitQueue)>,
}

#[napi]
pub fn open_handle(
    env: &Env,
    path: String,
    options: String,
    max_queued_bytes: f64,
) -> napi::Result<Handle> {
    run_export(|| {
        let options = serde_json::from_str(&options)?;
        let (reference, store) = StoreReference::acquire(Path::new(&path), options)?;
        let reference = Arc::new(reference);
        let queue = register_store(env, &reference)
            .and_then(|()| CommitQueue::start(store.versions(), max_queued_bytes as usize))
            .inspect_err(|_| drop(reference.release()))?;
        Ok(Handle { reference, open: Some((store, queue)) })
    })
}

impl Handle {
    fn get_store(&self) -> Result<&Store> {
        Ok(&self.open.as_ref().ok_or(Error::Closed)?.0)
    }
}

#[napi]
impl Handle {
    #[napi]
    pub fn get_node(&self) -> napi::Result<String> {
        Ok(self.get_store()?.node().into())
    }

    #[napi]
    pub fn create_reader(&self) -> napi::Result<Reader> {
        Ok(Reader::of_store(self.get_store()?))
    }

    #[napi]
    pub fn submit<'env>(&self, env: &'env Env, batch: &[u8]) -> napi::Result<Object<'env>> {
        run_export(|| {
            let (store, queue) = self.open.as_ref().ok_or(Error::Closed)?;
            let (responder, promise) = Responder::create(env)?;
            queue.submit(store, batch, responder)?;
            Ok(promise)
        })
    }

    #[napi]
    pub fn run_command<'env>(
        &self,
        env: &'env Env,
        command: String,
        bytes: Option<&[u8]>,
    ) -> napi::Result<Object<'env>> {
        run_export(|| {
            let command: Command = serde_json::from_str(&command)?;
            let bytes = bytes.unwrap_or_default().to_vec();
            let store = self.get_store()?.clone();
            spawn_task(env, move || command.run(&store, &bytes))
        })
    }

    #[napi]
    pub fn start_transfer(&self, env: &Env, transfer: String) -> napi::Result<Pipe> {
        run_export(|| {
            let transfer: Transfer = serde_json::from_str(&transfer)?;
            let store = self.get_store()?.clone();
            Pipe::start(env, move |endpoint| transfer.run(&store, endpoint))
        })
    }

    #[napi]
    pub fn open_log(
        &self,
        env: &Env,
        query: String,
        receipts: Option<&[u8]>,
    ) -> napi::Result<Pipe> {
        run_export(|| {
            let query: LogQuery = serde_json::from_str(&query)?;
            let receipts = receipts.map(<[u8]>::to_vec);
            let store = self.get_store()?.clone();
            Pipe::start(env, move |endpoint| query.serve(&store, receipts, endpoint))
        })
    }

    /// Returns the feed's pipe, its first position, and the view that precedes it, if requested.
    #[napi]
    pub fn open_changes(
        &self,
        env: &Env,
        query: String,
    ) -> napi::Result<(Pipe, String, Option<Reader>)> {
        run_export(|| {
            let query: ChangeQuery = serde_json::from_str(&query)?;
            let (view, feed) = query.open_feed(self.get_store()?)?;
            let position = feed.position().to_string();
            let unit = self.get_store()?.versions();
            let pipe = Pipe::start(env, move |endpoint| {
                serve_changes(endpoint, feed, query.follow, unit)
            })?;
            Ok((pipe, position, view.map(|view| Reader::of_view(view, unit))))
        })
    }

    /// Converts a header and its writes to the wire encoding.
    #[napi]
    pub fn encode_transaction(&self, input: &[u8]) -> napi::Result<Buffer> {
        run_export(|| {
            let transaction = Input::new(input, self.get_store()?.versions()).take_transaction()?;
            self.get_store()?.limits().validate(transaction.as_bytes())?;
            Ok(transaction.as_bytes().to_vec().into())
        })
    }

    #[napi]
    pub fn decode_transaction(&self, encoded: &[u8]) -> napi::Result<String> {
        run_export(|| {
            // Field values are copied into the output, so they must be valid JSON.
            let transaction = Transaction::from(&self.get_store()?.limits().validate(encoded)?);
            let mut output = Output::new(self.get_store()?.versions());
            output.write_transaction(&transaction);
            Ok(output.finish())
        })
    }

    #[napi]
    pub fn close<'env>(&mut self, env: &'env Env) -> napi::Result<Object<'env>> {
        self.open = None;
        let reference = Arc::clone(&self.reference);
        run_export(|| spawn_task(env, move || reference.release().map(|()| Response::default())))
    }
}
