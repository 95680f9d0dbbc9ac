//! TLS settings from PEM files.

use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

#[derive(Debug, thiserror::Error)]
#[error("{path}: {cause}")]
pub(crate) struct TlsError {
    path: String,
    cause: String,
}

fn error_in<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |cause| TlsError { path: path.display().to_string(), cause: cause.to_string() }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(error_in(path))?;
    if all.is_empty() {
        Err(error_in(path)("it holds no certificate in PEM form"))
    } else {
        Ok(all)
    }
}

#[allow(deprecated, reason = "the post-quantum provider takes minutes longer to build")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Trusts the authorities in `ca_file` or, given none, the public ones.
pub(crate) fn client_tls(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>, TlsError> {
    let mut roots = RootCertStore::empty();
    match ca_file {
        Some(path) => certificates(path)?
            .into_iter()
            .try_for_each(|root| roots.add(root))
            .map_err(error_in(path))?,
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(error_in(Path::new("TLS")))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

/// A server's certificate and key, which can be renewed while it serves.
#[derive(Debug)]
pub(crate) struct Identity(ArcSwap<CertifiedKey>);

fn certified_key(chain_file: &Path, key_file: &Path) -> Result<CertifiedKey, TlsError> {
    let chain = certificates(chain_file)?;
    let key = PrivateKeyDer::from_pem_file(key_file).map_err(|error| match error {
        pem::Error::NoItemsFound => error_in(key_file)("it holds no private key in PEM form"),
        error => error_in(key_file)(error),
    })?;
    CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            error_in(key_file)(format!("it is not the key of {}", chain_file.display()))
        }
        error => error_in(key_file)(error),
    })
}

impl Identity {
    pub fn load(chain_file: &Path, key_file: &Path) -> Result<Arc<Self>, TlsError> {
        Ok(Arc::new(Self(ArcSwap::from_pointee(certified_key(chain_file, key_file)?))))
    }

    pub fn renewal(
        self: Arc<Self>,
        chain_file: &Path,
        key_file: &Path,
    ) -> Result<Renewal, TlsError> {
        Ok(Renewal { identity: self, key: certified_key(chain_file, key_file)? })
    }

    pub fn server_tls(self: Arc<Self>) -> Result<Arc<ServerConfig>, TlsError> {
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(error_in(Path::new("TLS")))?;
        Ok(Arc::new(builder.with_no_client_auth().with_cert_resolver(self)))
    }
}

/// A new certificate that has been read and checked.
pub(crate) struct Renewal {
    identity: Arc<Identity>,
    key: CertifiedKey,
}

impl Renewal {
    /// Connections that are open keep the old one.
    pub fn install(self) {
        self.identity.0.store(Arc::new(self.key));
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}
