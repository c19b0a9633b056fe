//! How exports travel: with TLS unless that is turned off, and by proxy where one is set.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use super::*;
use crate::support::proxy::MockProxy;
use crate::support::{arg, succeeds, temp_dir};

/// Runs with an API key, and returns whether the collector got it, and the log. A name in upper case
/// follows `OTEL_EXPORTER_OTLP_`.
fn export(collector: &Collector, endpoint: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = four_passes(endpoint);
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().to_uppercase().ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    for &(name, value) in [("HEADERS", "x-api-key=k")].iter().chain(variables) {
        let prefix = if name.ends_with("_proxy") { "" } else { "OTEL_EXPORTER_OTLP_" };
        command.env(format!("{prefix}{name}"), value);
    }
    let output = command.output().unwrap();
    json_of(&output);
    (collector.received().api_key.is_some(), stderr_of(&output))
}

fn address(collector: &Collector) -> &str {
    collector.endpoint.trim_start_matches("http://")
}

#[test]
fn an_endpoint_without_a_scheme_sends_nothing_in_clear_unless_asked() {
    for collector in [Collector::grpc(), Collector::http()] {
        for insecure in ["", "false"] {
            let variables = [("INSECURE", insecure), ("TIMEOUT", "500")];
            let (has_key, log) = export(&collector, address(&collector), &variables);
            assert!(!has_key && log.contains("WARN the collector"), "{log}");
        }
        assert!(export(&collector, address(&collector), &[("INSECURE", "true")]).0);
    }
}

#[test]
fn http_json_is_sent_as_protobuf() {
    let collector = Collector::http();
    let (has_key, log) = export(&collector, &collector.endpoint, &[("PROTOCOL", "http/json")]);
    assert!(has_key && log.contains("OTEL_EXPORTER_OTLP_PROTOCOL: \"http/json\""), "{log}");
}

#[test]
fn exports_to_another_machine_go_by_the_proxy() {
    for (start, protocol) in
        [(Collector::grpc as fn() -> _, "grpc"), (Collector::http, "http/protobuf")]
    {
        for scheme in ["http", "socks5", "ftp"] {
            let (collector, proxy) = (start(), MockProxy::start());
            // Only the proxy knows this name.
            let endpoint = collector.endpoint.replace("127.0.0.1", "collector.test");
            let variables = [("all_proxy", &*proxy.url(scheme)), ("PROTOCOL", protocol)];
            let (has_key, log) = export(&collector, &endpoint, &variables);
            match scheme {
                "ftp" => assert!(!has_key && log.contains("not exported: all_proxy"), "{log}"),
                _ => assert!(has_key && proxy.hosts()[0] == "collector.test", "{scheme}: {log}"),
            }
        }
    }
}

/// Writes `NAME.pem` and `NAME.key`: a self-signed certificate for this machine.
fn certify(folder: &Path, name: &str) -> [String; 2] {
    let [certificate, key] =
        ["pem", "key"].map(|end| arg(&folder.join(name).with_extension(end)).to_owned());
    let options = format!(
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -config /dev/null \
         -addext subjectAltName=IP:127.0.0.1"
    );
    succeeds(Command::new("openssl").args(options.split(' ')).args([
        "-out",
        &certificate,
        "-keyout",
        &key,
    ]));
    [certificate, key]
}

/// One for each protocol, both of which demand the client's certificate.
#[allow(deprecated, reason = "the binary's own provider")]
fn secure_collectors([certificate, key]: &[String; 2], client: &str) -> [Collector; 2] {
    let read = |path: &str| fs::read(path).unwrap();
    let grpc = (ServerTlsConfig::new().identity(Identity::from_pem(read(certificate), read(key))))
        .client_ca_root(Certificate::from_pem(read(client)));

    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut clients = RootCertStore::empty();
    clients.add(CertificateDer::from_pem_file(client).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone());
    let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
    let http = (ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions())
    .unwrap()
    .with_client_cert_verifier(clients.build().unwrap())
    .with_single_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap());
    let http = Arc::new(http.unwrap());
    [
        Collector::grpc_on(tonic::transport::Server::builder().tls_config(grpc).unwrap()),
        Collector::http_on(move |tcp| {
            StreamOwned::new(ServerConnection::new(http.clone()).unwrap(), tcp)
        }),
    ]
}

#[test]
#[ignore = "needs openssl"]
fn both_protocols_have_tls_with_certificates_on_both_sides() {
    let folder = temp_dir();
    let (server, client) = (certify(folder.path(), "server"), certify(folder.path(), "client"));
    for collector in secure_collectors(&server, &client[0]) {
        let export = |roots: &str, key: &str| {
            let variables =
                [("CERTIFICATE", roots), ("CLIENT_CERTIFICATE", &client[0]), ("CLIENT_KEY", key)];
            export(&collector, address(&collector), &variables)
        };
        for untrusted in ["", &client[0]] {
            let (has_key, log) = export(untrusted, &client[1]);
            assert!(!has_key && log.contains("an endpoint with no scheme gets TLS"), "{log}");
        }
        let (has_key, log) = export(&server[0], &server[1]);
        assert!(!has_key && log.contains("traces are not exported"), "{log}");
        let (has_key, log) = export(&server[0], &client[1]);
        assert!(has_key && !log.contains("WARN"), "{log}");
    }
}
