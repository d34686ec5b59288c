//! Three members of etcd with default settings, written to through its gRPC interface. The one
//! call needed is made on HTTP/2 directly, which needs no `protoc` and minimizes the client's CPU time.

use applyonce_benches::{Result, cluster};
use applyonce_tests::Etcd;
use h2::client::SendRequest;
use hyper::Request;
use hyper::body::Bytes;

use crate::load::{Client, KEY_BYTES, Server, VALUE_BYTES};

/// A protobuf field: its tag, its length in one byte, and its contents.
const _: () = assert!(KEY_BYTES < 128 && VALUE_BYTES < 128);
const KEY_TAG: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 2 << 3 | 2;

impl Server for Etcd {
    type Client = GrpcClient;

    /// Clients write to the leader, which saves a hop, and share a connection as gRPC clients do.
    async fn connect(&self, count: usize) -> Result<Vec<GrpcClient>> {
        let stream = cluster::connect_tcp(self.port()).await?;
        let (connection, driver) = h2::client::handshake(stream).await?;
        tokio::spawn(driver);
        Ok(vec![GrpcClient(connection); count])
    }
}

#[derive(Clone)]
pub struct GrpcClient(SendRequest<Bytes>);

impl Client for GrpcClient {
    async fn put(&mut self, key: &str, value: &str) -> Result<()> {
        // Not compressed, the message's length, and a `PutRequest`.
        let mut frame = vec![0];
        frame.extend(((key.len() + value.len() + 4) as u32).to_be_bytes());
        for (tag, text) in [(KEY_TAG, key), (VALUE_TAG, value)] {
            frame.extend([tag, text.len() as u8]);
            frame.extend(text.as_bytes());
        }
        let request = Request::post("http://localhost/etcdserverpb.KV/Put")
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        std::future::poll_fn(|context| self.0.poll_ready(context)).await?;
        let (response, mut request_body) = self.0.send_request(request.body(())?, false)?;
        request_body.send_data(frame.into(), true)?;

        let (head, mut body) = response.await?.into_parts();
        while let Some(data) = body.data().await {
            body.flow_control().release_capacity(data?.len())?;
        }
        // A trailers-only error response has its status in the headers.
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        match trailers.get("grpc-status") {
            Some(status) if status == "0" => Ok(()),
            _ => Err(format!("etcd rejected a write: {trailers:?}").into()),
        }
    }
}
