//! The responses that clients received, and the assertions that those remain true.

use std::collections::{BTreeMap, BTreeSet};

use applyonce::{Identity, Op, Record, State, Store, Time, Transaction, Version, Write};
use applyonce_mesh::{ClusterForget, Event, QuorumMiss, RequestId};
use applyonce_tests::get_integer;
use applyonce_tests::model::Model;

use super::bodies::list_held_bodies;
use super::workload::{COUNTERS, KEYS, WRITES};
use crate::cluster::{Cluster, TABLE};
use crate::host::{Host, find_secrets};

#[derive(Default)]
pub struct History {
    writes: Vec<WriteRecord>,
    forgets: Vec<ForgetRecord>,
    /// For each member that is new or restored, how many forgets there had been by then.
    uninformed_of: BTreeMap<String, usize>,
    /// The highest horizon that each member had promised before a fault.
    promises: BTreeMap<String, Version>,
    last_number: usize,
    discarded_count: usize,
    protected_body_count: usize,
    lost_body_count: usize,
    re_creations_checked: usize,
    superseded_count: usize,
}

struct WriteRecord {
    number: usize,
    transaction: Transaction,
    waiter: Option<(String, RequestId)>,
    is_quorum_met: bool,
    /// The reported `acks`. `losses` counts the members that have lost the write since.
    acks: usize,
    losses: usize,
    /// For each key, how many stores with part of its body have been lost since.
    body_losses: BTreeMap<&'static str, usize>,
    /// Whether it breaks a promise of the horizon, which its member lost in a rollback.
    is_late: bool,
    /// The forgotten keys on which it must not be erased if it meets its quorum. Every forget of
    /// these keys preceded it, and was acknowledged or known to a majority by then.
    re_created_keys: BTreeSet<&'static str>,
    /// The keys whose forgets were all acknowledged, and known to its member. On these it must
    /// not be erased even if it misses its quorum.
    acknowledged_keys: BTreeSet<&'static str>,
}

struct ForgetRecord {
    id: (Identity, Time),
    member: String,
    key: &'static str,
    /// How many writes came before it.
    earlier_write_count: usize,
    is_acknowledged: bool,
    /// The version of its tombstone when it was acknowledged.
    final_version: Version,
    /// The version of its first tombstone.
    first_version: Version,
    request_id: RequestId,
    /// How many writes came before the response to its client; `None` without a response.
    concurrent_write_count: Option<usize>,
}

/// What a store holds, which is recorded before it is lost or reverted.
pub struct Holdings {
    writes: BTreeSet<usize>,
    bodies: BTreeSet<&'static str>,
}

impl Holdings {
    pub fn read(store: &Store) -> Self {
        Self { writes: list_writes(store), bodies: list_held_bodies(store) }
    }
}

/// The numbers of the transactions that `store` reflects.
fn list_writes(store: &Store) -> BTreeSet<usize> {
    store.sync().unwrap();
    let records = store.view().scan(WRITES);
    records.map(|record| parse_number(record.unwrap().key())).collect()
}

fn parse_number(key: &[u8]) -> usize {
    str::from_utf8(key).unwrap().parse().unwrap()
}

impl History {
    /// A number for a transaction or a secret.
    pub fn next_number(&mut self) -> usize {
        self.last_number += 1;
        self.last_number
    }

    pub fn record_write(
        &mut self,
        cluster: &Cluster,
        (member, request): (&str, RequestId),
        number: usize,
        transaction: Transaction,
    ) {
        // Every quorum of the writer's then has a member that knows of the forget.
        let members = cluster.hosts[member].node.as_ref().unwrap().members();
        let is_established = |forget: &ForgetRecord| {
            let informed =
                members.iter().filter(|member| forget.find(cluster, &member.name).is_some());
            forget.is_acknowledged || 2 * informed.count() >= members.len()
        };
        let mut re_created_keys: BTreeSet<_> =
            self.forgets.iter().map(|forget| forget.key).collect();
        re_created_keys.retain(|key| {
            self.forgets.iter().filter(|forget| forget.key == *key).all(is_established)
        });
        let is_finished = |forget: &ForgetRecord| {
            forget.is_acknowledged && forget.find(cluster, member).is_some()
        };
        let mut acknowledged_keys = re_created_keys.clone();
        acknowledged_keys
            .retain(|key| self.forgets.iter().filter(|forget| forget.key == *key).all(is_finished));
        let promised = self.promises.get(member).copied();
        let is_late =
            cluster.hosts[member].has_loaded_snapshot && transaction.header().version <= promised;
        self.writes.push(WriteRecord {
            is_late,
            number,
            transaction,
            waiter: Some((member.into(), request)),
            is_quorum_met: false,
            acks: 1,
            losses: 0,
            body_losses: BTreeMap::new(),
            re_created_keys,
            acknowledged_keys,
        });
    }

