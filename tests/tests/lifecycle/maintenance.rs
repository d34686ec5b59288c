//! Background maintenance and metrics.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use applyonce::Position;
use applyonce_tests::{Engine, apply_new, on_each_engine};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};

use crate::*;

on_each_engine!(background_maintenance_prunes_collects_and_purges, metrics_are_reported);

fn background_maintenance_prunes_collects_and_purges(engine: Engine) {
    let retention = Retention { bytes: 2000, cap_bytes: 2000 };
    let store = engine.open_with(move |builder| {
        set_tiny_sizes(builder).retention(retention).purge_delay(Duration::ZERO)
    });
    let mut source = store.source("a").unwrap();
    source.submit_batch(&puts(1..=300)).unwrap();
    source.submit_batch(&[delete("a", 301, "000001"), forget("a", 302, "000002")]).unwrap();
    source.flush().unwrap();
    wait_until("maintenance has pruned, purged and collected", || {
        let status = store.status().unwrap();
        status.retention.log_bytes <= 2000
            && status.pending_forgets == 0
            && get_state(&store, "000001") == State::Absent
    });
}

fn metrics_are_reported(engine: Engine) {
    let store = engine.open_with(set_short_retention);
    let metrics = MetricRecorder::default();
    metrics::with_local_recorder(&metrics, || {
        store.save_cursor("audit", Position(1)).unwrap();
        apply_new(&store, &puts(1..=200));
        store.apply_batch(&puts(1..=3));
        apply_new(&store, &[delete("b", 9, "k"), put("b", 8, "k", 1), forget("b", 7, "j")]);
        collect_up_to(&store, 9);
    });
    let status = store.status().unwrap();
    for (name, expected) in [
        ("applied_total", 203),
        ("duplicates_total origin=a", 3),
        ("writes_total outcome=applied", 202),
        ("writes_total outcome=rejected", 1),
        ("collected_rows_total", 1),
    ] {
        assert_eq!(metrics.get_bits(name), expected, "{name}");
    }
    for (name, expected) in [
        ("log_bytes", status.retention.log_bytes),
        ("buffered_bytes", status.buffered_bytes as u64),
        ("cursor_lag cursor=audit", status.last_position.0),
        ("retention_held by=cursor", 1),
        ("retention_held by=backup", 0),
        ("pending_forgets", 1),
    ] {
        assert_eq!(f64::from_bits(metrics.get_bits(name)), expected as f64, "{name}");
    }
    assert!(metrics.get_bits("sync_seconds") > 0);
}

/// Each series under its name and labels. A histogram only counts how often it was asked for.
#[derive(Default)]
struct MetricRecorder(Mutex<HashMap<String, Arc<AtomicU64>>>);

impl MetricRecorder {
    fn get_series(&self, key: &Key) -> Arc<AtomicU64> {
        let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
        let name = format!("{}{}", key.name(), String::from_iter(labels));
        Arc::clone(self.0.lock().unwrap().entry(name).or_default())
    }

    fn get_bits(&self, name: &str) -> u64 {
        self.0.lock().unwrap()[&format!("applyonce_{name}")].load(Ordering::SeqCst)
    }
}

impl metrics::Recorder for MetricRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        Counter::from_arc(self.get_series(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata) -> Gauge {
        Gauge::from_arc(self.get_series(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        self.get_series(key).fetch_add(1, Ordering::SeqCst);
        Histogram::noop()
    }
}
