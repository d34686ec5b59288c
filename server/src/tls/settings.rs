//! Builds rustls configurations from a node's TLS files.

use std::path::Path;
use std::sync::Arc;

use applyonce::BoxError;
use applyonce_mesh::net::{self, parse_certificates};
use parking_lot::RwLock;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::files::TlsContents;
use crate::config::ConfigFile;
use crate::error::{Error, Result};

/// For connections to the other members.
pub fn build_mesh_tls(file: &ConfigFile, contents: &TlsContents) -> Result<net::Tls> {
    let TlsContents { authority, certificate, key, .. } = contents;
    net::Tls::from_pem(authority, certificate, key).map_err(|cause| build_error(file, cause))
}

/// For serving HTTPS, if the config enables it.
pub fn build_https_key(file: &ConfigFile, contents: &TlsContents) -> Result<Option<CertifiedKey>> {
    let Some((certificate, key)) = &contents.https else { return Ok(None) };
    let chain = parse_certificates(certificate).ok_or_else(|| {
        build_error(file, "the HTTPS certificate_file contains no certificate in PEM")
    })?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| build_error(file, "the HTTPS key_file contains no private key in PEM"))?;
    let certified_key = CertifiedKey::from_der(chain, key, &net::crypto_provider());
    certified_key.map(Some).map_err(|cause| build_error(file, cause))
}

/// The certificate that new HTTPS connections get.
#[derive(Debug)]
pub struct HttpsCertificate(RwLock<Arc<CertifiedKey>>);

impl HttpsCertificate {
    pub fn new(key: CertifiedKey) -> Arc<Self> {
        Arc::new(Self(RwLock::new(key.into())))
    }

    pub fn replace(&self, key: CertifiedKey) {
        *self.0.write() = key.into();
    }

    pub fn build_acceptor(self: Arc<Self>, file: &ConfigFile) -> Result<TlsAcceptor> {
        let server = ServerConfig::builder_with_provider(net::crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| build_error(file, cause))?
            .with_no_client_auth()
            .with_cert_resolver(self);
        Ok(Arc::new(server).into())
    }
}

impl ResolvesServerCert for HttpsCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.read()))
    }
}

/// The authorities that a client trusts, and the name that it expects in the node's certificate.
#[derive(Clone)]
pub struct ClientTls {
    pub connector: TlsConnector,
    pub server_name: ServerName<'static>,
}

/// Returns `None` if the node serves plain HTTP.
pub fn build_client_tls(file: &ConfigFile) -> Result<Option<ClientTls>> {
    let config = &file.config;
    let Some(https) = &config.https else { return Ok(None) };
    let authority_file = https.authority_file.as_ref().unwrap_or(&config.authority_file);
    let mut roots = RootCertStore::empty();
    for authority in read_certificates(file, authority_file)? {
        roots.add(authority).map_err(|cause| build_error(file, cause))?;
    }
    let client = ClientConfig::builder_with_provider(net::crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(|cause| build_error(file, cause))?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let name = https.server_name.as_ref().unwrap_or(&config.node).clone();
    let server_name = name.try_into().map_err(|cause| build_error(file, cause))?;
    Ok(Some(ClientTls { connector: Arc::new(client).into(), server_name }))
}

pub fn read_certificates(file: &ConfigFile, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    parse_certificates(&file.read(path)?).ok_or_else(|| {
        Error::invalid_file(&file.resolve(path), "it contains no certificate in PEM")
    })
}

pub fn build_error(file: &ConfigFile, cause: impl Into<BoxError>) -> Error {
    Error::Tls { path: file.path.clone(), cause: cause.into() }
}
