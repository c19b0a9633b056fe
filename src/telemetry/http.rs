//! OTLP over HTTP, through the client that downloads models.

use std::fmt::Display;

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts};

use super::destination::{Destination, Tls};
use queuellm_base::error::{Result, bad_input};
use queuellm_net::Proxy;

const MAX_REPLY_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub struct Client(ureq::Agent);

impl Client {
    pub fn new(destination: &Destination) -> Result<Self> {
        let mut tls = queuellm_net::tls();
        if let Some(Tls { roots: Some(roots), .. }) = &destination.tls {
            tls = tls.root_certs(RootCerts::new_with_certs(&for_ureq(&certificates(roots))));
        }
        if let Some(Tls { identity: Some((chain, key)), .. }) = &destination.tls {
            tls = tls.client_cert(Some(identity(chain, key)?));
        }
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(destination.timeout))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(destination.proxy.as_ref().map(Proxy::for_ureq).transpose()?);
        Ok(Self(config.build().into()))
    }
}

fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).map_while(Result::ok).collect()
}

fn for_ureq(certificates: &[CertificateDer]) -> Vec<Certificate<'static>> {
    certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}

/// `ureq` would panic on a key that is not the certificate's, so it is tried here first.
fn identity(chain: &str, key: &str) -> Result<ClientCert> {
    let unusable =
        |cause: &dyn Display| bad_input!("the client's certificate and key are unusable: {cause}");
    let (chain, pem) = (certificates(chain), key.as_bytes());
    let key = PrivateKeyDer::from_pem_slice(pem).map_err(|error| unusable(&error))?;
    CertifiedKey::from_der(chain.clone(), key, &queuellm_net::crypto())
        .map_err(|error| unusable(&error))?;
    let key = PrivateKey::from_pem(pem).map_err(|error| unusable(&error))?;
    Ok(ClientCert::new_with_certs(&for_ureq(&chain), key))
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
