//! `applyonce cluster`, which writes the files of a new cluster.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{self, Path, PathBuf};
use std::{fmt, fs};

use applyonce::Store;
use applyonce_server::config::{Config, Engine};
use applyonce_server::directory::{self, CONFIG_FILE};
use applyonce_server::tls::Authority;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::Output;

/// Set up a cluster
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write a certificate authority, a token, and a directory for each node, on loopback
    Init(Init),
}

#[derive(clap::Args)]
struct Init {
    /// The cluster's directory, which is created if it is missing
    #[arg(value_name = "DIR")]
    root_directory: PathBuf,
    /// The number of nodes, which are named n1, n2 and so on
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=64))]
    nodes: u16,
    /// The engine of the nodes' stores
    #[arg(long, default_value = "lmdb")]
    engine: Engine,
    /// The first port. Each node uses two: one for HTTP, and the next for the mesh
    #[arg(long, default_value_t = 7001, value_parser = clap::value_parser!(u16).range(1..))]
    base_port: u16,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let Action::Init(init) = self.action;
        output.write_report(&init.run()?)
    }
}

impl Init {
    fn run(&self) -> Result<Report> {
        // Fail before writing anything if this build lacks the engine.
        drop(self.engine.configure(Store::builder(&self.root_directory))?);
        let configs = self.build_configs()?;
        let root_directory = path::absolute(&self.root_directory)
            .map_err(Error::in_file(self.root_directory.display()))?;
        let key_file = root_directory.join(Authority::KEY_FILE);
        directory::check_absent(&key_file)?;
        configs
            .iter()
            .try_for_each(|config| directory::check_absent(&root_directory.join(&config.node)))?;

        let authority = Authority::generate()?;
        let token = generate_token()?;
        fs::create_dir_all(&root_directory).map_err(Error::in_file(root_directory.display()))?;
        directory::write_private_file(&key_file, &authority.serialize_key())?;
        let mut nodes = Vec::new();
        for config in &configs {
            let node_directory = root_directory.join(&config.node);
            directory::create_private_directory(&node_directory, || {
                directory::write_node_directory(&node_directory, config, &authority, &token)?;
                directory::mark_first_start(&node_directory)
            })?;
            nodes.push(NewNode::new(&node_directory, config));
        }
        Ok(Report { token, nodes })
    }

    fn build_configs(&self) -> Result<Vec<Config>> {
        if self.base_port.checked_add(2 * self.nodes - 1).is_none() {
            return Err(Error::Message("--base-port is too high: each node uses two ports"));
        }
        let address = |offset| SocketAddr::from((Ipv4Addr::LOCALHOST, self.base_port + offset));
        let config = |index: u16| {
            let name = format!("n{}", index + 1);
            Config::new(&name, Some(self.engine), address(2 * index), address(2 * index + 1))
        };
        let members =
            (0..self.nodes).map(config).map(|member| (member.node, member.mesh.to_string()));
        let with_members = |index| Config {
            members: members.clone().collect(),
            joining: Some(true),
            ..config(index)
        };
        Ok((0..self.nodes).map(with_members).collect())
    }
}

fn generate_token() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::in_file("the random source")(error.into()))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

#[derive(Serialize)]
struct Report {
    token: String,
    nodes: Vec<NewNode>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.nodes.iter().try_for_each(|node| writeln!(f, "{node}"))?;
        f.write_str("The token for HTTP is in the file `token`, beside each config.")
    }
}

/// A node whose directory has been written.
#[derive(Serialize)]
pub struct NewNode {
    name: String,
    config: String,
    url: String,
    store: String,
}

impl NewNode {
    pub fn new(node_directory: &Path, config: &Config) -> Self {
        Self {
            name: config.node.clone(),
            config: node_directory.join(CONFIG_FILE).display().to_string(),
            url: config.get_url(),
            store: node_directory.join(&config.store).display().to_string(),
        }
    }
}

impl fmt::Display for NewNode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}  {}  start it with `applyonce serve` on {}", self.name, self.url, self.config)
    }
}
