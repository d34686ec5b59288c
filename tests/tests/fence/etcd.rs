//! A real etcd cluster of three members as the witness. `scripts/test` installs it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::{env, fs, thread};

use applyonce::{Markers, Store};
use applyonce_fence::etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};
use applyonce_fence::{Claim, Witness};
use applyonce_tests::{Etcd, create_temp_directory, spawn_child};

use super::*;

const TERM_SECONDS: u32 = 2;

fn build_witness(endpoints: &[String], term_seconds: u32) -> applyonce_fence::Etcd {
    applyonce_fence::Etcd::new(endpoints, "test", term_seconds, Default::default()).unwrap()
}

pub fn open_fence(store: &Store, endpoints: &[String], term_seconds: u32) -> Fence {
    let witness = build_witness(endpoints, term_seconds);
    Fence::builder(store).shard(Shard::new(SHARD, "orders")).witness(witness).open().unwrap()
}

/// Forwards connections from the returned URL to `port`.
fn start_proxy(port: u16, is_partitioned: &Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let is_partitioned = Arc::clone(is_partitioned);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            spawn_forwarder(&client, &server, &is_partitioned);
            spawn_forwarder(&server, &client, &is_partitioned);
        }
    });
    url
}

/// Copies `source` to `target`, and discards the bytes while `is_partitioned` is set.
fn spawn_forwarder(source: &TcpStream, target: &TcpStream, is_partitioned: &Arc<AtomicBool>) {
    let mut source = source.try_clone().unwrap();
    let mut target = target.try_clone().unwrap();
    let is_partitioned = Arc::clone(is_partitioned);
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            if !is_partitioned.load(Ordering::SeqCst)
                && target.write_all(&buffer[..length]).is_err()
            {
                break;
            }
        }
        target.shutdown(std::net::Shutdown::Both)
    });
}

#[test]
fn a_partitioned_host_stops_serving_before_its_successor_starts() {
    check_failover(TERM_SECONDS, |_| {});
}

#[test]
fn a_successor_waits_for_the_old_term_when_etcd_revokes_a_lease_early() {
    check_failover(10, Etcd::revoke_leases);
}

/// Disconnects the host from etcd, and calls `after_partition`.
fn check_failover(term_seconds: u32, after_partition: fn(&Etcd)) {
    let directory = create_temp_directory();
    let is_partitioned = Arc::default();
    let etcd = Etcd::start(directory.path(), 3);
    let proxies = Vec::from_iter(
        etcd.list_ports().into_iter().map(|port| start_proxy(port, &is_partitioned)),
    );
    let [store_a, store_b] =
        ["a", "b"].map(|name| Engine::Lmdb.open_with(move |builder| builder.node(name)));
    let first_host = open_fence(&store_a, &proxies, term_seconds);
    let lease =
        wait_until("the node hosts the shard", || first_host.acquire(SHARD, "seller", HOUR));
    let key = SigningKey::generate().unwrap();
    first_host.keyring().trust("seller", &key.public_key(), &["orders"]).unwrap();
    let claims = Claims::new("seller", "a", lease.epoch, store_a.now(), HOUR).allow_all(SHARD);
    let grant = first_host.verify(&key.sign(&claims).unwrap()).unwrap();
    let read = || extract_refusal(first_host.get(&Access::new(&grant, SHARD), b"k")).map(drop);
    let write =
        || extract_refusal(first_host.write(&lease, |tx| tx.delete("orders", "k"))).map(drop);
    wait_until("the host serves reads and writes", || read().is_ok() && write().is_ok());

    // The successor's own term is shorter, so it must wait for the one that the old host recorded.
    let second_host =
        open_fence(&store_b, &etcd.list_endpoints(), TERM_SECONDS.max(term_seconds / 2));
    let build_not_host = |host: &str| Some(Refusal::NotHost { host: Some(host.into()) });
    wait_until("the standby reports the host", || {
        extract_refusal(second_host.acquire(SHARD, "carrier", HOUR)).err() == build_not_host("a")
    });

    is_partitioned.store(true, Ordering::SeqCst);
    after_partition(&etcd);
    wait_until("the successor serves", || second_host.status()[0].not_served.is_none());
    let expected = Err(Refusal::NotHost { host: None });
    assert_eq!((read(), write()), (expected.clone(), expected));
    assert!(second_host.status()[0].generation > lease.epoch);

    is_partitioned.store(false, Ordering::SeqCst);
    wait_until("the old host reports its successor", || read().err() == build_not_host("b"));
    let highest = second_host.status()[0].generation;
    drop(second_host);
    let refused = wait_until("the old host serves again", || {
        read().err().filter(|refusal| !matches!(refusal, Refusal::NotHost { .. }))
    });
    assert_eq!(refused, build_violation(lease.epoch.0, highest.0 + 1));
}

