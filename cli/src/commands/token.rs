//! `applyonce token`, which issues and inspects delegates' tokens.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use applyonce_fence::{Claims, Generation, Operation};
use serde::de::{IntoDeserializer, value};
use serde::{Deserialize, Serialize};

use super::key;
use crate::error::{Error, Result};
use crate::output::Output;

/// Issue and inspect delegates' tokens
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Sign a token and print it
    Issue(Issue),
    /// Show the claims of the token on standard input, without checking its signature
    Inspect,
}

#[derive(clap::Args)]
struct Issue {
    /// The signing key's file, from `key generate`
    key: PathBuf,
    /// The organisation under which nodes trust the key
    #[arg(long)]
    issuer: String,
    /// The fence's audience, which by default is its node's name
    #[arg(long)]
    audience: String,
    /// The shard's generation, which `lease list` shows
    #[arg(long)]
    epoch: u64,
    /// A shard's name or its first segments. Repeatable
    #[arg(long, required = true, value_name = "PATH")]
    scope: Vec<String>,
    /// The reads to allow
    #[arg(long, value_delimiter = ',', value_parser = parse_operation)]
    #[arg(default_value = "get,scan,history,feed")]
    operations: Vec<Operation>,
    /// The token's lifetime, from now
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// The delegate, for audit only
    #[arg(long)]
    subject: Option<String>,
}

fn parse_operation(name: &str) -> Result<Operation, value::Error> {
    Operation::deserialize(name.into_deserializer())
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.action {
            Action::Issue(issue) => output.write_report(&issue.sign()?),
            Action::Inspect => {
                let token = key::read_secret(io::stdin()).map_err(Error::in_file("standard input"));
                let (claims, key_id) = Claims::unverified(&token?)?;
                output.write_report(&ClaimsReport { claims, key_id })
            }
        }
    }
}

impl Issue {
    fn sign(self) -> Result<TokenReport> {
        let now = SystemTime::now().into();
        let lifetime = Duration::from_secs(self.seconds.into());
        let mut claims =
            Claims::new(&self.issuer, &self.audience, Generation(self.epoch), now, lifetime);
        claims.subject = self.subject;
        for path in &self.scope {
            claims = claims.allow(path, &self.operations);
        }
        Ok(TokenReport { token: key::load_signing_key(&self.key)?.sign(&claims)? })
    }
}

#[derive(Serialize)]
struct TokenReport {
    token: String,
}

impl fmt::Display for TokenReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.token)
    }
}

#[derive(Serialize)]
struct ClaimsReport {
    #[serde(flatten)]
    claims: Claims,
    key_id: String,
}

impl fmt::Display for ClaimsReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let claims = &self.claims;
        writeln!(f, "issuer    {:?}, with key {:?}", claims.issuer, self.key_id)?;
        writeln!(f, "audience  {:?}", claims.audience)?;
        if let Some(subject) = &claims.subject {
            writeln!(f, "subject   {subject:?}")?;
        }
        writeln!(f, "epoch     {}", claims.epoch)?;
        writeln!(f, "valid     from {} until {}", claims.not_before, claims.expires_at)?;
        for scope in &claims.scope {
            writeln!(f, "scope     {:?}: {}", scope.path, serde_json::json!(scope.operations))?;
        }
        f.write_str("The signature has not been checked.")
    }
}
