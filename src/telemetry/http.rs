//! OTLP over HTTP, through the client that downloads models.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};

const MAX_REPLY_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub struct Client(ureq::Agent);

impl Client {
    #[allow(deprecated, reason = "the provider that rustls prefers is a far larger C build")]
    pub fn new(timeout: Duration) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(timeout))
            .http_status_as_error(false)
            .max_redirects(0)
            // A proxy that is set for downloads seldom reaches a collector, and gRPC uses none.
            .proxy(None);
        Self(config.build().into())
    }
}

#[tonic::async_trait]
impl HttpClient for Client {
    /// Blocks, which is safe because each signal is exported from a thread of its own.
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, body) = request.into_parts();
        let (head, mut reply) = self.0.run(Request::from_parts(head, &body[..]))?.into_parts();
        let reply = reply.with_config().limit(MAX_REPLY_BYTES).read_to_vec()?;
        Ok(Response::from_parts(head, reply.into()))
    }
}