#[test]
fn a_key_that_one_node_retires_is_retired_on_every_host() {
    let directory = create_temp_directory();
    let etcd = Etcd::start(directory.path(), 3);
    let [store_a, store_b, store_c] =
        ["a", "b", "c"].map(|name| Engine::Lmdb.open_with(move |builder| builder.node(name)));
    let keys = [(); 3].map(|()| SigningKey::generate().unwrap());
    for store in [&store_a, &store_b, &store_c] {
        let fence = Fence::builder(store).open().unwrap();
        for key in &keys {
            fence.keyring().trust("seller", &key.public_key(), &["orders"]).unwrap();
        }
    }
    let first_host = open_fence(&store_a, &etcd.list_endpoints(), 60);
    wait_until("the node hosts the shard", || first_host.acquire(SHARD, "seller", HOUR));
    first_host.keyring().retire("seller", &keys[0].public_key().id()).unwrap();
    drop(first_host);

    let successor = open_fence(&store_b, &etcd.list_endpoints(), TERM_SECONDS);
    let lease =
        wait_until("the node hosts the shard", || successor.acquire(SHARD, "carrier", HOUR));
    let claims = Claims::new("seller", "b", lease.epoch, store_b.now(), HOUR);
    let verify =
        |key: &SigningKey| extract_refusal(successor.verify(&key.sign(&claims).unwrap())).err();
    assert_eq!(keys.each_ref().map(verify), [Some(Refusal::RetiredKey), None, None]);

    let standby = open_fence(&store_c, &etcd.list_endpoints(), 60);
    standby.keyring().retire("seller", &keys[1].public_key().id()).unwrap();
    assert_eq!(wait_until("the host refuses the key", || verify(&keys[1])), Refusal::RetiredKey);
    assert_eq!(verify(&keys[2]), None);
}

/// Asserts that `witness` grants each claim, and issues the generations in `expected`.
#[track_caller]
fn assert_calls_succeed(witness: &impl Witness, expected: std::ops::Range<u64>) {
    for generation in expected {
        assert!(matches!(witness.claim(SHARD, "a").unwrap(), Claim::Granted { .. }));
        assert_eq!(witness.next_generation(SHARD, Generation(0)).unwrap().0, generation);
    }
}

#[test]
fn no_call_fails_while_one_member_is_down() {
    let faults: [fn(&mut Etcd, usize); 3] = [
        |etcd, leader| etcd.kill_member(leader),
        |etcd, leader| etcd.kill_member((leader + 1) % 3),
        |etcd, leader| etcd.suspend_member(leader),
    ];
    for (fault_index, inject_fault) in faults.into_iter().enumerate() {
        let directory = create_temp_directory();
        let mut etcd = Etcd::start(directory.path(), 3);
        let leader = etcd.find_leader();
        // The member that fails is the first endpoint, which is the one in use.
        let mut endpoints = etcd.list_endpoints();
        endpoints.rotate_left((leader + fault_index % 2) % 3);
        let witness = build_witness(&endpoints, 60);
        assert_calls_succeed(&witness, 1..4);
        inject_fault(&mut etcd, leader);
        assert_calls_succeed(&witness, 4..34);
        witness.release();
        assert_calls_succeed(&build_witness(&endpoints, 60), 34..37);
    }
}