    pub fn record_forget(
        &mut self,
        (member, request_id): (&str, RequestId),
        key: &'static str,
        id: (Identity, Time),
        first_version: Version,
    ) {
        self.writes.iter_mut().for_each(|write| _ = write.re_created_keys.remove(key));
        self.forgets.push(ForgetRecord {
            id,
            member: member.into(),
            key,
            earlier_write_count: self.writes.len(),
            is_acknowledged: false,
            final_version: first_version,
            first_version,
            request_id,
            concurrent_write_count: None,
        });
    }

    pub fn record_promises(&mut self, cluster: &Cluster) {
        for (name, host) in &cluster.hosts {
            let promised = host.disk.view().horizon().unwrap().promised.unwrap_or_default();
            let highest = self.promises.entry(name.clone()).or_default();
            *highest = promised.max(*highest);
        }
    }

    pub fn record_uninformed(&mut self, name: &str) {
        self.uninformed_of.insert(name.into(), self.forgets.len());
    }

    /// `remaining` is the store that has replaced the one with `held`, if any.
    pub fn record_loss(&mut self, held: &Holdings, remaining: Option<&Store>) {
        let lost = &held.writes - &remaining.map(list_writes).unwrap_or_default();
        for write in &mut self.writes {
            write.losses += usize::from(lost.contains(&write.number));
            for key in &held.bodies {
                *write.body_losses.entry(key).or_default() += 1;
            }
        }
    }

