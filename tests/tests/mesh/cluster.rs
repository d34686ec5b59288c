//! A cluster of members on a simulated network and virtual time.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Cursor};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use applyonce::{Builder, Draft, InstallMode, Retention, Store, fields};
use applyonce_mesh::{
    ClusterForget, Config, Error, Event, Member, MeshStatus, Node, PeerStatus, Quorum, RequestId,
    Result, Written,
};
use applyonce_tests::{Engine, set_tiny_sizes};
use fastrand::Rng;

use crate::host::{Host, MachineSnapshot, format_secret};
use crate::network::{Network, Packet};

pub const TABLE: &str = "users";
const TIMEOUT: Duration = Duration::from_secs(120);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Retains so little log that a lagging member needs a snapshot.
pub fn configure_short_log(builder: Builder) -> Builder {
    set_tiny_sizes(builder).retention(Retention { bytes: 1024, cap_bytes: 1024 })
}

pub struct Cluster {
    pub now: Duration,
    pub hosts: BTreeMap<String, Host>,
    pub network: Network,
    /// The configuration of the next member to start, except for `members`.
    pub config: Config,
    pub max_job_delay_ms: u64,
    /// Each with the member that it came from.
    pub events: Vec<(String, Event)>,
    /// How many snapshots have been fetched.
    pub snapshots: usize,
    engine: Engine,
    configure_store: fn(Builder) -> Builder,
    elapsed_micros: Arc<AtomicU64>,
    rng: Rng,
}

impl Cluster {
    /// Starts the members `n1`, `n2` and so on with default settings, and lets them connect.
    pub fn new(engine: Engine, size: usize) -> Self {
        Self::with_config(engine, size, |builder| builder, |_| {})
    }

    pub fn with_config(
        engine: Engine,
        size: usize,
        configure_store: fn(Builder) -> Builder,
        configure: impl FnOnce(&mut Config),
    ) -> Self {
        let mut cluster = Self::create_stopped(engine, size, configure_store, configure);
        cluster.names().iter().for_each(|name| cluster.start(name));
        cluster.run(ms(20));
        cluster
    }

    pub fn create_stopped(
        engine: Engine,
        size: usize,
        configure_store: fn(Builder) -> Builder,
        configure: impl FnOnce(&mut Config),
    ) -> Self {
        let mut cluster = Self {
            now: Duration::ZERO,
            hosts: BTreeMap::new(),
            network: Network::new(Rng::with_seed(0)),
            config: Config::new([]),
            max_job_delay_ms: 0,
            events: Vec::new(),
            snapshots: 0,
            engine,
            configure_store,
            elapsed_micros: Arc::default(),
            rng: Rng::with_seed(0),
        };
        configure(&mut cluster.config);
        let members: Vec<_> =
            (1..=size).map(|number| Member::new(format!("n{number}"), "")).collect();
        members.iter().for_each(|member| cluster.create(&member.name, members.clone()));
        cluster
    }

    pub fn create(&mut self, name: &str, configured_members: Vec<Member>) {
        let mut host = Host::new(
            self.engine,
            name,
            Arc::clone(&self.elapsed_micros),
            self.configure_store,
            self.rng.fork(),
        );
        host.configured_members = configured_members;
        self.hosts.insert(name.into(), host);
    }

    pub fn start(&mut self, name: &str) {
        let incarnation = self.rng.u64(..);
        self.start_incarnation(name, incarnation);
    }

    /// Restarts the member, and returns a snapshot of its machine at the start.
    pub fn snapshot_machine(&mut self, name: &str) -> MachineSnapshot {
        let random = self.rng.u64(..);
        let snapshot = self.host(name).take_snapshot(random);
        self.start_incarnation(name, random);
        self.host(name).fix_origin(random);
        snapshot
    }

    pub fn roll_back_machine(&mut self, name: &str, snapshot: MachineSnapshot) {
        let incarnation = snapshot.random;
        self.host(name).load_snapshot(snapshot);
        self.start_incarnation(name, incarnation);
        self.host(name).fix_origin(incarnation);
    }

    fn start_incarnation(&mut self, name: &str, incarnation: u64) {
        let mut config = self.config.clone();
        let host = &self.hosts[name];
        config.members = host.configured_members.clone();
        config.is_joining = host.is_joining;
        config.membership_file = Some(host.get_membership_file());
        let node = Node::new(self.now, self.store(name).clone(), config, incarnation);
        let host = self.host(name);
        host.node = Some(node.unwrap());
        host.due = Duration::ZERO;
    }

    pub fn restart(&mut self, name: &str) {
        self.host(name).crash();
        self.start(name);
    }

    /// Starts a new member, and adds it to the membership of `via`.
    pub fn join(&mut self, name: &str, via: &str) {
        self.node(via).add_member(Member::new(name, "")).unwrap();
        let members = self.node(via).members();
        self.create(name, members);
        self.host(name).is_joining = true;
        self.start(name);
    }

