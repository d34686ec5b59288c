//! `applyonce tls`, which renews certificates and rotates the authority.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use applyonce::Time;
use applyonce_mesh::net::Tls;
use applyonce_server::api::{MemberList, NodeStatus};
use applyonce_server::client::BlockingClient;
use applyonce_server::config::ConfigFile;
use applyonce_server::tls::{self, Authority, TlsFiles, Validity};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::Output;

const RELOAD_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Renew members' certificates, or replace the cluster's authority
///
/// Running nodes load the new files within seconds, without a restart.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The key that `cluster init` wrote [default: authority.key, beside CONFIG's directory]
    #[arg(long, value_name = "FILE", global = true)]
    authority_key: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Give each member a new key and certificate
    Renew {
        /// The members' config files
        #[arg(required = true, value_name = "CONFIG")]
        configs: Vec<PathBuf>,
    },
    /// Replace the authority and every member's certificate
    ///
    /// It takes three steps, and waits until every node has loaded each. If it stops, run it again.
    RotateAuthority {
        /// The config file of every member
        #[arg(required = true, value_name = "CONFIG")]
        configs: Vec<PathBuf>,
        /// Take only the next step, and do not wait. Give each node its files before the next run
        #[arg(long)]
        step: bool,
    },
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let (Action::Renew { configs } | Action::RotateAuthority { configs, .. }) = &self.action;
        let files =
            configs.iter().map(|path| ConfigFile::load(path)).collect::<Result<Vec<_>, _>>()?;
        let find_key_file = |config: &Path| match &self.authority_key {
            Some(path) => Ok(path.clone()),
            None => Authority::find_key_file(config),
        };
        let remaining_steps = match self.action {
            Action::Renew { .. } => {
                for file in &files {
                    renew_certificate(file, &find_key_file(&file.path)?)?;
                }
                0
            }
            Action::RotateAuthority { step, .. } => {
                rotate_authority(&files, &find_key_file(&configs[0])?, step)?
            }
        };
        let members = files.iter().map(describe_member).collect::<Result<_>>()?;
        output.write_report(&Report { members, remaining_steps })
    }
}

fn renew_certificate(file: &ConfigFile, key_file: &Path) -> Result {
    let files = TlsFiles::lock(file)?;
    let authority = Authority::load(&files.read()?.authority, key_file)?;
    Ok(files.replace_credentials(&authority.issue(&file.config.node)?)?)
}

/// A node can connect to any node that is at most one step away.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    TrustNewAuthority,
    ReplaceCertificate,
    RemoveOldAuthority,
    Done,
}

/// Returns the number of steps that remain. The files alone record the progress.
fn rotate_authority(files: &[ConfigFile], key_file: &Path, is_single_step: bool) -> Result<u8> {
    check_every_member_is_given(files)?;
    let next_key_file = key_file.with_added_extension("next");
    if !is_single_step {
        files.iter().try_for_each(wait_for_reload)?;
    }
    if !next_key_file.exists() {
        if key_file.exists() {
            // The rotation ends by overwriting it, so it must be this cluster's.
            for file in files {
                Authority::load(&TlsFiles::lock(file)?.read()?.authority, key_file)?;
            }
        }
        Authority::generate()?.save(&next_key_file)?;
    }
    let authority = Authority::load_saved(&next_key_file)?;

    let find_cluster_step = || {
        let mut earliest = Step::Done;
        for file in files {
            earliest = earliest.min(find_next_step(file, &authority)?);
        }
        Ok::<_, Error>(earliest)
    };
    let mut step = find_cluster_step()?;
    while step != Step::Done {
        for file in files {
            if find_next_step(file, &authority)? == step {
                apply_step(file, &authority, step)?;
            }
        }
        let next_step = find_cluster_step()?;
        if next_step <= step {
            return Err(Error::Message("the new certificates do not verify; check the clock"));
        }
        step = next_step;
        if is_single_step {
            break;
        }
        files.iter().try_for_each(wait_for_reload)?;
    }
    if step == Step::Done {
        tls::rename_file(&next_key_file, key_file)?;
    }
    Ok(Step::Done as u8 - step as u8)
}

