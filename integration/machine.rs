//! What the binary asks of the machine.

use std::process::Command;

use crate::support::{json_of, model, run_command};

#[test]
fn a_low_default_limit_on_open_files_is_raised() {
    let own = run_command(&model("llama3"), &["--max-tokens=1", "Hi"]);
    let run_after = |limit: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh"]);
        for (name, value) in own.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell.arg(own.get_program()).args(own.get_args()).output().unwrap()
    };
    assert!(!run_after("-n 5").status.success(), "three shards need more");
    json_of(&run_after("-S -n 5"));
}

#[cfg(target_os = "macos")]
#[tokio::test]
async fn the_machine_may_sleep_only_while_there_is_no_work() {
    use crate::support::server::{Server, eventually, request};
    use crate::support::{arg, long_model};

    let folder = long_model();
    let server = Server::start(arg(folder.path()), &[]);
    let is_kept_awake = || {
        let listing = Command::new("pmset").args(["-g", "assertions"]).output().unwrap().stdout;
        let own = format!("pid {}(", server.pid());
        let listing = String::from_utf8_lossy(&listing);
        listing.lines().any(|line| line.contains(&own) && line.contains("UserIdleSystemSleep"))
    };
    assert!(!is_kept_awake());
    let endless = server.client().await.generate(request("Hello", 100_000)).await.unwrap();
    eventually("the machine is kept awake", async || is_kept_awake().then_some(())).await;
    drop(endless);
    eventually("the machine may sleep", async || (!is_kept_awake()).then_some(())).await;
}
