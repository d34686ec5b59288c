//! Keeps a running node's certificates current: reloads changed files, renews the member's
//! certificate if the authority's key is available, and logs a warning for imminent expiries.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use applyonce::Time;
use applyonce_mesh::net;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;

use super::Authority;
use super::files::{TlsContents, TlsFiles};
use super::settings::{self, HttpsCertificate};
use super::validity::{DAY, Validity};
use crate::api::TlsStatus;
use crate::config::ConfigFile;
use crate::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A node's TLS settings, which are updated when its files change.
pub struct NodeTls {
    pub mesh: net::Tls,
    pub https: Option<TlsAcceptor>,
    pub status: Arc<Mutex<TlsStatus>>,
}

struct Monitor {
    file: ConfigFile,
    loaded: TlsContents,
    mesh: net::Tls,
    https: Option<Arc<HttpsCertificate>>,
    status: Arc<Mutex<TlsStatus>>,
    logged_at: Instant,
}

impl NodeTls {
    /// Loads the files, and starts a thread that watches them until `status` is dropped.
    pub fn start(file: &ConfigFile) -> Result<Self> {
        let loaded = TlsFiles::lock(file)?.read()?;
        let mesh = settings::build_mesh_tls(file, &loaded)?;
        let https = settings::build_https_key(file, &loaded)?.map(HttpsCertificate::new);
        let acceptor = https.clone().map(|https| https.build_acceptor(file)).transpose()?;
        let node_tls = Self { mesh: mesh.clone(), https: acceptor, status: Arc::default() };

        let status = Arc::clone(&node_tls.status);
        let logged_at = Instant::now();
        let mut monitor = Monitor { file: file.clone(), loaded, mesh, https, status, logged_at };
        monitor.poll();
        let watch_files = move || {
            while Arc::strong_count(&monitor.status) > 1 {
                std::thread::sleep(POLL_INTERVAL);
                monitor.poll();
            }
        };
        let thread = std::thread::Builder::new().name("applyonce-tls".into()).spawn(watch_files);
        thread.map_err(Error::with_context("cannot start the TLS monitor thread"))?;
        Ok(node_tls)
    }
}

impl Monitor {
    fn poll(&mut self) {
        let now = Time::from(SystemTime::now());
        let renewal_error = self.renew_if_due(now).err();
        let mut warnings = Vec::new();
        if let Err(error) = self.reload_if_changed() {
            warnings.push(format!("the changed TLS files have not been loaded: {error}"));
        }

        let mut check_expiry = |name: &'static str, pem: &[u8], remedy: &str| {
            let validity = Validity::find_earliest(pem)?;
            let expires_at = validity.not_after;
            metrics::gauge!("applyonce_certificate_days_left", "certificate" => name)
                .set(validity.count_days_left(now));
            if validity.is_due(now) {
                let verb = if now < expires_at { "expires" } else { "expired" };
                warnings.push(format!("the {name} certificate {verb} at {expires_at}; {remedy}"));
            }
            Some(expires_at)
        };
        let mut remedy = String::from("run `applyonce tls renew`");
        if let Some(error) = renewal_error {
            remedy += &format!(", as the node cannot renew it: {error}");
        }
        let TlsContents { authority, certificate, https, .. } = &self.loaded;
        let certificate_expires_at = check_expiry("member", certificate, &remedy);
        let authority_expires_at =
            check_expiry("authority", authority, "run `applyonce tls rotate-authority`");
        if let Some((https_certificate, _)) = https
            && https_certificate != certificate
        {
            check_expiry("https", https_certificate, "replace the files that [https] names");
        }

        if warnings != self.status.lock().warnings || self.logged_at.elapsed() >= DAY {
            for warning in &warnings {
                tracing::warn!("{warning}");
            }
            self.logged_at = Instant::now();
        }
        let fingerprint = self.loaded.compute_fingerprint();
        *self.status.lock() =
            TlsStatus { fingerprint, certificate_expires_at, authority_expires_at, warnings };
    }

    fn renew_if_due(&self, now: Time) -> Result {
        let files = TlsFiles::lock(&self.file)?;
        let contents = files.read()?;
        let validity = Validity::find_earliest(&contents.certificate);
        if !validity.is_some_and(|validity| validity.is_due(now)) {
            return Ok(());
        }
        let key_file = Authority::find_key_file(&self.file.path)?;
        let authority = Authority::load(&contents.authority, &key_file)?;
        files.replace_credentials(&authority.issue(&self.file.config.node)?)
    }

    /// If the new files are incomplete or invalid, the loaded ones stay in use.
    fn reload_if_changed(&mut self) -> Result {
        let contents = TlsFiles::lock(&self.file)?.read()?;
        if contents == self.loaded {
            return Ok(());
        }
        let mesh = settings::build_mesh_tls(&self.file, &contents)?;
        let verified = mesh.verify_certificate(&self.file.config.node);
        verified.map_err(|cause| settings::build_error(&self.file, cause))?;
        let https_key = settings::build_https_key(&self.file, &contents)?;

        self.mesh.replace(&mesh);
        if let Some((https, key)) = self.https.as_ref().zip(https_key) {
            https.replace(key);
        }
        self.loaded = contents;
        Ok(())
    }
}
