//! Where a signal is exported to, by the standard `OTEL_*` variables.

use std::net::IpAddr;
use std::time::Duration;

use tonic::transport::Uri;

use queuellm_base::disk::text::read_text;
use queuellm_base::error::{Result, bad_input};
use queuellm_net::Proxy;

const DEFAULT_TIMEOUT_MILLISECONDS: u32 = 10_000;
const MAX_PEM_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http,
}

pub struct Destination {
    /// Each protocol to try, with its URL, until one has worked.
    pub routes: Vec<(Protocol, String)>,
    pub timeout: Duration,
    pub tls: Option<Tls>,
    pub proxy: Option<Proxy>,
    /// The endpoint has no scheme, so its user may not expect TLS.
    pub is_tls_implied: bool,
}

/// Certificates and keys, as PEM.
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub struct Tls {
    /// In place of the system's.
    pub roots: Option<String>,
    /// The client's certificates and its key.
    pub identity: Option<(String, String)>,
}

impl Destination {
    /// `signal` is `TRACES` or `METRICS`. No message shows the endpoint, which may hold a password.
    /// A value that has a default and is not understood takes the default; `unsupported` warns of it.
    pub fn find(signal: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        // The signal's own variable beats the general one.
        let option = |option: &str| {
            [
                format!("OTEL_EXPORTER_OTLP_{signal}_{option}"),
                format!("OTEL_EXPORTER_OTLP_{option}"),
            ]
            .into_iter()
            .find_map(|name| Some((variable(&name)?, name)))
        };
        let word = |name| option(name).map(|(value, _)| value.to_ascii_lowercase());
        let Some((endpoint, endpoint_name)) = option("ENDPOINT") else { return Ok(None) };
        let exporters = variable(&format!("OTEL_{signal}_EXPORTER")).unwrap_or("otlp".into());
        let is_disabled =
            variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        if is_disabled || !exporters.split(',').any(is_otlp) {
            return Ok(None);
        }

        let has_scheme = endpoint.contains("://");
        let url = match word("INSECURE").as_deref() {
            _ if has_scheme => endpoint,
            Some("true") => format!("http://{endpoint}"),
            _ => format!("https://{endpoint}"),
        };
        let uri = (url.parse::<Uri>().ok())
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
            .filter(|uri| uri.host().is_some_and(|host| !host.is_empty()))
            .ok_or_else(|| {
                bad_input!("{endpoint_name} must be a URL such as http://localhost:4317")
            })?;
        let is_secure = uri.scheme_str() == Some("https");
        let protocols: &[Protocol] = match word("PROTOCOL").as_deref() {
            Some("grpc") => &[Protocol::Grpc],
            // A collector takes both encodings at one address.
            Some("http/protobuf" | "http/json") => &[Protocol::Http],
            _ if uri.port_u16() == Some(4318) || uri.path().len() > 1 => &[Protocol::Http],
            _ if !cfg!(feature = "hub") => &[Protocol::Grpc],
            // SDKs disagree on the default, so people leave it out for either.
            _ if is_secure && has_scheme => &[Protocol::Http, Protocol::Grpc],
            _ => &[Protocol::Grpc, Protocol::Http],
        };

        let route = |&protocol| match protocol {
            Protocol::Http if !endpoint_name.contains(signal) => {
                (protocol, format!("{}/v1/{}", url.trim_end_matches('/'), signal.to_lowercase()))
            }
            _ => (protocol, url.clone()),
        };
        let milliseconds = match word("TIMEOUT").and_then(|value| value.parse().ok()) {
            // Zero stands for no limit.
            Some(0) => u32::MAX,
            given => given.unwrap_or(DEFAULT_TIMEOUT_MILLISECONDS),
        };
        Ok(Some(Self {
            routes: protocols.iter().map(route).collect(),
            timeout: Duration::from_millis(milliseconds.into()),
            tls: is_secure.then(|| Tls::read(option)).transpose()?,
            proxy: if is_this_machine(&uri) { None } else { Proxy::for_url(&uri, &variable)? },
            is_tls_implied: is_secure && !has_scheme,
        }))
    }
}

impl Tls {
    fn read(option: impl Fn(&str) -> Option<(String, String)>) -> Result<Self> {
        let read = |(path, name): (String, String)| {
            read_text(path.as_ref(), MAX_PEM_BYTES).map_err(|error| bad_input!("{name}: {error}"))
        };
        let identity = match (option("CLIENT_CERTIFICATE"), option("CLIENT_KEY")) {
            (Some(certificate), Some(key)) => Some((read(certificate)?, read(key)?)),
            (None, None) => None,
            (Some((_, name)), None) | (None, Some((_, name))) => {
                return Err(bad_input!(
                    "{name} is set, but a client needs a certificate and a key"
                ));
            }
        };
        Ok(Self { roots: option("CERTIFICATE").map(read).transpose()?, identity })
    }
}

