//! `queuellm completions`.

use std::process::Command;

use crate::support::{queuellm, refusal, stderr_of, temp_dir};

fn script(shell: &str) -> String {
    let output = queuellm().args(["completions", shell]).output().unwrap();
    assert!(output.status.success(), "{}", stderr_of(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bash_completes_commands_flags_and_values() {
    // Calls the function that the script registered, as a tab would.
    const TAB: &str = r#"source "$1"; shift
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        complete=$(complete -p queuellm | sed 's/.*-F \([^ ]*\).*/\1/')
        "$complete" queuellm "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
        echo "${COMPREPLY[@]}""#;
    let folder = temp_dir();
    let file = folder.path().join("queuellm.bash");
    std::fs::write(&file, script("bash")).unwrap();
    for (typed, offered) in [
        ("queuellm do", "doctor\n"),
        ("queuellm serve --mem", "--memory\n"),
        ("queuellm run --backend c", "cpu cuda\n"),
        ("queuellm grammar ch", "check\n"),
    ] {
        let mut bash = Command::new("bash");
        let output =
            bash.args(["-c", TAB, "bash"]).arg(&file).args(typed.split(' ')).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), offered, "{}", stderr_of(&output));
    }
}

#[test]
fn the_other_shells_get_a_script_and_an_unknown_one_gets_their_names() {
    let message = refusal(queuellm().args(["completions", "csh"]));
    for shell in ["elvish", "fish", "powershell", "zsh"] {
        assert!(script(shell).contains("max-read-rate") && message.contains(shell), "{shell}");
    }
}
