//! Members on loopback sockets, and the authentication of connections.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use applyonce::{InstallMode, State, Store, fields};
use applyonce_mesh::net::{Mesh, Tls, crypto_provider};
use applyonce_mesh::{Config, Error, Member};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;
use tokio::net::TcpListener;

const MESSAGES_ALPN: &str = "applyonce-messages/1";
const SNAPSHOT_ALPN: &str = "applyonce-snapshot/1";

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key, in PEM.
    fn issue(&self, name: &str) -> [String; 2] {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.0);
        [certificate.unwrap().pem(), key.serialize_pem()]
    }

    fn create_tls(&self, name: &str) -> Tls {
        let [certificate, key] = self.issue(name);
        Tls::from_pem(self.0.pem().as_bytes(), certificate.as_bytes(), key.as_bytes()).unwrap()
    }
}

/// Members `a`, `b` and `c`, of which the first few run.
struct Cluster {
    authority: Authority,
    members: Vec<Member>,
    running: Vec<Mesh>,
    _directory: TempDir,
}

impl Cluster {
    async fn start(running: usize, configure: fn(&mut Config)) -> Self {
        let authority = Authority::new();
        let directory = TempDir::new().unwrap();
        let mut listeners = Vec::new();
        let mut members = Vec::new();
        for name in ["a", "b", "c"] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            members.push(Member::new(name, listener.local_addr().unwrap().to_string()));
            listeners.push(listener);
        }
        let mut config = Config::new(members.clone());
        configure(&mut config);
        let start = |(Member { name, .. }, listener): (&Member, _)| {
            let store = Store::builder(directory.path().join(name)).node(name).open().unwrap();
            Mesh::start(store, config.clone(), listener, authority.create_tls(name)).unwrap()
        };
        let running = members.iter().zip(listeners).take(running).map(start).collect();
        Self { authority, members, running, _directory: directory }
    }

    /// Connects to `a`, sends `bytes`, and returns what it receives until `a` closes the
    /// connection.
    fn send_raw(
        &self,
        identity: Option<[String; 2]>,
        alpn_protocol: &str,
        bytes: &[u8],
    ) -> Vec<u8> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.0.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let mut config = match identity {
            None => builder.with_no_client_auth(),
            Some([certificate, key]) => {
                let certificate = CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap();
                let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
                builder.with_client_auth_cert(vec![certificate], key).unwrap()
            }
        };
        config.alpn_protocols = vec![alpn_protocol.into()];
        let connection = ClientConnection::new(Arc::new(config), "a".try_into().unwrap()).unwrap();
        let mut stream =
            StreamOwned::new(connection, TcpStream::connect(&self.members[0].address).unwrap());
        let mut received = Vec::new();
        // Most callers expect the connection to be rejected.
        let _ = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut received));
        received
    }
}

fn use_long_timeouts(config: &mut Config) {
    config.quorum_timeout = Duration::from_secs(60);
    config.barrier_timeout = Duration::from_secs(60);
    config.write_quorum = Some(3);
}

