//! Where a signal is exported to, by the standard `OTEL_*` variables.

use std::time::Duration;

use tonic::transport::Uri;

use crate::error::{Result, bad_input};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    /// Each protocol to try, with its URL, until one has worked.
    pub routes: Vec<(Protocol, String)>,
    pub timeout: Duration,
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Destination {
    /// `signal` is `TRACES` or `METRICS`. No message shows the endpoint, which may hold a password.
    pub fn find(signal: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is = |name: &str, value| variable(name).is_some_and(|v| v.eq_ignore_ascii_case(value));
        // The signal's own variable beats the general one.
        let option = |option: &str| {
            [
                format!("OTEL_EXPORTER_OTLP_{signal}_{option}"),
                format!("OTEL_EXPORTER_OTLP_{option}"),
            ]
            .into_iter()
            .find_map(|name| Some((variable(&name)?, name)))
        };
        let Some((endpoint, endpoint_name)) = option("ENDPOINT") else { return Ok(None) };
        let exporters = variable(&format!("OTEL_{signal}_EXPORTER")).unwrap_or("otlp".into());
        if is("OTEL_SDK_DISABLED", "true") || !exporters.to_ascii_lowercase().contains("otlp") {
            return Ok(None);
        }

        let url = if endpoint.contains("://") { endpoint } else { format!("http://{endpoint}") };
        let uri = (url.parse::<Uri>().ok())
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
            .filter(|uri| uri.host().is_some_and(|host| !host.is_empty()))
            .ok_or_else(|| {
                bad_input!("{endpoint_name} must be a URL such as http://localhost:4317")
            })?;
        let is_secure = uri.scheme_str() == Some("https");
        let protocols = match option("PROTOCOL") {
            Some((protocol, name)) => match protocol.to_ascii_lowercase().as_str() {
                "grpc" if is_secure => {
                    return Err(bad_input!(
                        "{name} is grpc, which is exported without TLS: \
                         use http/protobuf for an https endpoint"
                    ));
                }
                "grpc" => vec![Protocol::Grpc],
                "http/protobuf" => vec![Protocol::Http],
                _ => {
                    return Err(bad_input!(
                        "{name} must be grpc or http/protobuf, not {protocol:?}"
                    ));
                }
            },
            None if is_secure || uri.port_u16() == Some(4318) || uri.path().len() > 1 => {
                vec![Protocol::Http]
            }
            // SDKs disagree on the default, so people leave it out for either.
            None if cfg!(feature = "hub") => vec![Protocol::Grpc, Protocol::Http],
            None => vec![Protocol::Grpc],
        };

        let route = |protocol| match protocol {
            Protocol::Http if !endpoint_name.contains(signal) => {
                (protocol, format!("{}/v1/{}", url.trim_end_matches('/'), signal.to_lowercase()))
            }
            _ => (protocol, url.clone()),
        };
        let milliseconds = match option("TIMEOUT") {
            None => 10_000,
            Some((value, name)) => (value.parse::<u32>()).map_err(|_| {
                bad_input!("{name} must be a number of milliseconds, not {value:?}")
            })?,
        };
        Ok(Some(Self {
            routes: protocols.into_iter().map(route).collect(),
            // Zero stands for no limit.
            timeout: Duration::from_millis(
                if milliseconds == 0 { u32::MAX } else { milliseconds }.into(),
            ),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::Protocol::{Grpc, Http};
    use super::*;

    /// A name that does not begin with `OTEL_` follows `OTEL_EXPORTER_OTLP_`.
    fn routes(variables: &[(&str, &str)]) -> Result<Vec<(Protocol, String)>> {
        let found = Destination::find("TRACES", |name| {
            let name = name.trim_start_matches("OTEL_EXPORTER_OTLP_");
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        })?;
        Ok(found.map(|destination| destination.routes).unwrap_or_default())
    }

    #[test]
    fn export_needs_an_endpoint_and_can_be_turned_off() {
        assert_eq!(routes(&[("METRICS_ENDPOINT", "c:1"), ("PROTOCOL", "odd")]), Ok(vec![]));
        assert_eq!(routes(&[("ENDPOINT", "c:1"), ("OTEL_SDK_DISABLED", "TRUE")]), Ok(vec![]));
        assert_eq!(routes(&[("ENDPOINT", "c:1"), ("OTEL_TRACES_EXPORTER", "none")]), Ok(vec![]));
    }

    #[test]
    fn the_protocol_is_named_or_follows_from_the_endpoint() {
        for (variables, protocol, url) in [
            (&[("ENDPOINT", "c:4317")][..], Grpc, "http://c:4317"),
            (&[("ENDPOINT", "http://c:4318/")], Http, "http://c:4318/v1/traces"),
            (&[("ENDPOINT", "https://c/otlp")], Http, "https://c/otlp/v1/traces"),
            (&[("ENDPOINT", "c:1"), ("TRACES_ENDPOINT", "http://d/in")], Http, "http://d/in"),
            (&[("ENDPOINT", "c:4318"), ("TRACES_PROTOCOL", "grpc")], Grpc, "http://c:4318"),
        ] {
            assert_eq!(routes(variables).unwrap()[0], (protocol, url.to_owned()));
        }
    }

    #[test]
    fn errors_name_the_variable_and_hide_the_endpoint() {
        for (name, value) in
            [("PROTOCOL", "http/json"), ("TIMEOUT", "5s"), ("TRACES_ENDPOINT", "ftp://me:secret@c")]
        {
            let error = routes(&[("ENDPOINT", "c:1"), (name, value)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("OTEL_EXPORTER_OTLP_{name} must")), "{error}");
            assert!(!error.contains("secret"));
        }
    }
}
