//! Connects the etcd witness with the credentials that `[fence.etcd]` names.

use applyonce_fence::Etcd;
use applyonce_fence::etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};

use crate::config::ConfigFile;
use crate::config::etcd::EtcdConfig;
use crate::error::{Error, Result};
use crate::tls::settings::read_certificates;

const DEFAULT_TERM_SECONDS: u32 = 10;

pub fn build_witness(file: &ConfigFile, config: &EtcdConfig) -> Result<Etcd> {
    validate_config(config).map_err(|reason| Error::invalid_file(&file.path, reason))?;
    let mut options = ConnectOptions::new();
    if let Some(authority_file) = &config.authority_file {
        // The client would accept a file without certificates, and then trust no server.
        read_certificates(file, authority_file)?;
        let authority = Certificate::from_pem(file.read(authority_file)?);
        let mut tls = TlsOptions::new().ca_certificate(authority);
        if let (Some(certificate), Some(key)) = (&config.certificate_file, &config.key_file) {
            tls = tls.identity(Identity::from_pem(file.read(certificate)?, file.read(key)?));
        }
        options = options.with_tls(tls);
    }
    if let (Some(user), Some(password_file)) = (&config.user, &config.password_file) {
        let Ok(password) = String::from_utf8(file.read(password_file)?) else {
            let path = file.resolve(password_file);
            return Err(Error::invalid_file(&path, "the password is not UTF-8 text"));
        };
        options = options.with_user(user, password.trim_end_matches(['\r', '\n']));
    }
    let term_seconds = config.term_seconds.unwrap_or(DEFAULT_TERM_SECONDS);
    Ok(Etcd::new(&config.endpoints, &config.prefix, term_seconds, options)?)
}

fn validate_config(config: &EtcdConfig) -> Result<(), &'static str> {
    let has_tls = config.authority_file.is_some();
    if config.endpoints.iter().any(|url| url.contains('@')) {
        Err("an etcd endpoint cannot contain credentials; set `user` and `password_file`")
    } else if config.certificate_file.is_some() != config.key_file.is_some() {
        Err("[fence.etcd] needs both `certificate_file` and `key_file`, or neither")
    } else if config.user.is_some() != config.password_file.is_some() {
        Err("[fence.etcd] needs both `user` and `password_file`, or neither")
    } else if !has_tls
        && (config.key_file.is_some()
            || config.endpoints.iter().any(|url| url.starts_with("https:")))
    {
        Err("[fence.etcd] needs `authority_file` for TLS")
    } else if !has_tls
        && config.user.is_some()
        && !config.endpoints.iter().all(|url| is_loopback(url))
    {
        Err("[fence.etcd] needs TLS to send a password to any but a loopback address")
    } else {
        Ok(())
    }
}

fn is_loopback(url: &str) -> bool {
    let Ok(uri) = url.parse::<hyper::Uri>() else { return false };
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}
