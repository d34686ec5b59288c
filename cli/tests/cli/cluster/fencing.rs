//! Leases, tokens and delegated reads on nodes without etcd.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use applyonce_tests::Engine;
use serde_json::{Value, json};

use super::http_client::{HttpClient, Response};
use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

pub const FENCE: &str = "[fence]\naudience = 'shop'\n[fence.shards.'t/v3']\ntable = 't'\nprefix = 'k'\nmax_stale_gap = 1\n";
const SHARD: &str = "/v1/shards/t%2Fv3";
const READS: [&str; 5] =
    ["records/k1", "records", "indexes/by_v/records", "records/k1/history", "changes?from=1"];

/// The seller holds `t/v3` at epoch 1, and has written `k1` and `k2`. `settings` follows [`FENCE`].
fn start_leased_cluster<'a>(shell: &'a Shell, nodes: u16, settings: &str) -> Cluster<'a> {
    let mut cluster = Cluster::init(shell, nodes, "indexes.by_v = { table = 't', fields = ['v'] }");
    (1..=nodes)
        .for_each(|node| cluster.edit_config(node, |text| format!("{text}\n{FENCE}{settings}")));
    (1..=nodes).for_each(|node| cluster.spawn(node));
    (1..=nodes).for_each(|node| cluster.wait_for_health(node));
    let public = shell.run("key generate seller.key --json").parse_json();
    for node in 1..=nodes {
        cluster.wait_for_peers(node, nodes - 1);
        let key = public["key"].as_str().unwrap();
        shell.run(&format!("key trust c/n{node}/node.toml seller {key} --may-grant t")).expect_ok();
    }
    assert_eq!(run_lease_command(shell, "acquire", "seller")["epoch"], 1);
    for target in ["PUT ~/k1", "PUT ~/k2"] {
        let written = build_holder_client(&cluster, "seller", 1).send(target, r#"{"v":"SECRET"}"#);
        assert!(matches!(written.status, 200 | 202), "{written:?}");
    }
    cluster
}

fn run_lease_command(shell: &Shell, action: &str, rest: &str) -> Value {
    shell.run(format!("lease {action} c/n1/node.toml t/v3 --json {rest}").trim_end()).parse_json()
}

fn build_holder_client(cluster: &Cluster, holder: &str, epoch: u64) -> HttpClient {
    let client = cluster.client(1).with_header("Lease-Shard: t/v3");
    client
        .with_header(&format!("Lease-Holder: {holder}"))
        .with_header(&format!("Lease-Epoch: {epoch}"))
}

pub fn issue_token(shell: &Shell, options: &str) -> String {
    let issue = format!("token issue seller.key --issuer seller --audience shop {options}");
    shell.run(&issue).expect_ok().trim().into()
}

pub fn with_bearer_token(client: HttpClient, token: &str) -> HttpClient {
    client.without_token().with_header(&format!("Authorization: Bearer {token}"))
}

pub fn read_shard(client: &HttpClient, path: &str) -> Response {
    client.get(&format!("{SHARD}/{path}"))
}

fn assert_reads_fail(client: &HttpClient, status: u16, code: &str) {
    READS.iter().for_each(|path| read_shard(client, path).expect_error(status, code));
}