    /// Removes the member `name` at `via`, and leaves it running.
    pub fn remove(&mut self, name: &str, via: &str) {
        self.node(via).force_remove_member(name).unwrap();
        self.host(name).is_removed = true;
    }

    /// Starts the member again with an empty store.
    pub fn reseed(&mut self, name: &str) {
        self.host(name).wipe_store();
        self.start(name);
    }

    /// The hosts that have not been removed.
    pub fn list_members(&self) -> impl Iterator<Item = (&String, &Host)> {
        self.hosts.iter().filter(|(_, host)| !host.is_removed)
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self, name: &str) {
        self.run_until("readiness", |cluster| cluster.hosts[name].is_ready());
    }

    pub fn isolate(&mut self, name: &str) {
        self.names().iter().for_each(|other| self.network.block_link(name, other));
    }

    pub fn names(&self) -> Vec<String> {
        self.hosts.keys().cloned().collect()
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    pub fn store(&self, name: &str) -> &Store {
        &self.hosts[name].disk
    }

    /// The node, which is driven at the next step.
    pub fn node(&mut self, name: &str) -> &mut Node {
        let host = self.host(name);
        host.due = Duration::ZERO;
        host.node.as_mut().unwrap()
    }

    pub fn get_status(&self, name: &str) -> MeshStatus {
        self.hosts[name].node.as_ref().unwrap().status(self.now).unwrap()
    }

    pub fn get_peer_status(&self, seen_by: &str, name: &str) -> PeerStatus {
        self.get_status(seen_by).peers.into_iter().find(|peer| peer.name == name).unwrap()
    }

    pub fn write(
        &mut self,
        name: &str,
        build: impl FnOnce(&mut Draft) -> applyonce::Result<()>,
    ) -> Result<Written<()>> {
        self.node(name).writer().submit(build).wait()
    }

    pub fn put(&mut self, name: &str, key: &str, number: usize) -> Written<()> {
        self.write(name, |tx| tx.put(TABLE, key, fields! { "email": format_secret(number) }))
            .unwrap()
    }

    pub fn has_record(&self, name: &str, key: &str) -> bool {
        self.store(name).get(TABLE, key).unwrap().exists()
    }

    pub fn request_quorum(&mut self, name: &str, written: Written<()>) -> RequestId {
        let now = self.now;
        self.node(name).await_quorum(now, written.claim.unwrap())
    }

    pub fn wait_for_quorum(&mut self, name: &str, written: Written<()>) -> Quorum {
        let request_id = self.request_quorum(name, written);
        self.wait_for_event(name, |event| match event {
            Event::Quorum(id, quorum) if *id == request_id => Some(*quorum),
            _ => None,
        })
    }

    pub fn request_forget(&mut self, name: &str, key: &str) -> RequestId {
        let now = self.now;
        self.node(name).forget(now, TABLE, key.as_bytes(), "dsar-1", "gdpr_art17").unwrap()
    }

    pub fn forget(&mut self, name: &str, key: &str) -> ClusterForget {
        let request_id = self.request_forget(name, key);
        self.wait_for_event(name, |event| match event {
            Event::Forget(id, forget) if *id == request_id => Some((**forget).clone()),
            _ => None,
        })
    }

    /// The forgets of `key` that a member knows of.
    pub fn list_forgets(&self, name: &str, key: &str) -> Vec<ClusterForget> {
        let forgets = self.hosts[name].node.iter();
        let forgets = forgets.flat_map(|node| node.forgets(Some((TABLE, key.as_bytes()))));
        forgets.map(Result::unwrap).collect()
    }

    /// Runs until the member emits an event for which `extract` returns `Some`.
    pub fn wait_for_event<T>(&mut self, name: &str, extract: impl Fn(&Event) -> Option<T>) -> T {
        let find = |cluster: &Self| {
            cluster
                .events
                .iter()
                .filter(|(from, _)| from == name)
                .find_map(|(_, event)| extract(event))
        };
        self.events.clear();
        self.run_until("an event", |cluster| find(cluster).is_some());
        find(self).unwrap()
    }

    /// Runs until the member has a job of `kind`, and returns its index in `jobs`.
    #[track_caller]
    pub fn wait_for_job(&mut self, name: &str, kind: &str) -> usize {
        let find_index = |cluster: &Self| {
            cluster.hosts[name].jobs.iter().position(|(_, job)| format!("{job:?}").contains(kind))
        };
        self.run_until("a job", |cluster| find_index(cluster).is_some());
        find_index(self).unwrap()
    }

    pub fn resync(&mut self, name: &str, from: &str, mode: InstallMode) -> Result<()> {
        self.node(name).resync(from, mode)?;
        self.wait_for_event(name, |event| match event {
            Event::Resynced(_, result) => Some(result.clone()),
            _ => None,
        })
    }

    pub fn has_equal_receipts(&self) -> bool {
        let receipts: Vec<_> = self.list_members().map(|(_, host)| host.receipts()).collect();
        receipts.iter().all(|held| *held == receipts[0])
    }

    /// Runs until all hold the same transactions, and asserts that their digests are then equal.
    #[track_caller]
    pub fn converge(&mut self) {
        self.run_until("equal receipts", Self::has_equal_receipts);
        assert!(self.has_equal_digests(), "the digests differ");
    }

    pub fn has_equal_digests(&self) -> bool {
        let digests = self.list_members().map(|(_, host)| host.disk.view().digest().unwrap().0);
        digests.collect::<BTreeSet<_>>().len() == 1
    }

    #[track_caller]
    pub fn run_until(&mut self, description: &str, is_done: impl Fn(&Self) -> bool) {
        let end = self.now + TIMEOUT;
        while !is_done(self) {
            assert!(
                self.step(end),
                "timed out waiting for {description}: {:#?}",
                self.list_statuses()
            );
        }
    }

    pub fn list_statuses(&self) -> Vec<MeshStatus> {
        let nodes = self.list_members().filter_map(|(_, host)| host.node.as_ref());
        nodes.map(|node| node.status(self.now).unwrap()).collect()
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.step(end) {}
    }

    /// Advances to the next scheduled time and runs its work. Returns false if that is after `end`.
    pub fn step(&mut self, end: Duration) -> bool {
        let running = self.hosts.values().filter(|host| host.node.is_some());
        let times = running.flat_map(|host| host.jobs.iter().map(|(at, _)| *at).chain([host.due]));
        let next = times.chain(self.network.next_arrival()).min().filter(|next| *next <= end);
        self.now = self.now.max(next.unwrap_or(end));
        self.elapsed_micros.store(self.now.as_micros() as u64, Ordering::Relaxed);
        while let Some(packet) = self.network.pop_arrived(self.now) {
            self.deliver(&packet);
        }
        for name in self.names() {
            self.run_jobs(&name);
            self.drive(&name);
        }
        next.is_some()
    }

    fn deliver(&mut self, Packet { from, to, bytes }: &Packet) {
        let now = self.now;
        if self.hosts.get(to).is_some_and(|host| host.node.is_some()) {
            match self.node(to).receive(now, from, bytes) {
                Ok(()) | Err(Error::NotAMember(_) | Error::Removed(_)) => {}
                Err(error) => panic!("{to} refused a message from {from}: {error}"),
            }
        }
    }

    fn run_jobs(&mut self, name: &str) {
        let now = self.now;
        let due: Vec<_> = self.host(name).jobs.extract_if(.., |(at, _)| *at <= now).collect();
        for (_, job) in due {
            let finished = job.run(|from| self.fetch_snapshot(from, name));
            self.node(name).finish_job(now, finished);
        }
    }

    fn fetch_snapshot(&mut self, from: &str, to: &str) -> io::Result<Cursor<Vec<u8>>> {
        let is_cut = self.network.blocked_links.contains(&(from.into(), to.into()));
        let source = self.hosts.get(from).filter(|host| {
            let is_member = |member: &Member| member.name == to;
            !is_cut && host.node.as_ref().is_some_and(|node| node.members().iter().any(is_member))
        });
        let mut snapshot = Vec::new();
        source.ok_or(io::ErrorKind::TimedOut)?.disk.snapshot_for(to, to, &mut snapshot).unwrap();
        self.snapshots += 1;
        Ok(Cursor::new(snapshot))
    }

    fn drive(&mut self, name: &str) {
        let Host { disk, node, jobs, due, .. } = self.hosts.get_mut(name).unwrap();
        let Some(node) = node else { return };
        if *due > self.now {
            return;
        }
        // Syncing first makes the waker unnecessary, and the run independent of thread timing.
        disk.sync().unwrap();
        let position = disk.view().position().unwrap();
        node.drive(self.now, Waker::noop());
        // `drive` can itself commit deferred batches, whose sync would wake a real driver.
        disk.sync().unwrap();
        if disk.view().position().unwrap() != position {
            node.drive(self.now, Waker::noop());
        }
        while let Some(transmit) = node.poll_transmit() {
            let packet = Packet { from: name.into(), to: transmit.to, bytes: transmit.bytes };
            self.network.send(self.now, packet);
        }
        while let Some(job) = node.poll_job() {
            jobs.push((self.now + ms(self.rng.u64(..=self.max_job_delay_ms)), job));
        }
        self.events.extend(std::iter::from_fn(|| Some((name.into(), node.poll_event()?))));
        *due = node.deadline();
        assert!(*due > self.now, "{name} would keep its driver spinning");
    }
}
