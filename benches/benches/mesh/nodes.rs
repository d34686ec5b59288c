//! Three nodes with a write quorum of two, written to over HTTP.

use applyonce_benches::Result;
use applyonce_benches::cluster::{Cluster, HttpClient};
use hyper::Method;

use crate::load::{Client, Server};

impl Server for Cluster {
    type Client = HttpClient;

    /// One connection per client, because HTTP/1.1 does not multiplex.
    async fn connect(&self, count: usize) -> Result<Vec<HttpClient>> {
        self.wait_for_replication().await?;
        let mut clients = Vec::new();
        for _ in 0..count {
            clients.push(self.connect_to(0).await?);
        }
        Ok(clients)
    }
}

impl Client for HttpClient {
    /// A write that misses its quorum returns 202, which fails the run.
    async fn put(&mut self, key: &str, value: &str) -> Result<()> {
        let path = format!("/v1/tables/rows/records/{key}");
        let body = format!(r#"{{"v":"{value}"}}"#);
        self.send(Method::PUT, &path, body).await.map(drop)
    }
}