#[test]
fn a_delegate_reads_its_shard_until_the_generation_changes() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = start_leased_cluster(&shell, 1, "");
    cluster.client(1).send("PUT ~/outside", "{}").expect_ok();
    let old = with_bearer_token(cluster.client(1), &issue_token(&shell, "--scope t --epoch 1"));
    let response = read_shard(&old, "records/k1").expect_ok();
    assert_eq!(
        (&response["record"]["fields"]["v"], &response["stale"]),
        (&json!("SECRET"), &Value::Null)
    );
    read_shard(&old, "records/outside").expect_error(403, "outside_shard");
    assert_eq!(read_shard(&old, "records?prefix=o").expect_ok()["records"], json!([]));
    let first = read_shard(&old, "records?limit=1").expect_ok();
    let rest = read_shard(&old, &format!("records?cursor={}", first["next"].as_str().unwrap()))
        .expect_ok();
    assert_eq!([&first["records"][0]["key"], &rest["records"][0]["key"]], ["k1", "k2"]);
    assert!(rest["next"].is_null() && rest["records"][1].is_null());
    let feed = read_shard(&old, "changes?from=1").expect_ok();
    assert_eq!(feed["changes"].as_array().unwrap().len(), 2);
    read_shard(&old, "changes?from=999").expect_error(410, "needs_snapshot");

    let waiting =
        old.start_request(&format!("GET {SHARD}/changes?from={}&wait_ms=50000", feed["next"]), "");
    run_lease_command(&shell, "begin-reclaim", "");
    assert_reads_fail(&old, 503, "reclaim_in_progress");
    run_lease_command(&shell, "finish-reclaim", "carrier");
    build_holder_client(&cluster, "carrier", 2).send("PUT ~/k2", r#"{"v":"SECRET 2"}"#).expect_ok();
    let poll_response = Response::from(waiting);
    assert!(
        matches!(poll_response.status, 409 | 503) && !poll_response.body.contains("SECRET"),
        "{poll_response:?}"
    );
    cluster.stop(1);
    cluster.start(1);
    assert_reads_fail(&old, 409, "epoch_fence_violation");
    let rejection = read_shard(&old, "records/k1").expect_json(409);
    assert_eq!([&rejection["epoch"], &rejection["generation"]], [1, 2]);
    assert_eq!(rejection["fresh_token_helps"], true);

    let seen = &feed["changes"][1]["transaction"];
    let vector = format!("Version-Vector: {}", json!([[seen["origin"], 1, seen["log_key"]]]));
    let reconciling = old.clone().with_header(&vector);
    for path in ["records/k1", "records?prefix=k1", "records/k1/history"] {
        assert_eq!(
            read_shard(&reconciling, path).expect_ok()["stale"],
            json!({ "epoch": 1, "generation": 2 })
        );
    }
    for path in ["records/k2", "records", "indexes/by_v/records", "changes"] {
        read_shard(&reconciling, path).expect_error(409, "epoch_fence_violation");
    }
    read_shard(&reconciling.with_header(&vector), "records/k1").expect_error(400, "invalid");
    read_shard(&old.with_header("Version-Vector: SECRET"), "records/k1")
        .expect_error(400, "invalid");

    let fresh = with_bearer_token(cluster.client(1), &issue_token(&shell, "--scope t --epoch 2"));
    let first = read_shard(&fresh, "records/k2/history?limit=1").expect_ok();
    let rest =
        read_shard(&fresh, &format!("records/k2/history?from={}", first["next"])).expect_ok();
    assert!(rest["changes"][0].to_string().contains("SECRET 2") && rest["next"].is_null());
    cluster.client(1).send("POST ~/k1/forget", FORGET_BODY).expect_ok();
    assert_eq!(read_shard(&fresh, "records/k1").expect_ok()["record"]["state"], "forgotten");
    assert!(!read_shard(&fresh, "records/k1/history").expect_ok().to_string().contains("SECRET"));
}

#[test]
fn a_delegate_finds_only_its_shard_in_an_index() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = start_leased_cluster(&shell, 1, "");
    for target in ["PUT ~/a-outside", "PUT ~/z-outside", "PUT /v1/tables/other/records/k1"] {
        cluster.client(1).send(target, r#"{"v":"SECRET"}"#).expect_ok();
    }
    let other_index = r#"{"table":"other","fields":["v"]}"#;
    cluster.client(1).send("PUT /v1/indexes/other", other_index).expect_ok();
    let token = issue_token(&shell, "--scope t --epoch 1");
    let delegate = with_bearer_token(cluster.client(1), &token);

    let lookup = "indexes/by_v/records?equal=%22SECRET%22&limit=1";
    let first = read_shard(&delegate, lookup).expect_ok();
    let cursor = first["next"].as_str().unwrap();
    let second = read_shard(&delegate, &format!("{lookup}&cursor={cursor}")).expect_ok();
    assert_eq!([&first["records"][0]["key"], &second["records"][0]["key"]], ["k1", "k2"]);
    assert!(second["next"].is_null());
    read_shard(&delegate, "indexes/other/records").expect_error(403, "outside_shard");
    assert_eq!(delegate.get("/v1/indexes/by_v/records").status, 401);
}

