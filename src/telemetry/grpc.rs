//! The connection for OTLP over gRPC: with TLS or without, direct or by proxy.

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use tonic::transport::{Channel, Endpoint, Uri};

use super::destination::{Destination, Tls};
use queuellm_base::error::{Result, bad_input};
use queuellm_net::Proxy;

pub fn channel(url: &str, destination: &Destination) -> Result<Channel> {
    let Destination { tls, proxy, timeout, .. } = destination;
    let uri: Uri = url.parse().unwrap_or_default();
    let (scheme, usual_port) = if tls.is_some() { ("https", 443) } else { ("http", 80) };
    // A proxy must be told the port.
    let (host, port) = (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(usual_port));
    let mut endpoint = Endpoint::from_shared(format!("{scheme}://{host}:{port}"))
        .map_err(|error| bad_input!("the endpoint is not one for gRPC: {error}"))?
        .timeout(*timeout)
        .connect_timeout(*timeout);
    if let Some(tls) = tls {
        endpoint = secure(endpoint, tls)?;
    }
    proxy.as_ref().map_or_else(|| Ok(endpoint.connect_lazy()), |proxy| by_proxy(&endpoint, proxy))
}

#[cfg(feature = "hub")]
fn secure(endpoint: Endpoint, Tls { roots, identity }: &Tls) -> Result<Endpoint> {
    use std::error::Error;

    use tonic::transport::{Certificate, ClientTlsConfig, Identity};

    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let config = ClientTlsConfig::new().domain_name(host);
    let mut config = match roots {
        Some(roots) => config.ca_certificate(Certificate::from_pem(roots)),
        None => config.with_native_roots(),
    };
    if let Some((certificate, key)) = identity {
        config = config.identity(Identity::from_pem(certificate, key));
    }
    endpoint
        .tls_config(config)
        .map_err(|error| bad_input!("TLS cannot be set up: {}", error.source().unwrap_or(&error)))
}

#[cfg(not(feature = "hub"))]
fn secure(_: Endpoint, _: &Tls) -> Result<Endpoint> {
    Err(bad_input!("TLS needs the cargo feature `hub`; an http:// endpoint goes without"))
}

fn by_proxy(endpoint: &Endpoint, Proxy { parts, variable, .. }: &Proxy) -> Result<Channel> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let address = parts.uri().clone();
    Ok(match parts.uri().scheme_str() {
        Some("http") => {
            let credentials = parts.basic_auth().cloned().into_iter();
            let tunnel = credentials.fold(Tunnel::new(address, tcp), Tunnel::with_auth);
            endpoint.connect_with_connector_lazy(tunnel)
        }
        Some("socks5h") => {
            let mut socks = SocksV5::new(address, tcp);
            if let Some((user, password)) = parts.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            endpoint.connect_with_connector_lazy(socks)
        }
        Some(scheme @ ("socks4" | "socks4a")) => {
            let socks = SocksV4::new(address, tcp).local_dns(scheme == "socks4");
            endpoint.connect_with_connector_lazy(socks)
        }
        _ => return Err(bad_input!("gRPC cannot go by the https proxy in {variable}")),
    })
}
