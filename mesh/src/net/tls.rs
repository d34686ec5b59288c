//! Mutual TLS. A peer's identity is the DNS name in its certificate.

use std::io;
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// The ALPN protocols, which name a connection's purpose and framing version.
pub(super) const MESSAGES_ALPN: &[u8] = b"applyonce-messages/1";
pub(super) const SNAPSHOT_ALPN: &[u8] = b"applyonce-snapshot/1";

/// A member's certificate and key, and the authorities that it trusts. TLS 1.3 only.
///
/// Clones share them, so a host can keep one and [`replace`](Self::replace) a running member's.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<Configs>>);

#[derive(Clone)]
struct Configs {
    /// Never empty.
    chain: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    server: Arc<ServerConfig>,
    for_messages: Arc<ClientConfig>,
    for_snapshots: Arc<ClientConfig>,
}

/// Why certificates or a key cannot be used. No message quotes them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TlsError {
    /// The PEM text contains no valid item of this kind.
    #[error("no {0} was found in its PEM text")]
    Missing(&'static str),
    /// rustls refused them.
    #[error("the certificates and key cannot be used: {0}")]
    Rustls(#[from] rustls::Error),
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

impl Tls {
    /// Reads PEM text. The certificate has the member's name as a DNS name, and is good for both
    /// server and client use.
    ///
    /// # Errors
    /// [`TlsError::Missing`] if an argument has no valid item, or [`TlsError::Rustls`] if the key
    /// does not match the certificate.
    pub fn from_pem(authority: &[u8], certificate: &[u8], key: &[u8]) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        for root in
            parse_certificates(authority).ok_or(TlsError::Missing("authority certificate"))?
        {
            roots.add(root)?;
        }
        let roots = Arc::new(roots);
        let chain = parse_certificates(certificate).ok_or(TlsError::Missing("certificate"))?;
        let key =
            PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::Missing("private key"))?;

        let provider = crypto_provider();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), Arc::clone(&provider))
                .build()
                .map_err(|_| TlsError::Missing("authority certificate"))?;
        let mut server = ServerConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), key.clone_key())?;
        server.alpn_protocols = vec![MESSAGES_ALPN.into(), SNAPSHOT_ALPN.into()];
        // Disable resumption, so that every connection presents its certificate.
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(Arc::clone(&roots))
            .with_client_auth_cert(chain.clone(), key)?;
        let [for_messages, for_snapshots] = [MESSAGES_ALPN, SNAPSHOT_ALPN].map(|purpose| {
            let mut client = client.clone();
            client.alpn_protocols = vec![purpose.into()];
            Arc::new(client)
        });
        let server = Arc::new(server);
        let configs = Configs { chain, roots, server, for_messages, for_snapshots };
        Ok(Self(Arc::new(RwLock::new(configs))))
    }

    /// Makes new connections use the certificates and key of `new`. Open connections stay open.
    pub fn replace(&self, new: &Self) {
        let configs = new.0.read().clone();
        *self.0.write() = configs;
    }

    /// Checks the certificate as a peer that trusts the same authorities would.
    ///
    /// # Errors
    /// If it has expired, is from another authority, or does not name `member`.
    pub fn verify_certificate(&self, member: &str) -> Result<(), TlsError> {
        let Configs { chain, roots, .. } = &*self.0.read();
        let certificate = ParsedCertificate::try_from(&chain[0])?;
        let algorithms = crypto_provider().signature_verification_algorithms.all;
        let now = UnixTime::now();
        verify_server_cert_signed_by_trust_anchor(
            &certificate,
            roots,
            &chain[1..],
            now,
            algorithms,
        )?;
        if !has_name(&chain[0], member) {
            return Err(rustls::Error::from(rustls::CertificateError::NotValidForName).into());
        }
        Ok(())
    }

    pub(super) fn get_server_config(&self) -> Arc<ServerConfig> {
        Arc::clone(&self.0.read().server)
    }

    pub(super) fn get_message_config(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.0.read().for_messages)
    }

    pub(super) fn get_snapshot_config(&self) -> Arc<ClientConfig> {
        Arc::clone(&self.0.read().for_snapshots)
    }

    pub(super) fn has_dns_name(&self, name: &str) -> bool {
        has_name(&self.0.read().chain[0], name)
    }
}

/// The provider that [`Tls`] uses, for a host's other TLS connections. It is AWS-LC, with
/// post-quantum key exchange preferred.
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Parses every certificate in `pem`. Returns `None` if it is malformed or contains none.
pub fn parse_certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let parsed: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?;
    if parsed.is_empty() { None } else { Some(parsed) }
}

pub(super) fn parse_server_name(member: &str) -> io::Result<ServerName<'static>> {
    ServerName::try_from(member.to_owned()).map_err(io::Error::other)
}

pub(super) fn has_name(certificate: &CertificateDer, member: &str) -> bool {
    let parsed = ParsedCertificate::try_from(certificate).ok().zip(parse_server_name(member).ok());
    parsed.is_some_and(|(parsed, name)| rustls::client::verify_server_name(&parsed, &name).is_ok())
}
