//! The results of each `demo`.

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::{SAMPLE, Shell};

on_each_engine!(
    the_naive_log_doubles_while_ours_stops,
    the_stream_demo_shows_what_apply_leaves,
    only_the_naive_follower_resurrects,
    a_superseded_token_is_refused_or_marked
);

fn the_naive_log_doubles_while_ours_stops(engine: Engine) {
    let shell = &Shell::new(engine);
    let report = shell.run("demo echo --nodes 4 --rounds 5 --json ENGINE").parse_json();
    let get_column = |ring: &str, name: &str| -> Vec<u64> {
        report[ring].as_array().unwrap().iter().map(|round| round[name].as_u64().unwrap()).collect()
    };
    assert_eq!(get_column("naive", "logged"), [2, 6, 14, 30, 62]);
    assert_eq!(get_column("applyonce", "logged"), [1, 3, 4, 4, 4]);
    assert_eq!(get_column("applyonce", "delivered"), [2, 2, 4, 2, 0]);
    assert_eq!(std::fs::read_dir(shell.path(".")).unwrap().count(), 0);
}

fn the_stream_demo_shows_what_apply_leaves(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(SAMPLE, "apply s ENGINE").expect_ok();
    let dump = shell.run("dump s").expect_ok();
    assert!(dump.contains(r#""logins":1,"name":"Ada","plan":"team""#) && !dump.contains("bob"));
    assert!(shell.run("demo stream ENGINE").expect_ok().ends_with(&dump));
}

fn only_the_naive_follower_resurrects(engine: Engine) {
    let shell = &Shell::new(engine);
    let report = shell.run("demo resurrection --json ENGINE").parse_json();
    let get_column = |follower: &str| -> Vec<(&str, bool)> {
        let steps = report["steps"].as_array().unwrap().iter().map(|step| &step[follower]);
        steps
            .map(|store| (store["state"].as_str().unwrap(), store["files_with_value"] != 0))
            .collect()
    };
    let (on_disk, erased) = (("live", true), ("forgotten", false));
    assert_eq!(get_column("naive"), [on_disk, on_disk, erased, on_disk]);
    assert_eq!(get_column("applyonce"), [on_disk, on_disk, erased, erased]);
}

fn a_superseded_token_is_refused_or_marked(engine: Engine) {
    let shell = &Shell::new(engine);
    let report = shell.run("demo fence --json ENGINE").parse_json();
    let steps = report["steps"].as_array().unwrap();
    let results =
        steps.iter().map(|step| step["status"].as_str().or(step["refused"].as_str()).unwrap());
    let (reclaim, fenced) = ("reclaim_in_progress", "epoch_fence_violation");
    assert_eq!(Vec::from_iter(results), ["packed", reclaim, fenced, "packed", fenced, "shipped"]);
    assert_eq!(steps[3]["stale"], serde_json::json!({ "epoch": 41, "generation": 42 }));
    assert!(steps[0]["stale"].is_null() && steps[5]["stale"].is_null());
}
