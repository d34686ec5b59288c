//! `applyonce member`, which manages a cluster's members.

use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};
use std::{fmt, fs};

use applyonce_mesh::Member;
use applyonce_server::api::{MemberAddressBody, MemberList};
use applyonce_server::client::{BlockingClient, Method, encode_component};
use applyonce_server::config::{Config, parse_member_address};
use applyonce_server::directory;
use applyonce_server::tls::Authority;
use serde::Serialize;

use super::cluster::NewNode;
use crate::error::{Error, Result};
use crate::output::Output;

/// List, add, move or remove the members of a running cluster
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the members known to one node
    List(NodeArgs),
    /// Write a new member's directory, with its certificate and config, and add it to the cluster
    ///
    /// It counts towards the size of a majority immediately, so start it soon.
    Add(Add),
    /// Change the address at which a member's peers reach it
    Move {
        #[command(flatten)]
        node: NodeArgs,
        /// The member
        name: String,
        /// Its new host:port
        #[arg(value_parser = parse_member_address)]
        address: String,
    },
    /// Permanently remove a stopped member
    ///
    /// Writes that only it holds are lost, and its disk is not erased.
    Remove {
        #[command(flatten)]
        node: NodeArgs,
        /// The member
        name: String,
        /// Remove it although it still responds. It stops serving once it learns of its removal
        #[arg(long)]
        force: bool,
        /// Remove it although it holds the only copy of some bodies. Those records stay as stubs
        #[arg(long)]
        discard_bodies: bool,
    },
}

#[derive(clap::Args)]
struct NodeArgs {
    /// The config file of a running member
    config: PathBuf,
}

#[derive(clap::Args)]
struct Add {
    #[command(flatten)]
    node: NodeArgs,
    /// The new member's name
    name: String,
    /// Its HTTP address. Any address other than loopback uses TLS
    #[arg(long, value_name = "IP:PORT")]
    http: SocketAddr,
    /// The address on which it listens for its peers
    #[arg(long, value_name = "IP:PORT")]
    mesh: SocketAddr,
    /// The address at which its peers reach it [default: --mesh]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_member_address)]
    address: Option<String>,
    /// The directory to create [default: NAME, beside CONFIG's directory]
    #[arg(long = "folder", value_name = "DIR")]
    directory: Option<PathBuf>,
    /// The key that `cluster init` wrote [default: authority.key, beside CONFIG's directory]
    #[arg(long, value_name = "FILE")]
    authority_key: Option<PathBuf>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let members = match self.action {
            Action::List(node) => BlockingClient::connect(&node.config)?.get_json("/v1/members")?,
            Action::Add(add) => return output.write_report(&add.run()?),
            Action::Move { node, name, address } => {
                let client = BlockingClient::connect(&node.config)?;
                if !list_members(&client)?.iter().any(|member| member.name == name) {
                    return Err(applyonce_mesh::Error::NotAMember(name).into());
                }
                put_member(&client, Member::new(name, address))?
            }
            Action::Remove { node, name, force, discard_bodies } => {
                let client = BlockingClient::connect(&node.config)?;
                let query = format!("force={force}&discard_bodies={discard_bodies}");
                let path = format!("/v1/members/{}?{query}", encode_component(&name));
                client.parse_json(client.open_response(Method::DELETE, &path)?)?
            }
        };
        output.write_report(&Report(members))
    }
}

impl Add {
    fn run(&self) -> Result<NewNode> {
        let member = self.build_member()?;
        let client = BlockingClient::connect(&self.node.config)?;
        let members = list_members(&client)?;
        // If both match, this is a retry, or the member has lost its directory.
        if members
            .iter()
            .any(|other| (other.name == member.name) != (other.address == member.address))
        {
            return Err(Error::Message("another member has that name or that address"));
        }
        let sponsor = &client.file;
        let key_file =
            self.authority_key.clone().unwrap_or(Authority::find_key_file(&sponsor.path)?);
        let authority = Authority::load(&sponsor.read(&sponsor.config.authority_file)?, &key_file)?;

        let mut config = Config::new(&self.name, sponsor.config.engine, self.http, self.mesh);
        config.copy_settings(&sponsor.config);
        config.joining = Some(true);
        let was_member = members.contains(&member);
        let all = members.into_iter().chain([member.clone()]);
        config.members = all.map(|member| (member.name, member.address)).collect();
        config.check_fence().map_err(|reason| Error::unusable(sponsor.path.display(), reason))?;

        let node_directory = self
            .directory
            .clone()
            .unwrap_or(find_cluster_directory(&self.node.config)?.join(&self.name));
        let node_directory =
            path::absolute(&node_directory).map_err(Error::in_file(node_directory.display()))?;
        directory::create_private_directory(&node_directory, || {
            directory::write_node_directory(
                &node_directory,
                &config,
                &authority,
                &sponsor.read_token()?,
            )?;
            if was_member {
                directory::mark_witness(&node_directory)?;
            }
            put_member(&client, member).map(drop)
        })?;
        Ok(NewNode::new(&node_directory, &config))
    }

    fn build_member(&self) -> Result<Member> {
        if self.address.is_none() && self.mesh.ip().is_unspecified() {
            return Err(Error::Message("--mesh is a wildcard address, so --address is required"));
        }
        let address = self.address.clone().unwrap_or(self.mesh.to_string());
        let member = Member::new(&self.name, address);
        member.check_name()?;
        Ok(member)
    }
}

fn find_cluster_directory(config: &Path) -> Result<PathBuf> {
    let config = fs::canonicalize(config).map_err(Error::in_file(config.display()))?;
    Ok(config.ancestors().take(3).last().unwrap_or(&config).into())
}

fn list_members(client: &BlockingClient) -> Result<Vec<Member>> {
    Ok(client.get_json::<MemberList>("/v1/members")?.members)
}

fn put_member(client: &BlockingClient, Member { name, address }: Member) -> Result<MemberList> {
    let path = format!("/v1/members/{}", encode_component(&name));
    Ok(client.send_json(Method::PUT, &path, &MemberAddressBody { address })?)
}

#[derive(Serialize)]
struct Report(MemberList);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut members = self.0.members.iter();
        members.try_for_each(|member| {
            writeln!(f, "{:<8} {}", member.name, member.address.escape_debug())
        })
    }
}