    /// The keys with a write whose [fault budget](super::bodies) has been used up.
    pub fn list_losable_bodies(&self, cluster: &Cluster) -> BTreeSet<&'static str> {
        let is_losable = |key: &&str| {
            let count_residents = |(_, write): (Version, Write)| match write.op {
                Op::Put { residency, .. }
                | Op::Invalidate { residency, .. }
                | Op::Relocate(residency) => Some(
                    cluster.list_members().filter(|(name, _)| residency.includes(name)).count(),
                ),
                _ => None,
            };
            let writes = self.writes.iter().flat_map(|record| record.list_writes_to(key));
            let resident_count = writes.filter_map(count_residents).min().unwrap_or(usize::MAX);
            self.writes.iter().any(|record| {
                let acks = if record.is_quorum_met { record.acks } else { 1 };
                let budget = acks.min(resident_count).max(1);
                record.list_writes_to(key).any(|(_, write)| write.op.has_payload())
                    && record.body_losses.get(key) >= Some(&budget)
            })
        };
        KEYS.into_iter().filter(is_losable).collect()
    }

    /// Withdraws each forget whose marker every member has lost, which nothing can then enforce.
    pub fn record_lost_forgets(&mut self, cluster: &Cluster) {
        for forget in &mut self.forgets {
            let has_marker = |(_, host): (_, &Host)| {
                let marker = host.disk.view().forgotten_at(TABLE, forget.key).unwrap();
                marker >= Some(forget.final_version)
            };
            forget.is_acknowledged &= cluster.list_members().any(has_marker);
        }
    }

    pub fn record_event(&mut self, cluster: &Cluster, member: &str, event: Event) {
        if let Event::Forget(id, _) = &event {
            let is_answered =
                |forget: &&mut ForgetRecord| forget.member == member && forget.request_id == *id;
            let forget = self.forgets.iter_mut().rfind(is_answered).unwrap();
            forget.concurrent_write_count = Some(self.writes.len());
        }
        let Event::Quorum(id, quorum) = event else { return };
        // A restarted node reuses request identifiers, so match the latest write.
        let waiter = Some((member.into(), id));
        let write = self.writes.iter_mut().rfind(|write| write.waiter == waiter).unwrap();
        let key = write.number.to_string();
        let holders =
            cluster.hosts.values().filter(|host| host.disk.get(WRITES, &key).unwrap().exists());
        assert!(
            holders.count() + write.losses >= quorum.acks || write.is_late && quorum.acks == 1,
            "write {key}: {quorum:?} counts too many"
        );
        let is_forgotten = quorum.reason == Some(QuorumMiss::Forgotten);
        assert_eq!(quorum.quorum_met, quorum.acks >= quorum.needed && !is_forgotten);
        write.acks = quorum.acks.max(1);
        write.is_quorum_met = quorum.quorum_met;
        write.waiter = None;
    }

    /// Checks each forget at the step in which the member that received it acknowledges it.
    pub fn record_acknowledged_forgets(&mut self, cluster: &Cluster) {
        for index in 0..self.forgets.len() {
            let forget = &self.forgets[index];
            if forget.is_acknowledged || !forget.is_acknowledged_by(cluster, &forget.member) {
                continue;
            }
            for (name, _) in cluster.list_members() {
                if self.uninformed_of.get(name) <= Some(&index) {
                    self.assert_erased(cluster, name, forget);
                }
            }
            self.forgets[index].final_version =
                forget.find(cluster, &forget.member).unwrap().version;
            self.forgets[index].is_acknowledged = true;
        }
    }

    pub fn assert_ready_members_hide_forgotten(&self, cluster: &Cluster) {
        for (index, forget) in self.forgets.iter().enumerate() {
            if !forget.is_acknowledged {
                continue;
            }
            for (name, host) in cluster.list_members() {
                // A machine that is rolled back with its memory cannot detect that before it
                // contacts a peer.
                let is_unaware =
                    host.has_loaded_snapshot && self.uninformed_of.get(name) > Some(&index);
                if host.is_ready() && !is_unaware {
                    self.assert_hidden(cluster, name, forget);
                }
            }
        }
    }

    /// Whether every member has purged what the mesh has forgotten.
    pub fn are_forgets_purged(&self, cluster: &Cluster) -> bool {
        cluster.list_members().all(|(name, host)| {
            let found = host.find_secrets_in_files();
            let mut known = self.forgets.iter().filter(|forget| {
                forget.find(cluster, name).is_some_and(|report| !report.superseded)
            });
            known.all(|forget| self.list_erased_secrets(forget).is_disjoint(&found))
        })
    }

    fn list_erased_secrets(&self, forget: &ForgetRecord) -> BTreeSet<usize> {
        let earlier = self.writes[..forget.earlier_write_count].iter();
        earlier.flat_map(|write| write.list_secrets(forget.key)).collect()
    }

    fn assert_erased(&self, cluster: &Cluster, name: &str, forget: &ForgetRecord) {
        // Whatever a read can return is in the log's or the engine's files.
        let leaked =
            &cluster.hosts[name].find_secrets_in_files() & &self.list_erased_secrets(forget);
        assert!(
            leaked.is_empty(),
            "{name} has secrets {leaked:?} of {}, {}",
            forget.key,
            forget.id.0
        );
        self.assert_hidden(cluster, name, forget);
    }

    fn assert_hidden(&self, cluster: &Cluster, name: &str, forget: &ForgetRecord) {
        let record = cluster.store(name).get(TABLE, forget.key).unwrap();
        let found =
            find_secrets(&applyonce::integration::codec::encode(&record.fields())).collect();
        assert!(self.list_erased_secrets(forget).is_disjoint(&found), "{name} reads {record:?}");
    }

    /// Asserts the final state of a converged mesh.
    pub fn assert_outcome(&mut self, cluster: &mut Cluster) {
        cluster.hosts.values_mut().for_each(|host| host.assert_logged_once());
        let store = cluster.store(&cluster.names()[0]);
        let held = list_writes(store);
        let markers: Vec<_> = store.view().markers(None).map(Result::unwrap).collect();

        let horizon = cluster.list_statuses().iter().map(|status| status.horizon.effective).max();
        let horizon = horizon.flatten();
        let missing = self.writes.iter().filter(|write| !held.contains(&write.number));
        for write in missing.filter(|write| write.losses < write.acks) {
            let is_below_horizon = write.transaction.header().version <= horizon;
            let may_be_discarded = write.is_late && write.acks == 1 && is_below_horizon;
            assert!(may_be_discarded, "write {} is lost", write.number);
            self.discarded_count += 1;
        }
        for forget in &self.forgets {
            if forget.find(cluster, &cluster.names()[0]).is_some_and(|report| report.superseded) {
                let has_higher_write = self.writes.iter().any(|write| {
                    write
                        .list_changes_of(forget.key)
                        .any(|(version, _)| version > forget.first_version)
                });
                assert!(has_higher_write, "no write supersedes {}", forget.id.0);
                self.superseded_count += 1;
            }
            let is_complete =
                cluster.hosts.keys().any(|name| forget.is_acknowledged_by(cluster, name));
            if forget.is_acknowledged || is_complete {
                cluster.hosts.keys().for_each(|name| self.assert_erased(cluster, name, forget));
            }
        }
        for marker in &markers {
            self.assert_re_creations_survive(&marker.key, marker.version);
            self.assert_later_quorum_writes_survive(&marker.key, marker.version);
        }

        // The markers have been checked above, so the model may take them as they are.
        let erasures = markers.iter().fold(Transaction::new("markers", 1), |all, marker| {
            let erased = Op::Erased { forgotten_at: marker.version };
            all.write(Write::new(&marker.table, &marker.key, erased))
        });
        let mut candidates = vec![vec![erasures]];
        for write in &self.writes {
            let forms = if held.contains(&write.number) {
                vec![write.transaction.clone()]
            } else {
                write.list_remainders(horizon)
            };
            let append_each_form = |earlier: &Vec<Transaction>| {
                let append = |form| [earlier.as_slice(), std::slice::from_ref(form)].concat();
                forms.iter().map(append).collect::<Vec<_>>()
            };
            candidates = candidates.iter().flat_map(append_each_form).collect();
        }
        let losable = self.list_losable_bodies(cluster);
        let build_model = |transactions: &[Transaction], store: &Store| {
            let mut model = Model::of(transactions);
            // A record that is revived after its expiry keeps its earlier residents until the
            // expiry is collected, because a late renewal would restore their fields.
            let is_placed_elsewhere = |key: &str| {
                let residents = store.view().request_body(TABLE, key).unwrap().residents;
                !residents.is_empty() && !residents.iter().any(|name| name == store.node())
            };
            let keys =
                KEYS.into_iter().filter(|key| losable.contains(key) || is_placed_elsewhere(key));
            model.losable_bodies.extend(keys.map(|key| (TABLE.into(), key.into())));
            model
        };
        let is_stored = |transactions: &&Vec<_>| {
            let mut stores = cluster.hosts.values().map(|host| &*host.disk);
            stores.all(|store| build_model(transactions, store).has_records(store))
        };
        let transactions = candidates.iter().find(is_stored).unwrap_or(&candidates[0]);

        let visits: i64 = transactions.iter().map(|one| get_increment(one, "visits")).sum();
        let orders: BTreeSet<_> =
            transactions.iter().map(|one| get_increment(one, "orders")).collect();
        let order_total: i64 = orders.into_iter().sum();
        for host in cluster.hosts.values() {
            let read_counter = |key| get_integer(host.disk.get(COUNTERS, key), "n").unwrap_or(0);
            build_model(transactions, &host.disk).assert_has_records(&host.disk);
            assert_eq!((read_counter("visits"), read_counter("orders")), (visits, order_total));
        }
        for key in KEYS {
            let records = cluster.hosts.values().map(|host| host.disk.get(TABLE, key).unwrap());
            let is_placed = records.clone().any(|record| !record.residency().is_empty());
            self.protected_body_count += usize::from(is_placed && !losable.contains(key));
            let is_incomplete =
                |record: Record| record.state() == State::Stub && record.lacks_body();
            self.lost_body_count += usize::from(records.into_iter().any(is_incomplete));
        }
    }

    fn assert_re_creations_survive(&mut self, key: &[u8], marker: Version) {
        let key = str::from_utf8(key).unwrap();
        // A forget that is a plain write has no barrier, and erases by version alone.
        let is_plain = |(version, write): (Version, Write)| write.op.forgets() && version == marker;
        if self.writes.iter().any(|write| write.list_writes_to(key).any(is_plain)) {
            return;
        }
        assert!(self.forgets.iter().any(|forget| forget.key == key), "nobody forgot {key}");
        let is_re_creation = |write: &&WriteRecord| {
            write.re_created_keys.contains(key)
                && (write.is_quorum_met || write.acknowledged_keys.contains(key))
        };
        for write in self.writes.iter().filter(is_re_creation) {
            for (version, _) in write.list_writes_to(key) {
                assert!(version > marker, "{key} of write {} was erased", write.number);
                self.re_creations_checked += 1;
            }
        }
    }

    /// Asserts that no forget erases a write that met its quorum after the forget's response,
    /// however few members knew of the forget. The exception is a write whose version orders it
    /// before the first tombstone, or before a write that the forget had to erase.
    fn assert_later_quorum_writes_survive(&self, key: &[u8], marker: Version) {
        let key = str::from_utf8(key).unwrap();
        let forgets = self.forgets.iter().filter(|forget| forget.key == key);
        let mut erasable = forgets.clone().map(|forget| forget.first_version).max();
        let concurrent_write_count =
            forgets.map(|forget| forget.concurrent_write_count.unwrap_or(usize::MAX)).max();
        for (index, record) in self.writes.iter().enumerate() {
            for (version, write) in record.list_changes_of(key) {
                if Some(index) < concurrent_write_count || write.op.forgets() {
                    erasable = erasable.max(Some(version.next()));
                }
            }
        }
        for record in self.writes.iter().filter(|record| record.is_quorum_met) {
            for (version, _) in record.list_writes_to(key) {
                let is_erasable = Some(version) <= erasable;
                assert!(is_erasable || version > marker, "{key} of {} was erased", record.number);
            }
        }
    }

    pub fn list_counts(&self) -> [(&'static str, usize); 7] {
        let acknowledged = self.forgets.iter().filter(|forget| forget.is_acknowledged);
        [
            ("quorums met", self.writes.iter().filter(|write| write.is_quorum_met).count()),
            ("forgets acknowledged", acknowledged.count()),
            ("forgets superseded", self.superseded_count),
            ("late writes discarded", self.discarded_count),
            ("bodies placed within their budget", self.protected_body_count),
            ("bodies lost", self.lost_body_count),
            ("re-creations", self.re_creations_checked),
        ]
    }
}

