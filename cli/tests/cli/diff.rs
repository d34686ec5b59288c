//! `digest` and `diff`.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{CommandOutput, Shell, build_puts};

on_each_engine!(digest_and_diff_agree_on_what_differs, diff_has_distinct_exit_codes);

fn digest_and_diff_agree_on_what_differs(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1, 2]), "apply a ENGINE").expect_ok();
    shell
        .run_with_stdin(
            &build_puts([2, 1]),
            &format!("apply b --node b --engine {}", shell.get_other_engine()),
        )
        .expect_ok();
    let digest = shell.run("digest a").expect_ok();
    assert_eq!((digest.len(), &digest), (33, &shell.run("digest b").expect_ok()));
    assert_eq!(shell.run("digest a --json").parse_json(), json!({ "digest": digest.trim() }));
    assert_eq!(shell.run("diff a b").expect_ok(), "");

    shell.run("put b t k2 {}").expect_ok();
    shell.run("delete b t k1").expect_ok();
    shell.run("put b t /w== {} --base64").expect_ok();
    assert_ne!(shell.run("digest b").expect_ok(), digest);
    let output = shell.run("diff a b");
    assert_eq!((output.code, &*output.stderr), (Some(1), ""));
    let lines = [
        r#"only left  "t" "k1""#,
        r#"differs    "t" "k2""#,
        r#"only right "t" {"$base64":"/w=="}"#,
    ];
    assert_eq!(Vec::from_iter(output.stdout.lines()), lines);
    let first = r#"{"table":"t","key":"k1","in_left":true,"in_right":false}"#;
    assert_eq!(shell.run("diff a b --json").stdout.lines().next(), Some(first));
}

fn diff_has_distinct_exit_codes(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts(1..=5000), "apply a ENGINE").expect_ok();
    shell.run("apply empty ENGINE").expect_ok();
    shell.run("diff a ./a").expect_ok();
    shell.run("diff a missing").expect_exit_code_2("there is no such directory");
    let mut child = shell.spawn("diff a empty");
    drop(child.stdout.take());
    assert_eq!(CommandOutput::from(child).code, Some(1));
}
