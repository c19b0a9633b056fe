//! Which snapshot an id stands for, and whether it is whole, in a cache that other programs share.

use super::*;

const NEXT: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];
const GENERATION: &str = "generation_config.json";

impl Home {
    fn snapshot(&self, commit: &str) -> PathBuf {
        self.repository().join("snapshots").join(commit)
    }

    fn update(&self, hub: &MockHub, id: &str) -> PathBuf {
        pulled(&self.command(hub).args(["pull", id, "--update"]).output().unwrap())
    }

    /// As another program does that downloads these files of a newer commit.
    fn move_main(&self, files: &[&str]) {
        fs::create_dir_all(self.snapshot(NEXT)).unwrap();
        for file in files {
            fs::write(self.snapshot(NEXT).join(file), read_model(&format!("llama/{file}")))
                .unwrap();
        }
        fs::write(self.repository().join("refs/main"), NEXT).unwrap();
    }

    /// Leaves only blobs, snapshots and `refs/main`, as programs do that keep no notes.
    fn forget_notes(&self) {
        fs::remove_file(self.repository().join("queuellm.json")).unwrap();
        fs::remove_file(self.repository().join(format!("refs/queuellm-{COMMIT}"))).unwrap();
        fs::remove_dir_all(self.repository().join(".no_exist")).unwrap();
    }
}

#[test]
fn another_program_cannot_hide_or_replace_a_model() {
    let whole = ["config.json", GENERATION, WEIGHTS, "tokenizer.json", "tokenizer_config.json"];
    // The last says whether the model is used once between the loss of the notes and the move.
    for (files, has_notes, is_used) in [
        (&whole[..1], true, false),
        (&whole[..], true, false),
        (&whole[..1], false, false),
        (&whole[..], false, true),
    ] {
        let (hub, home) = (hub_with("llama"), Home::new());
        let first = pulled(&home.pull(&hub, ID));
        let requests = hub.requests().len();
        if !has_notes {
            home.forget_notes();
        }
        if is_used {
            assert_eq!(pulled(&home.pull(&hub, ID)), first);
        }
        home.move_main(files);
        assert_eq!(pulled(&home.pull_with(&hub, ID, OFFLINE)), first);
        assert_eq!((pulled(&home.pull(&hub, ID)), hub.requests().len()), (first, requests));
    }
}

#[test]
fn a_repair_keeps_the_commit_and_only_an_update_leaves_it() {
    let (hub, home) = (hub_with("llama"), Home::new());
    let first = pulled(&home.pull(&hub, ID));
    hub.set_commit(NEXT);
    home.move_main(&[]);
    fs::remove_dir_all(&first).unwrap();
    assert_eq!(pulled(&home.pull(&hub, ID)), first);
    assert_eq!(fs::read_to_string(home.repository().join("refs/main")).unwrap(), NEXT);

    fs::remove_file(first.join(WEIGHTS)).unwrap();
    hub.squash();
    assert_refused(&home.pull(&hub, ID), 2, "`queuellm pull owner/model --update`");
    assert_eq!(home.update(&hub, ID), home.snapshot(NEXT));
    let has_ref = |commit| home.repository().join(format!("refs/queuellm-{commit}")).exists();
    assert_eq!([COMMIT, NEXT].map(has_ref), [false, true]);
}

#[test]
fn a_revision_pins_a_model_without_moving_main() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.put("tiny-F16.gguf", read_model("mistral.gguf"));
    hub.tag("refs/pr/1");
    hub.set_commit(NEXT);
    hub.put("tiny-F16.gguf", read_model("llama3.gguf"));
    let old = home.snapshot(COMMIT);
    for (suffix, expected) in [
        (format!("@{COMMIT}"), old.clone()),
        ("@refs/pr/1".into(), old.clone()),
        (format!("@{}:F16", &COMMIT[..7]), old.join("tiny-F16.gguf")),
        (String::new(), home.snapshot(NEXT)),
        (":F16".into(), home.snapshot(NEXT).join("tiny-F16.gguf")),
        (":f16@refs/pr/1".into(), old.join("tiny-F16.gguf")),
    ] {
        let id = format!("{ID}{suffix}");
        assert_eq!(pulled(&home.pull(&hub, &id)), expected, "{id}");
        assert_eq!(pulled(&home.pull_with(&hub, &id, OFFLINE)), expected, "{id}");
        assert_eq!(home.update(&hub, &id), expected, "{id}");
    }
    let named = |name| fs::read_to_string(home.repository().join("refs").join(name)).unwrap();
    assert_eq!(["main", "refs/pr/1"].map(named), [NEXT, COMMIT]);
    assert_refused(&home.pull(&hub, "owner/model@v9"), 2, "no such revision of owner/model@v9");
}

