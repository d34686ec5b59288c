//! Many receipts, and long commits.

use applyonce::Transaction;
use applyonce_mesh::Event;
use applyonce_tests::{Engine, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};
use crate::host::EPOCH;

on_each_engine!(
    finished_origins_and_sparse_keys_are_not_sent_again,
    a_long_commit_blocks_neither_statuses_nor_quorums,
    forgets_that_list_many_backups_are_sent_in_bounded_messages,
);

fn finished_origins_and_sparse_keys_are_not_sent_again(engine: Engine) {
    let mut cluster = Cluster::create_stopped(engine, 3, |builder| builder, |_| {});
    let origins = (0..10_000).map(|number| Transaction::new(&format!("n1~{number:016x}"), 1));
    let sparse_keys = (1..30_000u64).map(|number| Transaction::new("feed", 2 * number));
    let transactions: Vec<_> =
        origins.chain(sparse_keys).map(|empty| empty.version(EPOCH)).collect();
    for (name, count) in [("n1", transactions.len()), ("n2", transactions.len() - 100)] {
        assert!(cluster.store(name).apply_batch(&transactions[..count]).iter().all(Result::is_ok));
    }
    cluster.network.faults.loss = 10;
    cluster.names().iter().for_each(|name| cluster.start(name));
    cluster.wait_until_ready("n3");
    cluster.network.heal();
    cluster.run(ms(10_000));
    assert!(cluster.has_equal_receipts());

    cluster.network.captured_packets = Some(Vec::new());
    let written = cluster.put("n3", "ada", 1);
    assert!(cluster.wait_for_quorum("n3", written).quorum_met);
    cluster.run(ms(1000));
    let byte_count: usize =
        cluster.network.captured_packets.iter().flatten().map(|packet| packet.bytes.len()).sum();
    assert!(byte_count < 15_000, "{byte_count} bytes in one second");
    assert_eq!(cluster.get_peer_status("n2", "n3").lacks, Some(0));
}

fn a_long_commit_blocks_neither_statuses_nor_quorums(engine: Engine) {
    let mut cluster = Cluster::new(engine, 2);
    let truncate = cluster.write("n1", |tx| tx.truncate("large")).unwrap();
    cluster.request_quorum("n1", truncate);
    let job_index = cluster.wait_for_job("n2", "Apply");
    cluster.host("n2").jobs[job_index].0 += ms(10_000);
    let later = cluster.put("n1", "ada", 1);
    cluster.request_quorum("n1", later);

    cluster.events.clear();
    cluster.run(ms(9000));
    assert!(
        cluster.get_peer_status("n1", "n2").is_reachable
            && cluster.get_peer_status("n2", "n1").is_reachable
    );
    assert!(!cluster.store("n2").get(TABLE, "ada").unwrap().exists(), "batches keep their order");
    cluster.run(ms(1100));
    let is_met =
        |(_, event): &(_, Event)| matches!(event, Event::Quorum(_, quorum) if quorum.quorum_met);
    assert_eq!(cluster.events.iter().map(is_met).collect::<Vec<_>>(), [true, true]);
}

/// A transport drops a message that exceeds its limit, however often that is resent.
fn forgets_that_list_many_backups_are_sent_in_bounded_messages(engine: Engine) {
    let mut cluster = Cluster::new(engine, 2);
    for number in 0..60 {
        cluster.store("n1").backup(&format!("{number:0200}"), &mut Vec::new()).unwrap();
    }
    cluster.run(ms(1000));
    cluster.network.captured_packets = Some(Vec::new());
    for number in 0..100 {
        cluster.request_forget("n1", &number.to_string());
    }
    cluster.run_until("the forgets", |cluster| cluster.get_status("n1").divergence == 0);
    cluster.reseed("n2");
    cluster.wait_until_ready("n2");
    assert_eq!(cluster.node("n2").forgets(None).count(), 100);
    let packets = cluster.network.captured_packets.take().unwrap();
    let max_bytes = packets.iter().map(|packet| packet.bytes.len()).max().unwrap();
    assert!(max_bytes < 1 << 20, "a message has {max_bytes} bytes");
}