fn find_next_step(file: &ConfigFile, authority: &Authority) -> Result<Step> {
    let contents = TlsFiles::lock(file)?.read()?;
    let new_pem = authority.certificate_pem.as_bytes();
    if memchr::memmem::find(&contents.authority, new_pem).is_none() {
        return Ok(Step::TrustNewAuthority);
    }
    let tls = Tls::from_pem(new_pem, &contents.certificate, &contents.key);
    if tls.and_then(|tls| tls.verify_certificate(&file.config.node)).is_err() {
        return Ok(Step::ReplaceCertificate);
    }
    Ok(if contents.authority == new_pem { Step::Done } else { Step::RemoveOldAuthority })
}

fn apply_step(file: &ConfigFile, authority: &Authority, step: Step) -> Result {
    let files = TlsFiles::lock(file)?;
    let new_pem = &authority.certificate_pem;
    match step {
        Step::TrustNewAuthority => {
            let old_pem = files.read()?.authority;
            let old_pem = String::from_utf8_lossy(&old_pem);
            Ok(files.replace_authority(&format!("{}\n{new_pem}", old_pem.trim_end()))?)
        }
        Step::ReplaceCertificate => {
            Ok(files.replace_credentials(&authority.issue(&file.config.node)?)?)
        }
        Step::RemoveOldAuthority => Ok(files.replace_authority(new_pem)?),
        Step::Done => Ok(()),
    }
}

/// An omitted member could no longer connect. Only a running node knows the current members.
fn check_every_member_is_given(files: &[ConfigFile]) -> Result {
    let given: BTreeSet<_> = files.iter().map(|file| &file.config.node).collect();
    for client in files.iter().flat_map(|file| BlockingClient::connect(&file.path)) {
        let MemberList { members, .. } = client.get_json("/v1/members")?;
        if let Some(missing) = members.iter().find(|member| !given.contains(&member.name)) {
            let reason = "this member's config file is missing from the arguments";
            return Err(Error::unusable(&missing.name, reason));
        }
    }
    Ok(())
}

fn wait_for_reload(file: &ConfigFile) -> Result {
    let deadline = Instant::now() + RELOAD_TIMEOUT;
    loop {
        let expected = TlsFiles::lock(file)?.read()?.compute_fingerprint();
        let status =
            BlockingClient::connect(&file.path).and_then(|client| client.get_json("/v1/status"));
        let cause = match status {
            Ok(NodeStatus { tls, .. }) if tls.fingerprint == expected => return Ok(()),
            Ok(_) if Instant::now() < deadline => {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            }
            Ok(_) => "it has not loaded these TLS files; copy them to it and run this again",
            Err(applyonce_server::Error::Unreachable { .. }) => {
                "it does not respond; start it, or use --step"
            }
            Err(error) => return Err(error.into()),
        };
        return Err(Error::unusable(file.path.display(), cause));
    }
}

fn describe_member(file: &ConfigFile) -> Result<MemberCertificate> {
    let validity = Validity::find_earliest(&TlsFiles::lock(file)?.read()?.certificate);
    let expires_at = validity.map(|validity| validity.not_after);
    Ok(MemberCertificate { name: file.config.node.clone(), expires_at })
}

#[derive(Serialize)]
struct Report {
    members: Vec<MemberCertificate>,
    remaining_steps: u8,
}

#[derive(Serialize)]
struct MemberCertificate {
    name: String,
    expires_at: Option<Time>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for MemberCertificate { name, expires_at } in &self.members {
            match expires_at {
                Some(time) => writeln!(f, "{name:<8} its certificate expires at {time}")?,
                None => writeln!(f, "{name:<8} its certificate cannot be read")?,
            }
        }
        if self.remaining_steps > 0 {
            let steps = crate::output::format_count(self.remaining_steps.into(), "more step");
            writeln!(
                f,
                "The rotation needs {steps}. Give each node its files, and run this again."
            )?;
        }
        Ok(())
    }
}
