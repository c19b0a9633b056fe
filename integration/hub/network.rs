//! Ranges, rate limits, proxies, and the variables that keep things off the network.

use super::*;
use crate::support::proxy::MockProxy;

#[test]
fn a_large_file_comes_in_bounded_ranges() {
    let (hub, home) = (MockHub::start(), Home::new());
    let mut file = read_model("mistral.gguf");
    file.resize((256 << 20) + 9, 7);
    hub.put("big.gguf", file);
    let path = pulled(&home.pull(&hub, ID));
    assert_eq!(fs::metadata(path).unwrap().len(), (256 << 20) + 9);
    assert_eq!(hub.starts("big.gguf"), [0, 0, 256 << 20]);
}

#[test]
fn a_server_may_send_less_than_the_range() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.inject(WEIGHTS, &[Fault::Shorten(100)]);
    let output = home.pull(&hub, ID);
    assert_has_weights(&output);
    assert_eq!(hub.ranges(WEIGHTS), [0, 100]);
    assert!(!stderr_of(&output).contains("trying again"));
}

#[test]
fn a_rate_limit_is_waited_for_unless_it_is_too_long() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.inject(WEIGHTS, &[Fault::RateLimit(7200), Fault::RateLimit(0)]);
    assert_refused(&home.pull(&hub, ID), 1, "the hub asks for a wait of 7201 s");
    let output = home.pull(&hub, ID);
    assert_has_weights(&output);
    assert!(stderr_of(&output).contains("429 Too Many Requests; waiting 1 s"));
}

#[test]
fn every_request_goes_by_the_proxy() {
    for (variable, scheme) in [
        ("all_proxy", "socks5"),
        ("ALL_PROXY", "socks5h"),
        ("http_proxy", "socks5"),
        ("HTTP_PROXY", "http"),
    ] {
        let (hub, storage, home) = (hub_with("llama"), hub_with("llama"), Home::new());
        hub.inject(WEIGHTS, &[Fault::Redirect(storage.url().replace("127.0.0.1", "localhost"))]);
        let proxy = MockProxy::start();
        assert_has_weights(&home.pull_with(&hub, ID, &[(variable, &proxy.url(scheme))]));
        // The mock hub takes one request for each connection.
        assert_eq!(proxy.hosts().len(), hub.requests().len() + 1, "{variable}");
        assert_eq!(proxy.hosts().last().unwrap(), "localhost", "the proxy looks the name up");
    }
}

#[test]
fn no_proxy_is_applied_to_each_host() {
    let (hub, storage, home) = (hub_with("llama"), hub_with("llama"), Home::new());
    hub.inject(WEIGHTS, &[Fault::Redirect(storage.url().replace("127.0.0.1", "localhost"))]);
    let proxy = MockProxy::start();
    let variables = [("all_proxy", &*proxy.url("socks5")), ("no_proxy", "other, 127.0.0.0/8")];
    assert_has_weights(&home.pull_with(&hub, ID, &variables));
    assert_eq!(proxy.hosts(), ["localhost"]);
}

#[test]
fn a_proxy_that_does_not_work_is_never_bypassed() {
    let (hub, home, proxy) = (hub_with("llama"), Home::new(), MockProxy::start());
    for (url, status) in [(proxy.url("ftp"), 2), (proxy.url("socks5").replace("me:", "you:"), 1)] {
        let output = home.pull_with(&hub, ID, &[("all_proxy", &url)]);
        assert_refused(&output, status, "all_proxy");
        assert!(!stderr_of(&output).contains("40ss"));
    }
    assert!(hub.requests().is_empty());
}

#[test]
fn either_offline_variable_keeps_to_the_cache() {
    let (hub, home) = (hub_with("llama"), Home::new());
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        let output = home.pull_with(&hub, ID, &[(variable, "Yes")]);
        assert_refused(&output, 2, &format!("because {variable} is set"));
    }
    assert!(hub.requests().is_empty());
    let overruled = [("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")];
    assert_has_weights(&home.pull_with(&hub, ID, &overruled));
}

#[test]
fn no_token_is_sent_if_implicit_ones_are_disabled() {
    let (hub, home) = (hub_with("llama"), Home::new());
    hub.require_token("secret");
    fs::write(home.0.path().join("token"), "secret").unwrap();
    for token in ["", "secret"] {
        let variables = [("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_TOKEN", token)];
        let output = home.pull_with(&hub, ID, &variables);
        assert_refused(&output, 2, "unset HF_HUB_DISABLE_IMPLICIT_TOKEN");
    }
    assert!(hub.requests().iter().all(|request| request.token.is_none()));
}
