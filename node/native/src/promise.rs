//! Promises that other threads settle.

use std::thread::{self, JoinHandle};

use napi::bindgen_prelude::{Buffer, Object};
use napi::{Env, JsDeferred};

use crate::failure::{Result, catch_panic};

/// What every promise of the addon resolves to: JSON text, bytes, both or neither.
#[derive(Clone, Default)]
pub struct Response {
    pub json: Option<String>,
    pub bytes: Option<Vec<u8>>,
}

impl Response {
    pub fn from_json(json: String) -> Self {
        Self { json: Some(json), bytes: None }
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self { json: None, bytes: Some(bytes) }
    }
}

type Resolution = (Option<String>, Option<Buffer>);
type Resolver = Box<dyn FnOnce(Env) -> napi::Result<Resolution> + Send>;

/// Settles one promise, and keeps its event loop alive until then. It does nothing if the promise's
/// worker has been terminated.
pub struct Responder(JsDeferred<Resolution, Resolver>);

impl Responder {
    pub fn create(env: &Env) -> Result<(Self, Object<'_>)> {
        let (deferred, promise) = env.create_deferred()?;
        Ok((Self(deferred), promise))
    }

    pub fn respond(self, result: Result<Response>) {
        match result {
            Ok(Response { json, bytes }) => {
                self.0.resolve(Box::new(|_| Ok((json, bytes.map(Buffer::from)))));
            }
            Err(failure) => self.0.reject(failure.into()),
        }
    }
}

pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    Ok(thread::Builder::new().name("applyonce-node".into()).spawn(work)?)
}

/// Runs `work` on a new thread. The libuv pool has only four, which a purge that waits for a backup
/// to a file could all block.
pub fn spawn_task(
    env: &Env,
    work: impl FnOnce() -> Result<Response> + Send + 'static,
) -> Result<Object<'_>> {
    let (responder, promise) = Responder::create(env)?;
    spawn_thread(move || responder.respond(catch_panic(work)))?;
    Ok(promise)
}