#[test]
fn an_expired_auth_token_is_refreshed() {
    let directory = create_temp_directory();
    let mut etcd = Etcd::start_with_auth(directory.path(), "SECRET");
    let read_file = |name| fs::read(directory.path().join(name)).unwrap();
    let anonymous =
        TlsOptions::new().ca_certificate(Certificate::from_pem(read_file("etcd-authority.pem")));
    let identity = Identity::from_pem(read_file("etcd-client.pem"), read_file("etcd-client.key"));
    let identified = anonymous.clone().identity(identity);
    let endpoints = etcd.list_endpoints();
    let connect = |tls: &TlsOptions, password: &str| {
        let options = ConnectOptions::new().with_tls(tls.clone()).with_user("root", password);
        applyonce_fence::Etcd::new(&endpoints, "test", 60, options)
    };

    let witness = connect(&identified, "SECRET").unwrap();
    assert_calls_succeed(&witness, 1..2);
    // etcd removes a token within two seconds of its last use.
    thread::sleep(Duration::from_secs(4));
    assert_calls_succeed(&witness, 2..3);
    etcd.kill_member(0);
    assert_calls_succeed(&witness, 3..4);

    for (tls, password) in [(&identified, "SECRET but wrong"), (&anonymous, "SECRET")] {
        let error = connect(tls, password).unwrap().claim(SHARD, "b").unwrap_err();
        assert!(matches!(error, Error::Witness(_)) && !format!("{error:?}").contains("SECRET"));
    }
}

const CHILD_VARIABLE: &str = "APPLYONCE_FENCE_CHILD";
const CHILD_TEST_NAME: &str = "etcd::no_generation_is_issued_twice_across_kills_and_a_restore";

/// Reclaims the lease repeatedly, and prints each epoch, until it is killed.
fn run_child(store: &str, endpoints: &[String]) -> ! {
    let fence = open_fence(&Store::builder(store).open().unwrap(), endpoints, TERM_SECONDS);
    loop {
        let lease = wait_until("a reclaim succeeds", || {
            fence.begin_reclaim(SHARD)?;
            fence.finish_reclaim(SHARD, "x", HOUR)
        });
        // This panics if the parent has exited, which ends the child.
        println!("\nepoch {}", lease.epoch);
    }
}

#[test]
fn no_generation_is_issued_twice_across_kills_and_a_restore() {
    if let Ok(child) = env::var(CHILD_VARIABLE) {
        let (endpoints, store) = child.split_once(' ').unwrap();
        run_child(store, &Vec::from_iter(endpoints.split(',').map(String::from)));
    }
    let directory = create_temp_directory();
    let mut etcd = Etcd::start(directory.path(), 3);
    let endpoints = etcd.list_endpoints().join(",");
    let mut epochs: Vec<u64> = Vec::new();
    let mut host_until_killed = |store: &Path, inject_fault: &mut dyn FnMut()| {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", CHILD_TEST_NAME, "--nocapture"])
            .env(CHILD_VARIABLE, format!("{endpoints} {}", store.display()));
        let mut child = spawn_child(command.stdout(Stdio::piped()));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut printed =
            lines.filter_map(|line| line.ok()?.strip_prefix("epoch ")?.parse::<u64>().ok());
        let count = epochs.len();
        epochs.extend(printed.by_ref().take(20));
        inject_fault();
        epochs.extend(printed.by_ref().take(100));
        assert_eq!(epochs.len(), count + 120, "the child process exited early");
        drop(child);
        epochs.extend(printed);
    };

    let [store_a, store_b] = ["a", "b"].map(|name| directory.path().join(name));
    let mut backup = Vec::new();
    host_until_killed(&store_a, &mut || {});
    Store::builder(&store_a).open().unwrap().backup("early", &mut backup).unwrap();
    host_until_killed(&store_a, &mut || etcd.restart());
    host_until_killed(&store_b, &mut || {});
    fs::remove_dir_all(&store_a).unwrap();
    Store::builder(&store_a).restore(&*backup, Markers::Waived).unwrap().close().unwrap();
    host_until_killed(&store_a, &mut || {});

    assert!(epochs.is_sorted_by(|earlier, later| earlier < later), "{epochs:?}");
}
