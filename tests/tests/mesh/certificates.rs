//! What a cluster's certificate lists as not erased.

use applyonce_mesh::ClusterForget;
use applyonce_tests::{Engine, on_each_engine};

use crate::cluster::ms;
use crate::forgets::{create_cluster_with_record, is_acknowledged};

on_each_engine!(
    the_backup_of_a_reseeded_member_is_listed,
    a_removed_member_and_its_backup_are_listed,
    a_cursor_that_has_not_passed_the_forget_is_listed,
);

fn list_copies(forget: &ClusterForget) -> Vec<(&str, &str)> {
    let copies = forget.earlier_copies.iter();
    copies.map(|copy| (copy.member.as_str(), copy.copy.label.as_str())).collect()
}

fn the_backup_of_a_reseeded_member_is_listed(engine: Engine) {
    // Either its peers or its membership file still list the backup.
    for is_isolated in [false, true] {
        let mut cluster = create_cluster_with_record(engine);
        if is_isolated {
            cluster.isolate("n3");
        }
        cluster.host("n3").backup();
        cluster.run(ms(500));
        if !is_isolated {
            std::fs::remove_file(cluster.host("n3").get_membership_file()).unwrap();
        }
        cluster.reseed("n3");
        cluster.network.heal();
        cluster.wait_until_ready("n3");
        let forget = cluster.forget("n1", "ada");
        assert!(forget.acknowledged && forget.removed_members.is_empty());
        assert_eq!(list_copies(&forget), [("n3", "nightly")]);
    }
}

fn a_removed_member_and_its_backup_are_listed(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.host("n3").backup();
    cluster.run(ms(500));
    cluster.host("n3").crash();
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n3"]);
    cluster.run(ms(500));
    // This one is from after n2's purge.
    cluster.host("n2").backup();
    cluster.run(ms(500));
    cluster.remove("n3", "n1");
    cluster.run_until("the forget", |cluster| is_acknowledged(cluster, "n2"));
    cluster.restart("n2");

    let forget = cluster.list_forgets("n2", "ada").remove(0);
    assert_eq!(forget.removed_members, ["n3"]);
    assert_eq!(list_copies(&forget), [("n3", "nightly")]);
    assert_eq!(cluster.forget("n2", "bob").removed_members, ["n3"]);
}

fn a_cursor_that_has_not_passed_the_forget_is_listed(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    let store = cluster.store("n2");
    store.save_cursor("warehouse", store.subscribe().position()).unwrap();
    let expected = [("n2".into(), ["warehouse".into()].into())].into();
    assert_eq!(cluster.forget("n1", "ada").lagging_cursors, expected);
}