impl ForgetRecord {
    fn find(&self, cluster: &Cluster, name: &str) -> Option<ClusterForget> {
        cluster.hosts.get(name)?;
        let mut known = cluster.list_forgets(name, self.key).into_iter();
        known.find(|forget| (&forget.id, forget.requested_at) == (&self.id.0, self.id.1))
    }

    fn is_acknowledged_by(&self, cluster: &Cluster, name: &str) -> bool {
        self.find(cluster, name).is_some_and(|forget| forget.acknowledged)
    }
}

impl WriteRecord {
    /// What can remain of the transaction without its record in `WRITES`, which has its lowest
    /// version: nothing, or the writes above a horizon that has discarded the others.
    fn list_remainders(&self, horizon: Option<Version>) -> Vec<Transaction> {
        let header = self.transaction.header();
        let mut versions: BTreeSet<_> =
            self.transaction.writes().map(|write| header.version_of(&write)).collect();
        versions.pop_last();
        let mut remainders = vec![self.transaction.only(|_| false)];
        for version in versions.into_iter().filter(|version| Some(*version) <= horizon) {
            remainders.push(self.transaction.only(|write| header.version_of(write) > version));
        }
        remainders
    }

    fn list_writes_to(&self, key: &str) -> impl Iterator<Item = (Version, Write<'_>)> {
        let writes = self.transaction.writes().filter(move |write| write.key == key.as_bytes());
        writes.map(|write| (self.transaction.header().version_of(&write), write))
    }

    /// The writes to `key`, and the truncates.
    fn list_changes_of(&self, key: &str) -> impl Iterator<Item = (Version, Write<'_>)> {
        let truncates = self.list_writes_to("").filter(|(_, write)| write.op == Op::Truncate);
        self.list_writes_to(key).chain(truncates)
    }

    fn list_secrets(&self, key: &str) -> Vec<usize> {
        let writes = self.list_writes_to(key).map(|(_, write)| write);
        find_secrets(writes.fold(Transaction::new("", 1), Transaction::write).as_bytes()).collect()
    }
}

/// What `transaction` adds to the counter `key`.
fn get_increment(transaction: &Transaction, key: &str) -> i64 {
    let model = Model::of([transaction]);
    let counter = model.keys.get(&(COUNTERS.into(), key.into()));
    counter.map_or(0, |record| record.fields["n"].as_int().unwrap())
}
