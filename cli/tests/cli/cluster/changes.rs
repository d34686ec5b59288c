//! A table's change feed as server-sent events, and `changes` on a running node.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::{Value, json};

use super::http_client::HttpClient;
use super::nodes::{Cluster, FORGET_BODY};
use crate::changes::list_keys;
use crate::shell::Shell;

on_each_engine!(
    a_subscriber_follows_resumes_and_is_rejected_elsewhere,
    the_command_follows_a_node_and_saves_its_cursor,
);

const CAPTURE: &str = "tables.t = { capture_changes = true }";
const CHANGES: &str = "/v1/tables/t/changes";

struct Subscriber(BufReader<TcpStream>);

#[derive(Debug, Default)]
struct Event {
    name: String,
    id: String,
    data: Value,
}

impl Subscriber {
    /// Uses HTTP/1.0, so that the body is not chunked.
    fn connect(client: &HttpClient, query: &str) -> Self {
        let head = client.build_head(&format!("GET {CHANGES}?{query}"));
        let mut reader = BufReader::new(client.send_raw(&head.replace("HTTP/1.1", "HTTP/1.0")));
        let lines = (&mut reader).lines().map(Result::unwrap);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        assert!(head.contains(&"content-type: text/event-stream".into()), "{head:?}");
        Self(reader)
    }

    fn read_event(&mut self) -> Option<Event> {
        let mut event = Event::default();
        for line in (&mut self.0).lines().map(Result::unwrap) {
            match line.split_once(": ") {
                Some(("event", name)) => event.name = name.into(),
                Some(("id", id)) => event.id = id.into(),
                Some(("data", data)) => event.data = serde_json::from_str(data).unwrap(),
                _ if line.is_empty() && !event.name.is_empty() => return Some(event),
                _ => panic!("unexpected line {line:?}"),
            }
        }
        None
    }

    /// The next event that is not a keep-alive.
    fn read_past_positions(&mut self) -> Option<Event> {
        std::iter::from_fn(|| self.read_event()).find(|event| event.name != "position")
    }

    fn read_change(&mut self) -> (String, Value) {
        let event = self.read_past_positions().unwrap();
        assert_eq!((event.name.as_str(), &event.data["position"]), ("changes", &json!(event.id)));
        (event.id, event.data["changes"][0].clone())
    }
}

