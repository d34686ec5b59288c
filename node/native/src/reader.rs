//! Synchronous reads, of the latest durable commit or of one view.

use applyonce::{Error, Record, Store, Value, Versions, View, engine};
use napi::bindgen_prelude::{BufferSlice, Either};
use napi::{Env, JsString};
use napi_derive::napi;

use crate::failure::{Failure, Result, check_injected_panic, run_export};
use crate::input::Input;
use crate::output::{Output, get_body, get_unnamed_value, load_values};
use crate::scan::Cursor;

#[napi]
pub struct Reader {
    source: Source,
    unit: Versions,
}

enum Source {
    Latest(Store),
    View(View),
    Released,
}

impl Reader {
    pub fn of_store(store: &Store) -> Self {
        Self { source: Source::Latest(store.clone()), unit: store.versions() }
    }

    pub fn of_view(view: View, unit: Versions) -> Self {
        Self { source: Source::View(view), unit }
    }

    fn get_view(&self) -> Result<View> {
        match &self.source {
            Source::Latest(store) => Ok(store.view()),
            Source::View(view) => Ok(view.clone()),
            Source::Released => Err(Error::Engine(engine::Error::ViewExpired).into()),
        }
    }

    /// Reads the record whose table and key are encoded at the start of `address`.
    fn read_record(&self, address: &[u8]) -> Result<Record> {
        let mut input = Input::new(address, self.unit);
        let table = input.take_text()?;
        let key = input.take_bytes()?;
        check_injected_panic(table);
        let record = match &self.source {
            Source::Latest(store) => store.get(table, key)?,
            _ => self.get_view()?.get(table, key)?,
        };
        load_values(&record)?;
        Ok(record)
    }
}

#[napi]
impl Reader {
    /// The record's value as JSON, or as bytes if it is opaque.
    #[napi]
    pub fn get<'env>(
        &self,
        env: &'env Env,
        address: &[u8],
    ) -> napi::Result<Option<Either<JsString<'env>, BufferSlice<'env>>>> {
        run_export(|| {
            let record = self.read_record(address)?;
            if !record.exists() {
                return Ok(None);
            }
            let body = get_body(&record).ok_or_else(|| {
                let state = record.state().name();
                let message = format!(
                    "the record's state is {state:?}, so its body is not on this node; \
                     getEntry returns what is"
                );
                Failure::new("ERR_NO_BODY", message)
            })?;
            if let Some(Value::Bytes(bytes)) = get_unnamed_value(body) {
                return Ok(Some(Either::B(BufferSlice::copy_from(env, bytes)?)));
            }
            let mut output = Output::new(self.unit);
            output.write_record_value(body);
            Ok(Some(Either::A(output.into_js_string(env)?)))
        })
    }

    #[napi]
    pub fn get_entry(&self, address: &[u8]) -> napi::Result<String> {
        run_export(|| {
            let mut output = Output::new(self.unit);
            output.write_entry_with_revision(&self.read_record(address)?);
            Ok(output.finish())
        })
    }

    #[napi]
    pub fn open_cursor(&self, query: String) -> napi::Result<Cursor> {
        run_export(|| Cursor::open(&self.get_view()?, serde_json::from_str(&query)?, self.unit))
    }

    #[napi]
    pub fn create_view(&self) -> napi::Result<Reader> {
        run_export(|| Ok(Self::of_view(self.get_view()?, self.unit)))
    }

    /// Drops the view without waiting for garbage collection.
    #[napi]
    pub fn release(&mut self) {
        self.source = Source::Released;
    }
}