#[tokio::test(flavor = "multi_thread")]
async fn members_write_resync_and_forget_together() {
    let cluster = Cluster::start(3, use_long_timeouts).await;
    let [a, b, c] = cluster.running.as_slice() else { unreachable!() };
    a.ready().await;
    let large = vec![7; 20 << 20];
    let (_, quorum) = a.write(move |tx| tx.put("t", "k", fields! { "v": large })).await.unwrap();
    assert_eq!(quorum.map(|quorum| (quorum.quorum_met, quorum.acks)), Some((true, 3)));

    b.resync("c", InstallMode::Replace).await.unwrap();
    assert_eq!(b.store().view().digest().unwrap(), a.store().view().digest().unwrap());

    let forget = c.forget("t", b"k", "subject", "consent withdrawn").await.unwrap();
    assert_eq!((forget.acknowledged, forget.erased_on.len()), (true, 3));
    for member in &cluster.running {
        assert_eq!(member.store().get("t", "k").unwrap().state(), State::Forgotten);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_in_a_write_fails_that_write_alone() {
    let cluster = Cluster::start(1, |config| {
        config.write_quorum = Some(1);
        config.is_founder = true;
    })
    .await;
    let a = &cluster.running[0];
    a.ready().await;
    assert!(a.write(|_| -> applyonce::Result<()> { panic!("the host's bug") }).await.is_err());
    assert!(a.write(|tx| tx.delete("t", "k")).await.unwrap().1.unwrap().quorum_met);
    a.shutdown().await;
    assert!(a.write(|tx| tx.delete("t", "k")).await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_current_member_receives_data() {
    let cluster = Cluster::start(1, |_| {}).await;
    let member = || Some(cluster.authority.issue("b"));
    assert!(cluster.send_raw(member(), SNAPSHOT_ALPN, &[]).starts_with(b"AONCESNP"));

    for alpn_protocol in [MESSAGES_ALPN, SNAPSHOT_ALPN] {
        let unauthorized_clients =
            [None, Some(Authority::new().issue("b")), Some(cluster.authority.issue("d"))];
        for client in unauthorized_clients {
            assert_eq!(cluster.send_raw(client, alpn_protocol, &[]), b"");
        }
    }
    assert_eq!(cluster.send_raw(member(), "applyonce-messages/2", &[]), b"");

    cluster.running[0].with_node(|node, _| node.remove_member("b")).await.unwrap().unwrap();
    // The second call returns after the driver has published the removal.
    cluster.running[0].with_node(|_, _| ()).await.unwrap();
    assert_eq!(cluster.send_raw(member(), SNAPSHOT_ALPN, &[]), b"");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removed_member_is_notified() {
    let cluster = Cluster::start(2, |_| {}).await;
    let [a, b] = cluster.running.as_slice() else { unreachable!() };
    b.ready().await;
    a.with_node(|node, _| node.remove_member("b")).await.unwrap().unwrap();
    let wait_until_removed = async {
        while !matches!(b.check_readable(), Err(Error::Removed(_))) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait_until_removed).await.unwrap();
    assert!(matches!(b.write(|tx| tx.delete("t", "k")).await, Err(Error::Removed(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_member_is_not_ready_during_its_first_handshake() {
    let directory = TempDir::new().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let slow_peer = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let peer_address = slow_peer.local_addr().unwrap().to_string();
    let mut config = Config::new([Member::new("a", ""), Member::new("b", peer_address)]);
    config.is_founder = true;
    config.barrier_timeout = Duration::from_millis(10);
    config.peer_timeout = Duration::from_secs(3600);
    let store = Store::builder(directory.path().join("a")).node("a").open().unwrap();
    let mesh = Mesh::start(store, config, listener, Authority::new().create_tls("a")).unwrap();

    let connection = slow_peer.accept().await.unwrap();
    assert!(tokio::time::timeout(Duration::from_secs(1), mesh.ready()).await.is_err());
    drop(connection);
    tokio::time::timeout(Duration::from_secs(60), mesh.ready()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_local_commit_blocks_no_status() {
    let cluster = Cluster::start(3, |_| {}).await;
    let [a, b, _] = cluster.running.as_slice() else { unreachable!() };
    a.ready().await;
    b.ready().await;
    let (release, released) = std::sync::mpsc::channel::<()>();
    let long_write = a.write(move |tx| {
        _ = released.recv_timeout(Duration::from_secs(60));
        tx.delete("t", "k")
    });
    let observe = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        // `a` gets a batch that it cannot commit yet.
        assert!(b.write(|tx| tx.delete("t", "other")).await.unwrap().1.unwrap().quorum_met);
        tokio::time::sleep(Duration::from_secs(4)).await;
        let status = b.with_node(|node, now| node.status(now)).await.unwrap().unwrap();
        drop(release);
        status
    };
    let (written, status) = tokio::join!(long_write, observe);
    assert!(status.peers[0].answered_ms_ago.unwrap() < 4000, "{status:?}");
    assert!(written.unwrap().1.unwrap().quorum_met);
}

#[tokio::test(flavor = "multi_thread")]
async fn oversized_and_stalled_messages_end_the_connection() {
    // With this timeout, only the length can be why the connection ends.
    let cluster = Cluster::start(1, |config| config.peer_timeout = Duration::from_secs(3600)).await;
    assert!(
        cluster
            .send_raw(Some(cluster.authority.issue("b")), MESSAGES_ALPN, &u32::MAX.to_le_bytes())
            .len()
            <= 1
    );

    let cluster =
        Cluster::start(1, |config| config.peer_timeout = Duration::from_millis(500)).await;
    let heartbeats =
        cluster.send_raw(Some(cluster.authority.issue("b")), MESSAGES_ALPN, &[9, 0, 0, 0, 1]);
    assert!(heartbeats.iter().all(|byte| *byte == 0));
    let mut idle_stream = TcpStream::connect(&cluster.members[0].address).unwrap();
    assert_eq!(idle_stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn unusable_pem_is_named() {
    let authority = Authority::new();
    let ([certificate, key], [_, other_key]) = (authority.issue("a"), authority.issue("a"));
    let error = |certificate: &str, key: &str| {
        Tls::from_pem(authority.0.pem().as_bytes(), certificate.as_bytes(), key.as_bytes())
            .err()
            .unwrap()
            .to_string()
    };
    assert_eq!(error(&key, &key), "no certificate was found in its PEM text");
    assert_eq!(error(&certificate, ""), "no private key was found in its PEM text");
    assert!(error(&certificate, &other_key).contains("KeyMismatch"));
}

/// The runtime has one thread, so the write ends only if none of the calls blocks it.
#[tokio::test(flavor = "current_thread")]
async fn awaited_calls_do_not_block_the_executor_behind_a_long_commit() {
    let cluster = Cluster::start(3, use_long_timeouts).await;
    let mesh = &cluster.running[0];
    mesh.ready().await;
    let (enter, entered) = tokio::sync::oneshot::channel();
    let (release, released) = std::sync::mpsc::channel();
    let long_write = mesh.write(move |tx| {
        enter.send(()).unwrap();
        released.recv_timeout(Duration::from_secs(60)).map_err(applyonce::Error::abort)?;
        tx.put("t", "long", fields! {})
    });
    let other_calls = async {
        entered.await.unwrap();
        tokio::join!(
            biased;
            mesh.write(|tx| tx.put("t", "queued", fields! {})),
            mesh.forget("t", b"forgotten", "request", "basis"),
            mesh.record_copies(),
            mesh.with_node(|node, _| node.is_ready()),
            mesh.ready(),
            async { release.send(()) },
        )
    };
    let (long_write, (write, forget, copies, is_ready, (), _)) =
        tokio::join!(long_write, other_calls);
    assert!(long_write.unwrap().1.unwrap().quorum_met && write.unwrap().1.unwrap().quorum_met);
    assert!(forget.unwrap().acknowledged && is_ready.unwrap());
    copies.unwrap();
}
