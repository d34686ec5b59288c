//! `applyonce key`, which manages issuers' keys.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use applyonce_fence::{PublicKey, SigningKey};
use applyonce_server::api::{IssuerKeyBody, IssuerList};
use applyonce_server::client::{BlockingClient, Method, encode_component};
use applyonce_server::directory;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::Output;

/// Far above the size of a key or a token. It bounds the memory used for any other file.
const MAX_SECRET_BYTES: u64 = 16 << 10;

/// Generate an issuer's signing keys, and set which keys a running node trusts
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write a signing key into a new file that only its owner can read, and show its public key
    Generate { file: PathBuf },
    /// Show the public key of a signing key, and its id
    Public { file: PathBuf },
    /// Add a public key to an issuer on one node
    Trust {
        /// The node's config file
        config: PathBuf,
        /// The issuing organisation
        issuer: String,
        /// Its public key, which begins with k4.public.
        key: String,
        /// A shard's name or its first segments. Repeatable; it replaces the issuer's earlier list
        #[arg(long, required = true, value_name = "PATH")]
        may_grant: Vec<String>,
    },
    /// Make one node permanently refuse every token signed with a key
    Retire {
        /// The node's config file
        config: PathBuf,
        /// The issuing organisation
        issuer: String,
        /// The key's id, which begins with k4.pid.
        id: String,
    },
    /// List the issuers and keys known to one node
    List {
        /// The node's config file
        config: PathBuf,
    },
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let build_keys_path =
            |issuer: &str| format!("/v1/issuers/{}/keys", encode_component(issuer));
        let issuers: IssuerList = match self.action {
            Action::Generate { file } => {
                let key = SigningKey::generate()?;
                directory::write_private_file(&file, &(key.expose() + "\n"))?;
                return output.write_report(&PublicKeyReport::new(&key));
            }
            Action::Public { file } => {
                return output.write_report(&PublicKeyReport::new(&load_signing_key(&file)?));
            }
            Action::Trust { config, issuer, key, may_grant } => {
                // Parsed here, so that a signing key given by mistake is not sent.
                let key = IssuerKeyBody { key: key.parse::<PublicKey>()?.to_string(), may_grant };
                BlockingClient::connect(&config)?.send_json(
                    Method::POST,
                    &build_keys_path(&issuer),
                    &key,
                )?
            }
            Action::Retire { config, issuer, id } => {
                let client = BlockingClient::connect(&config)?;
                let path = format!("{}/{}", build_keys_path(&issuer), encode_component(&id));
                client.parse_json(client.open_response(Method::DELETE, &path)?)?
            }
            Action::List { config } => BlockingClient::connect(&config)?.get_json("/v1/issuers")?,
        };
        output.write_report(&IssuerReport(issuers))
    }
}

pub fn load_signing_key(path: &Path) -> Result<SigningKey> {
    let text = File::open(path).and_then(read_secret).map_err(Error::in_file(path.display()))?;
    Ok(text.parse()?)
}

pub fn read_secret(input: impl Read) -> std::io::Result<String> {
    Ok(std::io::read_to_string(input.take(MAX_SECRET_BYTES))?.trim().into())
}

#[derive(Serialize)]
struct PublicKeyReport {
    key: String,
    id: String,
}

impl PublicKeyReport {
    fn new(key: &SigningKey) -> Self {
        Self { key: key.public_key().to_string(), id: key.public_key().id() }
    }
}

impl fmt::Display for PublicKeyReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "key  {}\nid   {}", self.key, self.id)
    }
}

#[derive(Serialize)]
#[serde(transparent)]
struct IssuerReport(IssuerList);

impl fmt::Display for IssuerReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, issuer) in &self.0.issuers {
            writeln!(f, "{name:?} may grant {:?}", issuer.may_grant)?;
            issuer.keys.keys().try_for_each(|id| writeln!(f, "  in use     {id}"))?;
            issuer.suspended.iter().try_for_each(|id| writeln!(f, "  suspended  {id}"))?;
            issuer.retired.iter().try_for_each(|id| writeln!(f, "  retired    {id}"))?;
        }
        if self.0.issuers.is_empty() { f.write_str("no issuer is trusted") } else { Ok(()) }
    }
}