#[test]
fn each_kind_of_token_opens_only_its_own_routes() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = start_leased_cluster(&shell, 1, "");
    let valid_token = issue_token(&shell, "--scope t/v3 --epoch 1");
    let delegate = with_bearer_token(cluster.client(1), &valid_token);
    for path in READS {
        read_shard(&delegate, path).expect_ok();
    }
    let fence_targets = "GET /v1/shards,POST /v1/shards/t%2Fv3/lease,GET /v1/issuers,\
        POST /v1/issuers/seller/keys,DELETE /v1/issuers/seller/keys/x,\
        PUT /v1/shards/t%2Fv3/records/k1,GET /v1/shards/t%2Fv3/records/k1/forget";
    for target in super::requests::TARGETS.split(',').chain(fence_targets.split(',')) {
        assert_eq!(delegate.send(target, "{}").status, 401, "{target}");
    }
    assert_reads_fail(&cluster.client(1), 401, "malformed_token");
    assert_reads_fail(&cluster.client(1).without_token(), 401, "malformed_token");

    let build_delegate =
        |options| with_bearer_token(cluster.client(1), &issue_token(&shell, options));
    assert_reads_fail(&build_delegate("--scope t/v --epoch 1"), 403, "out_of_scope");
    let getter = build_delegate("--scope t --epoch 1 --operations get");
    read_shard(&getter, READS[0]).expect_ok();
    READS[1..].iter().for_each(|path| read_shard(&getter, path).expect_error(403, "out_of_scope"));

    // The node has this token's grant in its cache.
    let id =
        shell.run_with_stdin(&valid_token, "token inspect --json").parse_json()["key_id"].clone();
    assert_eq!(shell.run("key public seller.key --json").parse_json()["id"], id);
    shell.run(&format!("key retire c/n1/node.toml seller {}", id.as_str().unwrap())).expect_ok();
    assert_reads_fail(&delegate, 401, "retired_key");
    let issuers = shell.run("key list c/n1/node.toml --json").parse_json();
    assert_eq!(issuers["issuers"]["seller"]["retired"], json!([id]));
    assert!(!shell.contains_text("n1.log", "v4.public"));
}

#[test]
fn a_write_needs_the_current_lease() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = start_leased_cluster(&shell, 1, "");
    let plain = cluster.client(1);
    let seller = build_holder_client(&cluster, "seller", 1);
    let rejection = plain.send("DELETE ~/k1", "").expect_json(409);
    assert_eq!([&rejection["code"], &rejection["host"]], ["lease_required", "n1"]);
    plain
        .clone()
        .with_header("Idempotency-Key: a")
        .send("PUT ~/k1", "{}")
        .expect_error(409, "lease_required");
    plain.clone().with_header("Lease-Epoch: 1").send("PUT ~/k1", "{}").expect_error(400, "invalid");
    shell.run("lease acquire c/n1/node.toml t/v3 carrier").expect_error(r#"leased to "seller""#);
    assert_eq!(run_lease_command(&shell, "renew", "seller 1")["epoch"], 1);
    let once = seller.clone().with_header("Idempotency-Key: b");
    once.send("PUT ~/k3", "{}").expect_ok();

    assert_eq!(run_lease_command(&shell, "transfer", "seller 1 --to carrier")["epoch"], 2);
    seller.send("PUT ~/k1", "{}").expect_error(409, "lease_lost");
    seller.with_header("Idempotency-Key: c").send("PUT ~/k1", "{}").expect_error(409, "lease_lost");
    assert_eq!(once.send("PUT ~/k3", "{}").expect_ok()["replayed"], true);
    assert_eq!(run_lease_command(&shell, "release", "carrier 2")["generation"], 3);
    assert_eq!(run_lease_command(&shell, "reopen", "--above 40")["generation"], 41);
    assert!(shell.run("lease list c/n1/node.toml").expect_ok().contains("generation 41, vacant"));
    assert_eq!(plain.get("~/k1").expect_ok()["fields"]["v"], "SECRET");
}

#[test]
fn another_member_refuses_and_names_the_host() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = start_leased_cluster(&shell, 2, "host = 'n1'");
    let delegate =
        with_bearer_token(cluster.client(2), &issue_token(&shell, "--scope t --epoch 1"));
    let seller =
        HttpClient { port: cluster.client(2).port, ..build_holder_client(&cluster, "seller", 1) };
    assert_eq!(read_shard(&delegate, "records/k1").expect_json(421)["host"], "n1");
    assert_eq!(seller.send("PUT ~/k1", "{}").expect_json(421)["host"], "n1");
    assert_eq!(cluster.client(2).send("PUT ~/k1", "{}").expect_json(409)["host"], "n1");
    cluster.wait_for_equal_digests();

    let add = format!("member add c/n1/node.toml n3 {}", cluster.format_addresses(3));
    cluster.edit_config(1, |text| text.replace("host = 'n1'", "# no host"));
    shell.run(&add).expect_error("must name its `host`");
    cluster.edit_config(1, |text| text.replace("# no host", "host = 'n1'"));
    shell.run(&add).expect_ok();
    cluster.start(3);
    cluster.client(3).send("PUT ~/k1", "{}").expect_error(409, "lease_required");

    cluster.stop(2);
    cluster.edit_config(2, |text| text.replace("host = 'n1'", ""));
    shell.run("serve c/n2/node.toml").expect_error("must name its `host`");
}