fn a_subscriber_follows_resumes_and_is_rejected_elsewhere(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 2, CAPTURE);
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    n1.send("PUT ~/a1", r#"{"v":1}"#).expect_ok();
    let mut subscriber = Subscriber::connect(&n1, "prefix=a");
    assert_eq!(subscriber.read_event().unwrap().name, "position");
    n2.send("PUT ~/b", "{}").expect_ok();
    n2.send("PUT ~/a1", "{\"v\": [\r\n2\n]}").expect_ok();
    let (id, change) = subscriber.read_change();
    assert_eq!(
        (&change["old"]["fields"], &change["new"]["fields"]),
        (&json!({"v": 1}), &json!({"v": [2]}))
    );

    // The node exits although the subscriber is connected.
    cluster.stop(1);
    assert!(subscriber.read_past_positions().is_none());
    cluster.start(1);
    n1.send("PUT ~/a2", r#"{"v":"SECRET"}"#).expect_ok();
    n1.send("POST ~/a2/forget", FORGET_BODY).expect_ok();
    let header = format!("Last-Event-ID: {id}");
    let mut resumed = Subscriber::connect(&n1.clone().with_header(&header), "prefix=a&from=oldest");
    let (_, erased) = resumed.read_change();
    assert_eq!(erased["new"], json!({"table": "t", "key": "a2", "state": "forgotten"}));
    assert_eq!(resumed.read_change().1["is_forget"], true);

    n2.clone().with_header(&header).get(CHANGES).expect_error(410, "needs_snapshot");
    n1.get(&format!("{CHANGES}?from=12")).expect_error(400, "invalid");
    n1.get(&format!("{CHANGES}?cursor=none")).expect_error(404, "no_cursor");
    n1.get("/v1/tables/other/changes").expect_error(409, "not_captured");
    assert_eq!(n1.clone().without_token().get(CHANGES).status, 401);

    let mut subscriber = Subscriber::connect(&n2, "");
    shell.run("resync c/n2/node.toml --from n1 --replace").expect_ok();
    let error = subscriber.read_past_positions().unwrap();
    assert_eq!(error.name, "error");
    assert!(
        ["needs_snapshot", "starting"].contains(&error.data["code"].as_str().unwrap()),
        "{error:?}"
    );
    assert!(subscriber.read_event().is_none());
}

#[test]
fn keep_alives_advance_the_position_and_an_expiry_is_sent() {
    let shell = &Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(shell, 1, &format!("request_timeout_ms = 2000\n{CAPTURE}"));
    let client = cluster.client(1);
    let mut subscriber = Subscriber::connect(&client, "prefix=a");
    let first = subscriber.read_event().unwrap();
    client.send("PUT ~/other", "{}").expect_ok();
    wait_until("a keep-alive has a later position", || {
        let event = subscriber.read_event().unwrap();
        assert_eq!(event.name, "position");
        event.id != first.id
    });

    let written = client.send("PUT ~/other", "{}").expect_ok();
    let expires_at = written["version"].as_u64().unwrap() + 3_000_000;
    let put =
        json!({"op": "put", "table": "t", "key": "a", "fields": {}, "expires_at": expires_at});
    client.send("POST /v1/transactions", &json!({ "writes": [put] }).to_string()).expect_ok();
    assert_eq!(subscriber.read_change().1["new"]["state"], "live");
    assert_eq!(subscriber.read_change().1["new"]["state"], "expired");
}

#[test]
fn slow_subscribers_share_the_memory_limit() {
    let shell = &Shell::new(Engine::Lmdb);
    let settings =
        format!("request_timeout_ms = 600000\nresponse_memory_bytes = 16000000\n{CAPTURE}");
    let cluster = Cluster::start_new(shell, 1, &settings);
    let client = cluster.client(1);
    let body = json!({ "v": "x".repeat(10_000) }).to_string();
    for key in 0..600 {
        client.send(&format!("PUT ~/{key}"), &body).expect_ok();
    }
    // Many more than the 32 streams that may occupy a thread.
    let mut subscribers =
        Vec::from_iter((0..100).map(|_| Subscriber::connect(&client, "from=oldest")));
    for subscriber in &mut subscribers {
        subscriber.read_change();
    }
    let mut reader = Subscriber::connect(&client, "from=oldest&follow=false");
    let names = Vec::from_iter(std::iter::from_fn(|| reader.read_event()).map(|event| event.name));
    assert_eq!((names.len(), names[601].as_str()), (602, "end"));
    // Without the budget, each subscriber would hold a page of 4 MiB.
    let peak_mebibytes = cluster.get_peak_memory_bytes(1) >> 20;
    println!("peak memory with 100 slow subscribers: {peak_mebibytes} MiB");
    assert!(peak_mebibytes < 250, "{peak_mebibytes} MiB");
}

fn the_command_follows_a_node_and_saves_its_cursor(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 1, CAPTURE);
    let client = cluster.client(1);
    let command = "changes c/n1/node.toml t --cursor reader";
    for key in ["a", "b"] {
        client.send(&format!("PUT ~/{key}"), "{}").expect_ok();
        assert_eq!(list_keys(&shell.run(command).parse_json_lines()), [key]);
    }
    assert_eq!(list_keys(&shell.run("changes c/n1/node.toml t").parse_json_lines()), ["a", "b"]);

    let mut follower = shell.spawn(&format!("{command} --follow"));
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for key in ["c", "d"] {
        client.send(&format!("PUT ~/{key}"), "{}").expect_ok();
        assert_eq!(list_keys(&[lines.next().unwrap().unwrap().parse().unwrap()]), [key]);
    }
    cluster.stop(1);
    assert_eq!(follower.wait().unwrap().code(), Some(1));

    cluster.start(1);
    client.send("DELETE /v1/change-cursors/reader", "").expect_ok();
    client.send("DELETE /v1/change-cursors/reader", "").expect_error(404, "no_cursor");
    let foreign = "PUT /v1/change-cursors/reader?position=2-0000000000000000";
    client.send(foreign, "").expect_error(410, "needs_snapshot");
}

#[test]
fn the_log_route_selects_writes_by_outcome() {
    let shell = &Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(shell, 1, "");
    cluster.stop(1);
    let put = json!([{"op": "put", "table": "t", "key": "k", "fields": {}}]);
    let lines = [2, 1].map(|log_key| json!({"origin": "a", "log_key": log_key, "writes": put}));
    shell.run_with_stdin(&format!("{}\n{}\n", lines[0], lines[1]), "apply c/n1/store").expect_ok();
    let first_position =
        shell.run("status c/n1/store --json").parse_json()["complete_from"].clone();
    cluster.start(1);
    let path = format!("/v1/changes?from={first_position}&outcome");
    let page = cluster.client(1).get(&format!("{path}=rejected,superseded")).expect_ok();
    let changes = page["changes"].as_array().unwrap();
    assert_eq!((changes.len(), &changes[0]["transaction"]["log_key"]), (1, &json!(1)));
    cluster.client(1).get(&format!("{path}=lost")).expect_error(400, "invalid");
}
