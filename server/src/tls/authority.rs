//! A cluster's certificate authority.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::files::{self, Credentials};
use super::validity::DAY;
use crate::error::{Error, Result};

// Certificates keep rcgen's start date of 1975, so that clock skew cannot make one premature.
const MEMBER_LIFETIME: Duration = DAY.saturating_mul(3 * 365);
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(10 * 365);

/// A certificate authority with its private key.
pub struct Authority {
    /// The trusted certificates: two during a rotation, and otherwise one.
    pub certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
}

impl std::fmt::Debug for Authority {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}

impl Authority {
    /// The name of the key's file in the cluster directory.
    pub const KEY_FILE: &str = "authority.key";

    /// Generates a key and a self-signed certificate that is valid for ten years.
    ///
    /// # Errors
    /// If key generation or signing fails.
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate()?;
        let mut params = build_authority_params();
        params.not_after = (SystemTime::now() + AUTHORITY_LIFETIME).into();
        let certificate_pem = params.self_signed(&key)?.pem();
        Ok(Self { certificate_pem, issuer: Issuer::new(build_authority_params(), key) })
    }

    /// Returns where `cluster init` wrote the key, given the `config` path of a node.
    ///
    /// # Errors
    /// If `config` does not exist.
    pub fn find_key_file(config: &Path) -> Result<PathBuf> {
        let config = fs::canonicalize(config).map_err(Error::with_context(config.display()))?;
        let cluster_directory = config.ancestors().take(3).last().unwrap_or(&config);
        Ok(cluster_directory.join(Self::KEY_FILE))
    }

    /// Atomically writes the key, followed by the certificate.
    ///
    /// # Errors
    /// If `path` cannot be written.
    pub fn save(&self, path: &Path) -> Result {
        files::replace_file(path, &(self.serialize_key() + &self.certificate_pem))
    }

    /// Reads a file that [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    pub fn load_saved(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).map_err(Error::with_context(path.display()))?;
        let certificate_offset = text.find("-----BEGIN CERTIFICATE").unwrap_or(text.len());
        Self::load(&text.as_bytes()[certificate_offset..], path)
    }

    /// Loads the authority whose key is in `key_file`.
    ///
    /// # Errors
    /// If `key_file` is unreadable, or its key matches no certificate in `certificate_pem`.
    pub fn load(certificate_pem: &[u8], key_file: &Path) -> Result<Self> {
        let key_pem =
            fs::read_to_string(key_file).map_err(Error::with_context(key_file.display()))?;
        let matches_certificate = |key: &KeyPair| {
            let mut certificates = CertificateDer::pem_slice_iter(certificate_pem).flatten();
            certificates.any(|der| memchr::memmem::find(&der, key.public_key_raw()).is_some())
        };
        let key = KeyPair::from_pem(&key_pem).ok().filter(matches_certificate);
        let key =
            key.ok_or(Error::invalid_file(key_file, "it is not this cluster's authority key"))?;
        let certificate_pem = String::from_utf8_lossy(certificate_pem).into();
        Ok(Self { certificate_pem, issuer: Issuer::new(build_authority_params(), key) })
    }

    /// Returns the private key in PEM.
    pub fn serialize_key(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// Generates a key and a certificate for `member` that is valid for three years.
    ///
    /// # Errors
    /// If `member` is not ASCII, or key generation or signing fails.
    pub fn issue(&self, member: &str) -> Result<Credentials> {
        let mut params = CertificateParams::default();
        // `CertificateParams::new` would treat a name that parses as an IP address as one.
        params.subject_alt_names = vec![rcgen::SanType::DnsName(member.try_into()?)];
        params.distinguished_name.push(DnType::CommonName, member);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.not_after = (SystemTime::now() + MEMBER_LIFETIME).into();
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate_pem = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Credentials { certificate_pem, key_pem: key.serialize_pem() })
    }
}

/// The parameters are the same for every cluster, so that issuing needs only the key.
fn build_authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "applyonce cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}
