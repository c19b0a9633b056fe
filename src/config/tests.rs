use clap::Parser;

use super::*;
use queuellm_base::memory::MIB;

const EXAMPLE: &str = include_str!("../../config/queuellm.toml");

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    server: ServerFlags,
}

/// Loads from `q.toml` in a scratch folder, which errors and paths show as `DIR`.
fn load(toml: &str, variables: &[(&str, &str)], flags: &[&str]) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("q.toml");
    std::fs::write(&file, toml).unwrap();
    let flags =
        Flags::parse_from([&["queuellm", "--config", file.to_str().unwrap()], flags].concat());
    let variables: Vec<_> = variables.iter().map(|&(n, v)| (n.into(), v.into())).collect();
    Settings::from_sources(&flags.engine, &flags.server, &variables)
        .map_err(|error| error.to_string().replace(folder.path().to_str().unwrap(), "DIR"))
}

#[test]
fn the_example_file_states_the_defaults() {
    assert_eq!(load(EXAMPLE, &[], &[]).unwrap(), Settings::default());
}

#[test]
fn the_example_file_shows_every_key_with_a_good_value() {
    let is_example = |rest: &&str| rest.starts_with(char::is_alphabetic);
    let lines =
        EXAMPLE.lines().map(|line| line.strip_prefix('#').filter(is_example).unwrap_or(line));
    let everything = lines.collect::<Vec<_>>().join("\n");
    assert_eq!(load(&everything, &[], &[]).unwrap().memory, Some(512 * MIB));
    for key in sources::all_keys() {
        let field = key.trim_start_matches("server.");
        let shown = [format!("\n{field} = "), format!("\n[{key}]")];
        assert!(shown.iter().any(|line| everything.contains(line)), "{key}");
    }
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let toml = "threads = 1\nmax_batch = 1\nqueue_depth = 1\nno_speculation = true\n\
                [server]\ndrain_seconds = 1\nmax_grammars = 1\ngrammars = { a = '/a' }";
    let variables = [
        ("QUEUELLM_THREADS", "2"),
        ("QUEUELLM_MAX_BATCH", "2"),
        ("QUEUELLM_QUEUE_DEPTH", ""),
        ("QUEUELLM_SERVER_DRAIN_SECONDS", "2"),
        ("QUEUELLM_SERVER_GRAMMARS_B", "/b"),
    ];
    let flags = ["--threads", "3", "--drain-seconds", "3", "--preload-grammar", "c=/c"];
    let settings = load(toml, &variables, &flags).unwrap();
    assert_eq!(
        (settings.threads, settings.max_batch, settings.queue_depth),
        (Some(3), Some(2), Some(1))
    );
    assert!(settings.no_speculation);
    assert_eq!((settings.server.drain_seconds, settings.server.max_grammars), (3, 1));
    assert_eq!(Vec::from_iter(settings.server.grammars.keys()), ["a", "b", "c"]);
}

#[test]
fn a_server_variable_has_three_spellings_and_stays_text() {
    for name in ["QUEUELLM_SERVER_TOKEN", "QUEUELLM_SERVER__TOKEN", "QUEUELLM_TOKEN"] {
        let settings = load("", &[(name, "007")], &[]).unwrap();
        assert_eq!(settings.server.token, Some(Token("007".into())));
    }
}

#[test]
fn errors_in_the_file_name_the_key_and_the_file() {
    for (toml, message) in [
        ("memroy = 1", r#"unknown key "memroy" in "DIR/q.toml"; did you mean memory?"#),
        ("max-batch = 1", r#"unknown key "max-batch" in "DIR/q.toml"; did you mean max_batch?"#),
        ("listen = 1", r#"unknown key "listen" in "DIR/q.toml"; did you mean server.listen?"#),
        ("[zebra]\na = 1", r#"unknown key "zebra" in "DIR/q.toml""#),
        (
            "[server]\nmemory = 1",
            r#"unknown key "server.memory" in "DIR/q.toml"; move it above the first [table]"#,
        ),
        ("threads = [1]", r#"threads (from "DIR/q.toml") must be a single value"#),
        ("server = 1", r#"server (from "DIR/q.toml") must be a table"#),
        ("io = 1", r#"io (from "DIR/q.toml") must be one of auto, direct, buffered, not "1""#),
    ] {
        assert_eq!(load(toml, &[], &[]).unwrap_err(), message);
    }
}

#[test]
fn slips_in_typing_are_named() {
    for (toml, part) in [
        ("\nmemory = 512MiB", "line 2, column 13: anything but a plain number"),
        ("backend = cpu", "needs quotes"),
        ("backend = “cpu”", "must be straight"),
        ("threads =\u{a0}1", "U+00A0"),
        ("# settings\rthreads = 1\r", "CR alone"),
        ("threads = 1\nthreads = 2", "line 2, column 1: duplicate key"),
    ] {
        let error = load(toml, &[], &[]).unwrap_err();
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn errors_name_the_variable_or_the_flag() {
    assert_eq!(
        load("", &[("QUEUELLM_THREAD", "2")], &[]).unwrap_err(),
        "the variable QUEUELLM_THREAD is not a setting; did you mean QUEUELLM_THREADS?"
    );
    assert_eq!(
        load("", &[("QUEUELLM_SERVER_TOKEN", "")], &[]).unwrap_err(),
        "server.token (from the variable QUEUELLM_SERVER_TOKEN) must not be empty"
    );
    assert_eq!(
        load("draft_nodes = 1", &[], &["--draft-nodes", "4097"]).unwrap_err(),
        r#"draft_nodes (from --draft-nodes) must be a whole number from 0 to 4096, not "4097""#
    );
}

#[test]
fn no_error_or_dump_shows_the_token() {
    for line in ["token = 8675309x", "token = \"8675309", "token = [8675309]", "tokn = 8675309"] {
        let error = load(&format!("[server]\n{line}"), &[], &[]).unwrap_err();
        assert!(!error.contains("8675309"), "{error}");
    }
    let settings = load("server.token = 8675309", &[], &[]).unwrap();
    assert!(!format!("{settings:?}").contains("8675309"));
}

#[test]
fn paths_start_at_the_file_or_at_home() {
    let toml = "model = './m'\ndraft = 'owner/name'\nstate_dir = 's'\nserver.token_file = '~/t'\n\
                server.grammars.'terms.v2' = 'terms.gbnf'";
    let settings = load(toml, &[], &["--preload-grammar", "g=g.gbnf"]).unwrap();
    let folder = settings.state_dir().unwrap().parent().unwrap().to_owned();
    assert!(folder.is_absolute());
    assert_eq!(Path::new(settings.model().unwrap()), folder.join("m"));
    assert_eq!(settings.draft.unwrap(), "owner/name");
    assert_eq!(settings.server.token_file, Some(std::env::home_dir().unwrap().join("t")));
    assert_eq!(settings.server.grammars["g"], Path::new("g.gbnf"));
    assert_eq!(settings.server.grammars["terms.v2"], folder.join("terms.gbnf"));
}
