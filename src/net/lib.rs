//! What outgoing connections have in common, whether to the hub or to a collector.

mod proxy;

pub use proxy::Proxy;

/// A variable of the environment. An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// TLS that trusts the system's root certificates.
#[cfg(feature = "hub")]
pub fn tls() -> ureq::tls::TlsConfigBuilder {
    ureq::tls::TlsConfig::builder()
        .root_certs(ureq::tls::RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(crypto().into())
}

#[cfg(feature = "hub")]
#[allow(deprecated, reason = "the provider that rustls prefers is a far larger C build")]
pub fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
