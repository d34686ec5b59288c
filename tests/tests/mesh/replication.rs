//! Delivering every transaction to every member, without redundant traffic.

use std::sync::atomic::{AtomicBool, Ordering};

use applyonce::{Builder, Change, HookRows, InstallMode, fields};
use applyonce_tests::{Engine, get_integer, on_each_engine, read_transactions};
use fastrand::Rng;

use crate::cluster::{Cluster, TABLE, configure_short_log, ms};
use crate::host::{find_secrets, format_secret};

on_each_engine!(
    three_members_exchange_their_writes,
    an_idle_mesh_of_ten_logs_nothing_more_after_a_delete_is_delivered_again,
    only_missing_transactions_are_sent,
    an_unreachable_origin_is_relayed,
    a_member_behind_the_log_gets_a_snapshot_and_keeps_its_own_writes,
    a_log_with_a_gap_falls_back_to_a_snapshot,
    a_stuck_transaction_is_shown_and_retried_and_blocks_nothing_else,
    a_dead_peer_is_sent_a_bounded_amount,
    malformed_messages_never_panic,
);

fn three_members_exchange_their_writes(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    for name in cluster.names() {
        assert!(cluster.get_status(&name).is_ready);
        cluster.write(&name, |tx| tx.add(TABLE, "ada", "logins", 1)).unwrap();
    }
    cluster.converge();
    assert_eq!(get_integer(cluster.store("n2").get(TABLE, "ada"), "logins"), Some(3));
}

fn an_idle_mesh_of_ten_logs_nothing_more_after_a_delete_is_delivered_again(engine: Engine) {
    let mut cluster = Cluster::new(engine, 10);
    cluster.network.captured_packets = Some(Vec::new());
    cluster.put("n1", "ada", 1);
    cluster.write("n1", |tx| tx.delete(TABLE, "ada")).unwrap();
    cluster.converge();
    let positions = |cluster: &Cluster| -> Vec<_> {
        cluster.hosts.values().map(|host| host.disk.view().position().unwrap()).collect()
    };
    let before = positions(&cluster);
    let log = read_transactions(cluster.store("n1"));

    for packet in cluster.network.captured_packets.take().unwrap() {
        cluster.network.send(cluster.now, packet);
    }
    for host in cluster.hosts.values() {
        assert!(host.disk.apply(&log[1]).unwrap().is_duplicate());
    }
    cluster.run(ms(3000));
    assert_eq!(positions(&cluster), before);
    assert!(cluster.hosts.values().all(|host| read_transactions(&host.disk) == log));
}

fn only_missing_transactions_are_sent(engine: Engine) {
    let mut cluster = Cluster::new(engine, 4);
    let put = |cluster: &mut Cluster, number: usize| {
        let fields = fields! { "email": format_secret(number), "photo": vec![0; 10_000] };
        cluster.write("n2", |tx| tx.put(TABLE, number.to_string(), fields)).unwrap();
    };
    (0..50).for_each(|number| put(&mut cluster, number));
    cluster.converge();
    cluster.host("n4").crash();
    (50..60).for_each(|number| put(&mut cluster, number));
    cluster.run(ms(3000));

    cluster.network.captured_packets = Some(Vec::new());
    cluster.start("n4");
    cluster.converge();
    cluster.run(ms(400));
    let sent = cluster.network.captured_packets.take().unwrap();
    let payloads: Vec<_> = sent.iter().flat_map(|packet| find_secrets(&packet.bytes)).collect();
    assert_eq!(payloads, Vec::from_iter(50..60));
    let bytes: usize = sent.iter().map(|packet| packet.bytes.len()).sum();
    // A start also costs a comparison of digests and of recent fingerprints.
    assert!(bytes < 160_000, "{bytes} bytes were sent for 100,000");
}

fn an_unreachable_origin_is_relayed(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.network.block_one_way("n1", "n3");
    cluster.put("n1", "ada", 1);
    cluster.put("n3", "bob", 2);
    cluster.converge();
    assert!(cluster.has_record("n3", "ada") && cluster.has_record("n1", "bob"));
    assert!(!cluster.get_peer_status("n3", "n1").is_reachable);
}

fn a_member_behind_the_log_gets_a_snapshot_and_keeps_its_own_writes(engine: Engine) {
    let mut cluster = Cluster::with_config(engine, 3, configure_short_log, |_| {});
    cluster.isolate("n3");
    cluster.put("n3", "own", 0);
    (1..50).for_each(|number| _ = cluster.put("n1", &number.to_string(), number));
    cluster.run(ms(3000));
    cluster.hosts.values_mut().for_each(|host| host.maintain());
    cluster.network.heal();
    cluster.converge();
    assert_eq!(cluster.snapshots, 1);
    assert!(cluster.has_record("n3", "1") && cluster.has_record("n1", "own"));
}

