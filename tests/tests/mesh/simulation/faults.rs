//! Fault injection. The operator sends each command once, to one member.

use applyonce::{InstallMode, Markers};
use applyonce_tests::TestStore as Disk;

use super::history::Holdings;
use super::{SKEW_MS, Simulation};
use crate::host::FAR_SKEW_MS;
use crate::network::Faults;

pub enum StoreCopy {
    Backup(Vec<u8>),
    Directory(Disk),
}

impl Simulation<'_> {
    pub(super) fn inject_network_fault(&mut self) {
        let names = self.cluster.names();
        let network = &mut self.cluster.network;
        let rng = &mut self.rng;
        let links = names.iter().flat_map(|from| names.iter().map(move |to| (from, to)));
        let side: Vec<_> = names.iter().filter(|_| rng.u8(..3) == 0).collect();
        match rng.u8(..7) {
            0 | 1 => network.heal(),
            2 | 3 => {
                network.faults = Faults {
                    loss: rng.u8(..40),
                    duplication: rng.u8(..20),
                    delay: rng.u8(..60),
                    max_delay_ms: rng.choice([5, 200, 3000]).unwrap(),
                }
            }
            4 => links
                .filter(|_| rng.u8(..4) == 0)
                .for_each(|(from, to)| network.block_one_way(from, to)),
            _ => {
                network.blocked_links.clear();
                let across = links.filter(|(from, to)| side.contains(from) && !side.contains(to));
                across.for_each(|(from, to)| network.block_link(from, to));
            }
        }
        let state = format!("{:?} {:?}", network.faults, network.blocked_links).replace('"', "");
        self.record("network changes", state);
    }

    pub(super) fn maintain(&mut self) {
        self.cluster.hosts.values_mut().for_each(|host| host.maintain());
        self.record("rounds of maintenance", ());
    }

    pub(super) fn inject_member_fault(&mut self) {
        let name = self.pick_member();
        let other = self.pick_member();
        let size = self.cluster.list_members().count();
        self.history.record_promises(&self.cluster);
        match self.rng.u8(..20 + self.rollback_weight) {
            0..3 => {
                self.cluster.host(&name).crash();
                self.replacing.retain(|replacing| *replacing != name);
                self.record("crashes", &name);
                if name == other || self.rng.bool() {
                    self.cluster.start(&name);
                } else {
                    self.record("crashes that last", name);
                }
            }
            3 | 4 => self.start_all(),
            5..8 => {
                let near_ms = self.rng.i64(-SKEW_MS..=SKEW_MS);
                let choices = [near_ms, near_ms, near_ms * 4000, FAR_SKEW_MS, -FAR_SKEW_MS];
                let skew_ms = self.rng.choice(choices).unwrap();
                self.cluster.host(&name).set_clock_skew(skew_ms);
                self.record("clock jumps", (name, skew_ms));
            }
            8 if size < 7 => {
                let new = format!("n{}", self.created_count + 1);
                self.created_count += 1;
                self.cluster.join(&new, &name);
                self.history.record_uninformed(&new);
                self.record("joins", (new, name));
            }
            9 | 10 if size > 3 => self.remove_member(&name),
            20.. => self.snapshot_or_roll_back(&name),
            11 | 12 => self.resync(&name, &other),
            13 | 14 => {
                let held = Holdings::read(self.cluster.store(&name));
                self.cluster.host(&name).wipe_store();
                self.start_older(&name, &held, "re-seeds");
            }
            _ => self.copy_or_restore(&name, &other),
        }
    }

    fn start_all(&mut self) {
        for name in self.cluster.names() {
            if self.cluster.hosts[&name].node.is_none() {
                self.cluster.start(&name);
                self.record("late starts", name);
            }
        }
    }

    fn remove_member(&mut self, via: &str) {
        let known = self.cluster.node(via).members().into_iter().map(|member| member.name);
        let is_candidate = |name: &String| name != via && !self.is_removed(name);
        let candidates: Vec<_> = known.filter(is_candidate).collect();
        let Some(name) = self.rng.choice(candidates) else { return };
        // A removal that only `name` knows of would be lost with it, like an unreplicated write.
        if self
            .removals
            .iter()
            .any(|(removed, at)| *at == name && !self.knows_removal(via, removed))
        {
            return;
        }
        for (_, at) in self.removals.iter_mut().filter(|(_, at)| *at == name) {
            *at = via.into();
        }
        self.cluster.remove(&name, via);
        self.copies.remove(&name);
        self.machine_snapshot.take_if(|(machine, _)| *machine == name || machine == via);
        self.history.record_lost_forgets(&self.cluster);
        self.removals.push((name.clone(), via.into()));
        if self.rng.bool() {
            self.record("removals without stopping", (name, via));
        } else {
            let host = self.cluster.hosts.remove(&name).unwrap();
            self.history.record_loss(&Holdings::read(&host.disk), None);
            self.record("removals", (name, via));
        }
    }

    fn is_removed(&self, name: &str) -> bool {
        self.removals.iter().any(|(removed, _)| removed == name)
    }

    fn knows_removal(&self, name: &str, removed: &str) -> bool {
        let node = self.cluster.hosts[name].node.as_ref().unwrap();
        node.list_removed_members().iter().any(|known| known == removed)
    }

    fn resync(&mut self, name: &str, from: &str) {
        let mode = if self.rng.bool() { InstallMode::Merge } else { InstallMode::Replace };
        if self.cluster.node(name).resync(from, mode).is_ok() {
            self.replacing.extend((mode == InstallMode::Replace).then(|| name.into()));
            self.record("resyncs", (name, from, mode));
        }
    }

    fn snapshot_or_roll_back(&mut self, name: &str) {
        let Some((name, snapshot)) = self.machine_snapshot.take() else {
            self.replacing.retain(|replacing| replacing != name);
            self.machine_snapshot = Some((name.into(), self.cluster.snapshot_machine(name)));
            return self.record("machine snapshots", name);
        };
        let held = Holdings::read(self.cluster.store(&name));
        self.replacing.retain(|replacing| *replacing != name);
        if self.rng.bool() {
            self.cluster.host(&name).set_clock(snapshot.clock);
        }
        self.cluster.roll_back_machine(&name, snapshot);
        self.record_rollback(&name, &held);
        self.history.record_uninformed(&name);
        self.record("rollbacks while running", &name);
        // It accepts up to two writes before it receives any message.
        (0..self.rng.u8(..3)).for_each(|_| self.write_at(name.clone()));
    }

    fn copy_or_restore(&mut self, name: &str, peer: &str) {
        let copied = (self.rng.u8(..3) > 0).then(|| self.copies.pop_first()).flatten();
        let Some((name, copy)) = copied else {
            let host = self.cluster.host(name);
            host.disk.sync().unwrap();
            let copy = match self.rng.bool() {
                true => StoreCopy::Backup(host.backup()),
                false => StoreCopy::Directory(host.disk.copy()),
            };
            self.copies.insert(name.into(), copy);
            return self.record("copies", name);
        };
        let mut markers = Vec::new();
        self.cluster.store(peer).export_markers(&mut markers).unwrap();
        let host = self.cluster.host(&name);
        let held = Holdings::read(&host.disk);
        match copy {
            StoreCopy::Directory(directory) => host.roll_back_to(directory),
            StoreCopy::Backup(backup) if self.rng.bool() => host.restore(&backup, Markers::Waived),
            StoreCopy::Backup(backup) => host.restore(&backup, Markers::From(&mut &markers[..])),
        }
        self.start_older(&name, &held, "restores");
    }

    fn start_older(&mut self, name: &str, held: &Holdings, kind: &'static str) {
        self.replacing.retain(|replacing| replacing != name);
        self.record_rollback(name, held);
        self.history.record_uninformed(name);
        self.cluster.start(name);
        self.record(kind, name);
    }

    /// Records that the member, which held the writes `held`, has reverted to an older state.
    pub(super) fn record_rollback(&mut self, name: &str, held: &Holdings) {
        let host = self.cluster.host(name);
        host.begin_new_log();
        self.history.record_loss(held, Some(&host.disk));
        self.history.record_lost_forgets(&self.cluster);
    }

    /// Ends all faults. No operator command helps the members to converge.
    pub(super) fn end_faults(&mut self) {
        self.cluster.network.heal();
        self.cluster.hosts.values().for_each(|host| host.set_clock_skew(0));
        self.start_all();
        self.record("ends of faults", ());
    }
}