#[test]
fn another_revision_never_stands_in_for_main() {
    let (hub, home) = (hub_with("llama"), Home::new());
    pulled(&home.pull(&hub, &format!("{ID}@{COMMIT}")));
    home.move_main(&["config.json"]);
    assert_refused(&home.pull_with(&hub, ID, OFFLINE), 2, "HF_HUB_OFFLINE is set");
}

#[test]
fn an_update_moves_every_spelling_of_one_quantisation_and_no_other() {
    let (hub, home) = (gguf_hub(), Home::new());
    let ids = ["owner/model:F16", "owner/model:tiny #1.F16.gguf", "owner/model:Q8_0"];
    let paths = || ids.map(|id| pulled(&home.pull(&hub, id)));
    let [.., untouched] = paths();
    hub.set_commit(NEXT);
    let updated = home.update(&hub, ids[0]);
    assert!(updated.starts_with(home.snapshot(NEXT)));
    assert_eq!(paths(), [updated.clone(), updated, untouched]);
}

#[test]
fn a_quantisation_may_be_both_whole_and_split() {
    let hub = gguf_hub();
    let (early, late) = (Home::new(), Home::new());
    let split = pulled(&early.pull(&hub, "owner/model:Q8_0"));
    hub.set_commit(NEXT);
    hub.put("tiny-Q8_0.gguf", read_model("llama3.gguf"));
    assert_eq!(stderr_of(&late.pull(&hub, ID)).matches("Q8_0").count(), 1);
    assert!(pulled(&late.pull(&hub, "owner/model:Q8_0")).ends_with("tiny-Q8_0.gguf"));
    assert_eq!(early.update(&hub, "owner/model:Q8_0").file_name(), split.file_name());
}

#[test]
fn a_snapshot_without_its_template_or_generation_config_is_completed() {
    for (model, file) in [
        ("llama", GENERATION),
        ("llama", "tokenizer_config.json"),
        ("mistral", "chat_template.jinja"),
    ] {
        let (hub, home) = (hub_with(model), Home::new());
        let snapshot = pulled(&home.pull(&hub, ID));
        hub.set_commit(NEXT);
        fs::remove_file(snapshot.join(file)).unwrap();
        assert_refused(&home.pull_with(&hub, ID, OFFLINE), 2, &format!("copy lacks {file}"));

        home.forget_notes();
        assert_eq!(pulled(&home.pull(&hub, ID)), snapshot);
        assert!(snapshot.join(file).is_file());
        assert_eq!(hub.ranges(WEIGHTS), [0]);
    }
}

#[test]
fn a_file_that_the_repository_lacks_is_asked_about_once() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.remove(GENERATION);
    let snapshot = pulled(&home.pull(&hub, ID));
    let has_doubt = |variables| {
        let output = home.pull_with(&hub, ID, variables);
        assert_eq!(pulled(&output), snapshot);
        stderr_of(&output).contains("has no generation_config.json")
    };
    assert!(!has_doubt(OFFLINE));

    home.forget_notes();
    assert!(has_doubt(OFFLINE));
    let other_hub = MockHub::start();
    other_hub.require_token("secret");
    let unhelpful = [("HF_ENDPOINT", &*other_hub.url())];
    assert!(has_doubt(&unhelpful));
    assert!(!has_doubt(&[]));
    let requests = hub.requests().len();
    assert!(!has_doubt(&[]) && hub.requests().len() == requests);
}

#[test]
fn the_listing_that_python_keeps_settles_what_is_missing() {
    let (hub, home) = (hub_with("llama"), Home::new());
    fs::remove_file(pulled(&home.pull(&hub, ID)).join(GENERATION)).unwrap();
    home.forget_notes();
    fs::create_dir(home.repository().join("trees")).unwrap();
    let pull = |listed: &str| {
        let tree = json!({"format_version": 1, "files": {listed: {"size": 2, "blob_id": "0"}}});
        fs::write(home.repository().join(format!("trees/{COMMIT}.json")), tree.to_string())
            .unwrap();
        home.pull_with(&hub, ID, OFFLINE)
    };
    assert_refused(&pull(GENERATION), 2, "copy lacks generation_config.json");
    assert_refused(&pull("chat_template.jinja"), 2, "copy lacks chat_template.jinja");
    for unused in ["README.md", "chat_template.json", "special_tokens_map.json"] {
        let output = pull(unused);
        assert!(output.status.success() && !stderr_of(&output).contains("warning"), "{unused}");
    }
}

#[test]
fn damaged_pins_are_refused_by_name() {
    let (hub, home) = (hub_with("llama"), Home::new());
    pulled(&home.pull(&hub, ID));
    for content in ["[", r#"[{"revision": "main", "commit": "../..", "model": ""}]"#] {
        fs::write(home.repository().join("queuellm.json"), content).unwrap();
        assert_refused(&home.pull(&hub, ID), 2, "queuellm.json");
    }
}
