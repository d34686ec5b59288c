//! A simulated network with configurable faults.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

const LATENCY: Duration = Duration::from_millis(1);

#[derive(Clone, PartialEq)]
pub struct Packet {
    pub from: String,
    pub to: String,
    pub bytes: Vec<u8>,
}

/// The probabilities are in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: u8,
    pub duplication: u8,
    /// A delayed packet is overtaken by later ones.
    pub delay: u8,
    pub max_delay_ms: u64,
}

pub struct Network {
    pub faults: Faults,
    /// The directed links, as sender and receiver, that drop every packet.
    pub blocked_links: BTreeSet<(String, String)>,
    /// Every packet sent while this is `Some`, delivered or not.
    pub captured_packets: Option<Vec<Packet>>,
    in_flight: BTreeMap<(Duration, u64), Packet>,
    sent: u64,
    rng: Rng,
}

impl Network {
    pub fn new(rng: Rng) -> Self {
        Self {
            faults: Faults::default(),
            blocked_links: BTreeSet::new(),
            captured_packets: None,
            in_flight: BTreeMap::new(),
            sent: 0,
            rng,
        }
    }

    pub fn send(&mut self, now: Duration, packet: Packet) {
        if let Some(packets) = &mut self.captured_packets {
            packets.push(packet.clone());
        }
        let Faults { loss, duplication, delay, max_delay_ms } = self.faults;
        if self.blocked_links.contains(&(packet.from.clone(), packet.to.clone()))
            || self.sample_probability(loss)
        {
            return;
        }
        for packet in
            std::iter::repeat_n(packet, 1 + usize::from(self.sample_probability(duplication)))
        {
            let delay_ms =
                if self.sample_probability(delay) { self.rng.u64(..=max_delay_ms) } else { 0 };
            self.sent += 1;
            let arrival = now + LATENCY + Duration::from_millis(delay_ms);
            self.in_flight.insert((arrival, self.sent), packet);
        }
    }

    fn sample_probability(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.keys().next().map(|(arrival, _)| *arrival)
    }

    pub fn pop_arrived(&mut self, now: Duration) -> Option<Packet> {
        Some(self.in_flight.first_entry().filter(|first| first.key().0 <= now)?.remove())
    }

    pub fn block_one_way(&mut self, from: &str, to: &str) {
        self.blocked_links.insert((from.into(), to.into()));
    }

    pub fn block_link(&mut self, one: &str, other: &str) {
        self.block_one_way(one, other);
        self.block_one_way(other, one);
    }

    pub fn heal(&mut self) {
        self.faults = Faults::default();
        self.blocked_links.clear();
    }
}
