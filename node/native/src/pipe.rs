//! A job on its own thread that JavaScript drives one request at a time: a feed or a stream.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;

use applyonce::Error;
use napi::Env;
use napi::bindgen_prelude::Object;
use napi_derive::napi;
use parking_lot::Mutex;

use crate::environment::register_pipe;
use crate::failure::{Result, catch_panic, run_export};
use crate::promise::{Responder, Response, spawn_thread};

struct Request {
    chunk: Option<Vec<u8>>,
    responder: Responder,
}

/// The job's end of a pipe.
pub struct Endpoint {
    requests: Receiver<Request>,
    /// The responder of the request that is being served.
    current: Option<Responder>,
}

impl Endpoint {
    /// Waits for a request and returns its chunk. Fails if the pipe is closed.
    pub fn receive(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let request = self.requests.recv().map_err(|_| Error::Closed)?;
        self.current = Some(request.responder);
        Ok(request.chunk)
    }

    pub fn respond(&mut self, response: Response) {
        if let Some(responder) = self.current.take() {
            responder.respond(Ok(response));
        }
    }

    /// Whether the pipe has been closed. JavaScript sends no request while one is being served.
    pub fn is_closed(&self) -> bool {
        matches!(self.requests.try_recv(), Err(TryRecvError::Disconnected))
    }
}

pub struct PipeThread {
    sender: Mutex<Option<Sender<Request>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl PipeThread {
    pub fn disconnect(&self) {
        self.sender.lock().take();
    }

    pub fn is_finished(&self) -> bool {
        self.thread.lock().as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn join(&self) {
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

#[napi]
pub struct Pipe {
    thread: Arc<PipeThread>,
}

impl Pipe {
    /// Starts `job`. Once it has returned, each request gets its error or an empty response.
    pub fn start(
        env: &Env,
        job: impl FnOnce(&mut Endpoint) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (sender, requests) = mpsc::channel();
        let thread = spawn_thread(move || {
            let mut endpoint = Endpoint { requests, current: None };
            let result = catch_panic(|| job(&mut endpoint)).map(|()| Response::default());
            let later = endpoint.requests.into_iter().map(|request| request.responder);
            for responder in endpoint.current.into_iter().chain(later) {
                responder.respond(result.clone());
            }
        })?;
        let thread = PipeThread { sender: Some(sender).into(), thread: Some(thread).into() };
        let pipe = Self { thread: Arc::new(thread) };
        register_pipe(env, &pipe.thread)?;
        Ok(pipe)
    }
}

#[napi]
impl Pipe {
    #[napi]
    pub fn request<'env>(
        &self,
        env: &'env Env,
        chunk: Option<&[u8]>,
    ) -> napi::Result<Object<'env>> {
        run_export(|| {
            let sender = self.thread.sender.lock().clone().ok_or(Error::Closed)?;
            let (responder, promise) = Responder::create(env)?;
            let request = Request { chunk: chunk.map(<[u8]>::to_vec), responder };
            sender.send(request).map_err(|_| Error::Closed)?;
            Ok(promise)
        })
    }

    /// Makes the job fail at its next request.
    #[napi]
    pub fn close(&self) {
        self.thread.disconnect();
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.thread.disconnect();
    }
}
