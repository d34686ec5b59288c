//! Shell completion scripts.

use std::process::Command;

use applyonce_tests::Engine;

use crate::shell::Shell;

#[test]
fn bash_completes_commands_options_and_values() {
    let shell = Shell::new(Engine::Lmdb);
    shell.write_file("script", shell.run("completions bash").expect_ok());
    let complete = |line: &str| {
        let script = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _applyonce applyonce "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        bash.args(["-c", script]).arg(shell.path("script")).args(line.split(' '));
        String::from_utf8(bash.output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete("applyonce dig"), "digest\n");
    assert_eq!(complete("applyonce demo ec"), "echo\n");
    assert_eq!(complete("applyonce apply --eng"), "--engine\n");
    assert_eq!(complete("applyonce apply --engine lm"), "lmdb\n");
}

#[test]
fn every_shell_gets_a_script_and_another_name_is_refused() {
    let shell = Shell::new(Engine::Lmdb);
    for name in ["elvish", "fish", "powershell", "zsh"] {
        assert!(
            shell.run(&format!("completions {name}")).expect_ok().contains("sequence-versions")
        );
    }
    shell.run("completions csh").expect_exit_code_2("possible values: bash");
}
