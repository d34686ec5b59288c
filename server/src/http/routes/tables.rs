//! The routes that list tables and show their options.

use applyonce::Store;
use hyper::Uri;

use crate::api::is_reserved;
use crate::http::app::State;
use crate::http::error::Result;
use crate::http::response;
use crate::http::target::{self, Query};
use crate::tables::{TableList, TableStatus};

pub async fn list_tables(app: State, uri: Uri) -> Result {
    Query::parse(&uri, &[])?;
    app.check_readable().await?;
    let mut list = app.read(|store: &Store| TableList::read(&store.view())).await?;
    list.tables.retain(|status| !is_reserved(&status.table));
    Ok(response::ok(&list))
}

pub async fn get_table(app: State, uri: Uri) -> Result {
    Query::parse(&uri, &[])?;
    let table = target::parse_table(&uri)?;
    app.check_readable().await?;
    let status = app.read(move |store: &Store| TableStatus::read(&store.view(), &table)).await?;
    Ok(response::ok(&status))
}
