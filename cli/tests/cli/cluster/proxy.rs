//! A loopback proxy in front of each member's mesh port, which counts and can throttle its traffic.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use super::nodes::Cluster;

#[derive(Default)]
pub struct MeshProxy {
    forwarded_bytes: AtomicU64,
    /// For each direction of each connection; 0 for no limit.
    bytes_per_second: AtomicU64,
}

impl MeshProxy {
    /// Must precede the start of the nodes. The proxy's threads end with the test process.
    pub fn install(cluster: &Cluster, node_count: u16) -> Arc<Self> {
        let proxy = Arc::new(Self::default());
        for member in 1..=node_count {
            let mesh_port = cluster.client(member).port + 1;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let direct = format!("n{member} = \"127.0.0.1:{mesh_port}\"");
            let proxied = format!("n{member} = \"{}\"", listener.local_addr().unwrap());
            (1..=node_count)
                .for_each(|node| cluster.edit_config(node, |text| text.replace(&direct, &proxied)));
            let proxy = Arc::clone(&proxy);
            thread::spawn(move || proxy.accept_connections(&listener, mesh_port));
        }
        proxy
    }

    pub fn get_forwarded_bytes(&self) -> u64 {
        self.forwarded_bytes.load(Ordering::Relaxed)
    }

    pub fn throttle(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second, Ordering::Relaxed);
    }

    fn accept_connections(self: Arc<Self>, listener: &TcpListener, mesh_port: u16) {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, mesh_port)) else { continue };
            let reverse = (server.try_clone().unwrap(), client.try_clone().unwrap());
            for (source, destination) in [(client, server), reverse] {
                let proxy = Arc::clone(&self);
                thread::spawn(move || {
                    // Either end can close at any time.
                    let _ = proxy.forward(&source, &destination);
                    let _ = destination.shutdown(Shutdown::Write);
                });
            }
        }
    }

    fn forward(&self, mut source: &TcpStream, mut destination: &TcpStream) -> io::Result<()> {
        destination.set_nodelay(true)?;
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = source.read(&mut buffer)?;
            if length == 0 {
                return Ok(());
            }
            destination.write_all(&buffer[..length])?;
            self.forwarded_bytes.fetch_add(length as u64, Ordering::Relaxed);
            let rate = self.bytes_per_second.load(Ordering::Relaxed);
            if rate > 0 {
                thread::sleep(Duration::from_secs_f64(length as f64 / rate as f64));
            }
        }
    }
}