/// Python's SDK also has names that end with a protocol.
pub fn is_otlp(exporter: &str) -> bool {
    let name = exporter.trim().to_ascii_lowercase();
    name == "otlp" || name.starts_with("otlp_proto_")
}

/// A proxy would take such an address for its own machine.
fn is_this_machine(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::Protocol::{Grpc, Http};
    use super::*;

    /// A name that does not begin with `OTEL_` follows `OTEL_EXPORTER_OTLP_`.
    fn find(variables: &[(&str, &str)]) -> Result<Option<Destination>> {
        Destination::find("TRACES", |name| {
            let name = name.trim_start_matches("OTEL_EXPORTER_OTLP_");
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        })
    }

    fn routes(variables: &[(&str, &str)]) -> Result<Vec<(Protocol, String)>> {
        Ok(find(variables)?.map(|destination| destination.routes).unwrap_or_default())
    }

    #[test]
    fn export_needs_an_endpoint_and_can_be_turned_off() {
        assert_eq!(routes(&[("METRICS_ENDPOINT", "c:1"), ("PROTOCOL", "odd")]), Ok(vec![]));
        assert_eq!(routes(&[("ENDPOINT", "c:1"), ("OTEL_SDK_DISABLED", "TRUE")]), Ok(vec![]));
        for exporter in ["none", "console", "otlp/stdout"] {
            assert_eq!(
                routes(&[("ENDPOINT", "c:1"), ("OTEL_TRACES_EXPORTER", exporter)]),
                Ok(vec![])
            );
        }
    }

    #[test]
    fn the_protocol_is_named_or_follows_from_the_endpoint() {
        for (variables, protocol, url) in [
            (&[("ENDPOINT", "http://c:4317")][..], Grpc, "http://c:4317"),
            (&[("ENDPOINT", "http://c:4318/")], Http, "http://c:4318/v1/traces"),
            (&[("ENDPOINT", "https://c/otlp")], Http, "https://c/otlp/v1/traces"),
            (&[("ENDPOINT", "c:1"), ("TRACES_ENDPOINT", "http://d/in")], Http, "http://d/in"),
            (&[("ENDPOINT", "c:4318"), ("TRACES_PROTOCOL", "grpc")], Grpc, "https://c:4318"),
            (&[("ENDPOINT", "c:1"), ("PROTOCOL", "http/json")], Http, "https://c:1/v1/traces"),
        ] {
            assert_eq!(routes(variables).unwrap()[0], (protocol, url.to_owned()));
        }
    }

    #[test]
    fn only_a_scheme_or_insecure_turns_tls_off() {
        for (variables, scheme) in [
            (&[("ENDPOINT", "c:4317")][..], "https:"),
            (&[("ENDPOINT", "localhost:4318")], "https:"),
            (&[("ENDPOINT", "c:1"), ("INSECURE", "false")], "https:"),
            (&[("ENDPOINT", "c:1"), ("INSECURE", "1")], "https:"),
            (&[("ENDPOINT", "c:1"), ("INSECURE", "True")], "http:"),
            (&[("ENDPOINT", "c:1"), ("INSECURE", "true"), ("TRACES_INSECURE", "false")], "https:"),
            (&[("ENDPOINT", "c:1"), ("METRICS_INSECURE", "true")], "https:"),
            (&[("ENDPOINT", "https://c:1"), ("INSECURE", "true")], "https:"),
            (&[("ENDPOINT", "http://c:1"), ("INSECURE", "false")], "http:"),
        ] {
            let Destination { routes, tls, .. } = find(variables).unwrap().unwrap();
            assert!(routes.iter().all(|(_, url)| url.starts_with(scheme)), "{variables:?}");
            assert_eq!(tls.is_some(), scheme == "https:", "{variables:?}");
        }
    }

    #[test]
    fn only_another_machine_is_reached_by_proxy() {
        for (host, is_proxied) in
            [("c", true), ("localhost", false), ("127.0.0.2", false), ("[::1]", false)]
        {
            let destination = find(&[("ENDPOINT", host), ("all_proxy", "p")]).unwrap().unwrap();
            assert_eq!(destination.proxy.is_some(), is_proxied, "{host}");
        }
    }

    #[test]
    fn errors_name_the_variable_and_hide_the_endpoint() {
        for (name, value) in [
            ("TRACES_ENDPOINT", "ftp://me:secret@c"),
            ("CERTIFICATE", "/no/such/file"),
            ("CLIENT_KEY", "key.pem"),
        ] {
            let error = routes(&[("ENDPOINT", "c:1"), (name, value)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("OTEL_EXPORTER_OTLP_{name}")), "{error}");
            assert!(!error.contains("secret"));
        }
    }
}