fn a_log_with_a_gap_falls_back_to_a_snapshot(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.isolate("n3");
    cluster.put("n1", "logged", 1);
    cluster.run(ms(10));
    cluster.network.block_one_way("n2", "n1");
    cluster.run(ms(3000));
    cluster.put("n1", "installed", 2);
    let snapshot = cluster.host("n1").backup();
    cluster.store("n2").install(&snapshot[..], InstallMode::Merge).unwrap();

    cluster.network.heal();
    cluster.isolate("n1");
    cluster.converge();
    assert!(cluster.has_record("n3", "logged") && cluster.has_record("n3", "installed"));
}

fn a_stuck_transaction_is_shown_and_retried_and_blocks_nothing_else(engine: Engine) {
    static IS_REFUSING: [AtomicBool; 2] = [const { AtomicBool::new(true) }; 2];
    fn add_hook<const INDEX: usize>(builder: Builder) -> Builder {
        builder.hook("refusals", 1, |change: &Change, _: &mut HookRows| {
            let is_refused = change.new.key() == b"bad" && !change.is_local();
            if is_refused && IS_REFUSING[INDEX].load(Ordering::SeqCst) {
                return Err("the index is offline".into());
            }
            Ok(())
        })
    }
    let index = usize::from(engine == Engine::Lmdb);
    let mut cluster =
        Cluster::with_config(engine, 2, [add_hook::<0>, add_hook::<1>][index], |_| {});
    cluster.put("n1", "bad", 0);
    cluster.put("n1", "ada", 1);
    cluster.put("n2", "bob", 2);
    cluster.run(ms(11_000));

    assert!(cluster.has_record("n2", "ada") && cluster.has_record("n1", "bob"));
    let there = cluster.get_peer_status("n1", "n2");
    let here = cluster.get_peer_status("n2", "n1");
    assert_eq!(there.stuck_there, here.stuck_here);
    let [stuck] = &there.stuck_there[..] else { panic!("{there:?}") };
    assert_eq!(stuck.identity, read_transactions(cluster.store("n1"))[0].identity());
    assert_eq!((stuck.attempts, there.lacks, there.is_lagging), (3, Some(1), true));
    assert!(stuck.reason.contains("refusals"), "{}", stuck.reason);

    IS_REFUSING[index].store(false, Ordering::SeqCst);
    cluster.converge();
    cluster.run(ms(400));
    assert_eq!(cluster.get_peer_status("n1", "n2").stuck_there, []);
    assert_eq!(cluster.get_peer_status("n2", "n1").stuck_here, []);
}

fn a_dead_peer_is_sent_a_bounded_amount(engine: Engine) {
    let mut cluster = Cluster::new(engine, 2);
    cluster.host("n2").crash();
    let mut bytes_sent_for_writing_mib = |count: usize, pause| {
        cluster.network.captured_packets = Some(Vec::new());
        for _ in 0..count * 4 {
            let photo = fields! { "photo": vec![0; 1 << 18] };
            cluster.write("n1", |tx| tx.put(TABLE, "ada", photo)).unwrap();
            cluster.run(pause);
        }
        cluster
            .network
            .captured_packets
            .take()
            .unwrap()
            .iter()
            .map(|packet| packet.bytes.len())
            .sum::<usize>()
    };
    let bytes_before_timeout = bytes_sent_for_writing_mib(8, ms(100));
    assert!((1 << 20..5 << 20).contains(&bytes_before_timeout), "{bytes_before_timeout}");
    let bytes_after_timeout = bytes_sent_for_writing_mib(2, ms(100));
    assert!(bytes_after_timeout < 1000, "{bytes_after_timeout} bytes are more than a few statuses");
    cluster.start("n2");
    cluster.converge();
}

/// Sends real messages of every kind, truncated or with changed bytes.
fn malformed_messages_never_panic(engine: Engine) {
    let mut cluster = Cluster::with_config(engine, 2, configure_short_log, |_| {});
    cluster.network.captured_packets = Some(Vec::new());
    cluster.put("n2", "ada", 1);
    cluster.put("n1", "bob", 2);
    cluster.forget("n2", "ada");
    cluster.restart("n1");
    cluster.run(ms(400));
    let mut samples = cluster.network.captured_packets.take().unwrap();
    samples.retain(|packet| packet.from == "n2");

    let mut rng = Rng::with_seed(1);
    let mut rejected = 0;
    for round in 0..4000 {
        let mut bytes = rng.choice(&samples).unwrap().bytes.clone();
        let at = rng.usize(..bytes.len());
        match rng.u8(..4) {
            0 => bytes.truncate(at),
            1 => bytes[at] = rng.u8(..),
            2 => bytes[at] ^= 1,
            // The highest 64-bit number, in place of a small one.
            _ => drop(bytes.splice(at..=at, [0xff; 9].into_iter().chain([1]))),
        }
        let now = cluster.now + ms(round);
        let node = cluster.node("n1");
        rejected += usize::from(node.receive(now, "n2", &bytes).is_err());
        node.drive(now, std::task::Waker::noop());
        node.status(now).unwrap();
        // A changed byte can remove the sender or simulate a rollback, after which most messages
        // are ignored.
        if node.members().len() != 2 || !node.is_ready() {
            cluster = Cluster::new(engine, 2);
        }
    }
    assert!((1000..4000).contains(&rejected), "{rejected} were refused");
}
