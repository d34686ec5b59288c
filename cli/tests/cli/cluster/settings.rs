//! The store's settings in a node's config, and the metrics' help lines.

use std::fs;
use std::path::Path;

use applyonce_tests::{Engine, wait_until};
use serde_json::json;

use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::{FORGET_OPTIONS, Shell};

#[test]
fn the_config_sets_the_purge_delay_and_retention() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "purge_delay_ms = 1\nretention_bytes = 5000");
    shell.run(r#"put c/n1/store t k {"v":"a-canary"} --node n1"#).expect_ok();
    shell.run(&format!("forget c/n1/store t k --no-purge {FORGET_OPTIONS}")).expect_ok();
    assert!(shell.contains_text("c/n1", "a-canary"));
    cluster.start(1);
    let client = cluster.client(1);
    let get_status = || client.get("/v1/status").expect_ok()["store"].take();
    wait_until("the forget is purged", || get_status()["pending_forgets"] == 0);
    let expected = json!({"bytes": 5000, "cap_bytes": 8_u64 << 30});
    assert_eq!(get_status()["retention"]["setting"], expected);
    cluster.stop(1);
    assert!(!shell.contains_text("c/n1", "a-canary"));

    cluster.edit_config(1, |text| format!("retention_cap_bytes = 4999\n{text}"));
    shell.run("serve c/n1/node.toml").expect_error("retention_cap_bytes is below retention_bytes");
}

#[test]
fn the_config_sets_the_version_unit() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 1, "version_unit = \"milliseconds\"");
    let version = cluster.client(1).send("PUT ~/k", "{}").expect_ok()["version"].as_u64().unwrap();
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    assert!(now_ms.abs_diff(version) < 600_000, "{version}");
    cluster.stop(1);
    cluster.edit_config(1, |text| text.replace("milliseconds", "sequence"));
    shell.run("serve c/n1/node.toml").expect_error("milliseconds");
}

#[test]
fn every_exported_metric_has_a_help_line() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 2, "");
    let client = cluster.client(1);
    client.send("PUT ~/k", "{}").expect_ok();
    client.send("POST ~/k/forget", FORGET_BODY).expect_ok();
    let metrics = client.get("/metrics").body;
    let types = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let names = Vec::from_iter(types.map(|(name, _)| name));
    assert!(names.len() >= 10, "{metrics}");
    for name in names {
        assert!(metrics.contains(&format!("# HELP {name} ")), "{name} has no help line");
    }
}

/// Covers the metrics that only a fault makes a node export.
#[test]
fn every_metric_in_the_sources_has_a_help_text() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let help = fs::read_to_string(workspace.join("server/src/http/metrics.rs")).unwrap();
    let mut names = Vec::new();
    for package in ["apply", "audit", "cli", "engine", "fence", "mesh", "server"] {
        collect_metric_names(&workspace.join(package).join("src"), &mut names);
    }
    assert!(names.len() >= 20, "{names:?}");
    names.retain(|name| !help.contains(&format!("\n{name} ")));
    assert!(names.is_empty(), "add {names:?} to server/src/http/metrics.rs");
}

fn collect_metric_names(path: &Path, names: &mut Vec<String>) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|entry| collect_metric_names(&entry.unwrap().path(), names));
    }
    let source = fs::read_to_string(path).unwrap();
    if source.contains("metrics::") {
        let literals = source.split('"').filter(|text| text.starts_with("applyonce_"));
        names.extend(literals.map(String::from));
    }
}