#[test]
fn a_host_that_has_lost_its_store_or_its_directory_repeats_no_generation() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = start_leased_cluster(&shell, 2, "host = 'n1'");
    let add = format!("member add c/n2/node.toml n1 {}", cluster.format_addresses(1));
    for lost in ["c/n1/store", "c/n1"] {
        cluster.stop(1);
        fs::remove_dir_all(shell.path(lost)).unwrap();
        if lost == "c/n1" {
            shell.run(&add).expect_ok();
        }
        for _ in 0..2 {
            cluster.start(1);
            shell.run("lease acquire c/n1/node.toml t/v3 seller").expect_error("restore");
            cluster.stop(1);
        }
        cluster.start(1);
        assert_eq!(run_lease_command(&shell, "reopen", "--above 9")["generation"], 10);
    }
}

#[test]
fn an_older_copy_of_the_store_closes_the_shard_and_a_move_does_not() {
    for &engine in Engine::ALL {
        let shell = Shell::new(engine);
        let mut cluster = start_leased_cluster(&shell, 1, "");
        let restart_after = |cluster: &mut Cluster, script: &str| {
            cluster.stop(1);
            let mut command = Command::new("sh");
            command.args(["-ec", script]).current_dir(shell.path("c/n1"));
            assert!(command.status().unwrap().success());
            cluster.start(1);
        };
        let seller = build_holder_client(&cluster, "seller", 1);
        let delegate =
            with_bearer_token(cluster.client(1), &issue_token(&shell, "--scope t --epoch 1"));
        let public_key = shell.run("key public seller.key --json").parse_json()["key"].take();
        let trust = format!(
            "key trust c/n1/node.toml seller {} --may-grant t",
            public_key.as_str().unwrap()
        );

        let script = r#"cp -a store copy; mv store moved; sed 's/"store"/"moved"/' node.toml >new; mv new node.toml"#;
        restart_after(&mut cluster, script);
        seller.send("PUT ~/k1", "{}").expect_ok();
        read_shard(&delegate, "records/k1").expect_ok();

        run_lease_command(&shell, "transfer", "seller 1 --to carrier");
        restart_after(&mut cluster, "mv moved original; cp -a copy moved");
        seller.send("PUT ~/k1", "{}").expect_error(503, "closed_after_restore");
        assert_reads_fail(&delegate, 401, "unknown_key");
        shell.run(&trust).expect_ok();
        assert_reads_fail(&delegate, 503, "closed_after_restore");
        assert_eq!(run_lease_command(&shell, "reopen", "--above 2")["generation"], 3);
        assert_reads_fail(&delegate, 409, "epoch_fence_violation");

        // The original has its own inodes, as a disk snapshot does. Only the counter file shows its age.
        restart_after(&mut cluster, "rm -r moved; mv original moved");
        build_holder_client(&cluster, "carrier", 2)
            .send("PUT ~/k1", "{}")
            .expect_error(503, "closed_after_restore");
    }
}

#[test]
fn a_signing_key_stays_private() {
    let shell = Shell::new(Engine::Lmdb);
    let printed = shell.run("key generate a.key").expect_ok();
    let secret = shell.read_file("a.key");
    assert!(secret.starts_with("k4.secret.") && !printed.contains("k4.secret"));
    assert_eq!(fs::metadata(shell.path("a.key")).unwrap().permissions().mode() & 0o777, 0o600);
    shell.run("key generate a.key").expect_error("already exists");
    assert_eq!(shell.run("key public a.key").expect_ok(), printed);
    let trust_secret_key = format!("key trust node.toml a {} --may-grant t", secret.trim());
    shell.run(&trust_secret_key).expect_error("not a public key");
    shell.run_with_stdin(&secret, "token inspect").expect_error("not a PASETO");
}
