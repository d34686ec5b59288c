//! Real etcd processes on loopback. `scripts/install-etcd` installs the program.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::{ChildGuard, reserve_ports, wait_until};

const START_ATTEMPTS: usize = 5;

/// A cluster, which is killed when dropped.
#[derive(Debug)]
pub struct Etcd {
    directory: PathBuf,
    members: Vec<Member>,
    has_tls: bool,
}

#[derive(Debug)]
struct Member {
    client_port: u16,
    peer_port: u16,
    tls_port: u16,
    process: Option<ChildGuard>,
}

impl Member {
    fn new() -> Self {
        let port = reserve_ports(3);
        Self { client_port: port, peer_port: port + 1, tls_port: port + 2, process: None }
    }

    /// Whether the response to `GET path` contains `expected`.
    fn responds_with(&self, path: &str, expected: &str) -> bool {
        let response = send_request(self.client_port, &format!("GET {path}"), "");
        response.is_ok_and(|text| text.contains(expected))
    }
}

impl Etcd {
    /// Starts a cluster with default settings and its files under `directory`, and waits until
    /// every member is healthy.
    pub fn start(directory: &Path, member_count: usize) -> Self {
        Self::start_cluster(directory, member_count, false)
    }

    /// Starts three members whose [endpoints](Self::list_endpoints) require a client certificate,
    /// and `password` for the user `root`. An auth token expires after one idle second. It writes
    /// `etcd-authority.pem`, `etcd-client.pem` and `etcd-client.key` in `directory`.
    pub fn start_with_auth(directory: &Path, password: &str) -> Self {
        write_certificates(directory);
        let etcd = Self::start_cluster(directory, 3, true);
        etcd.post("auth/user/add", &format!(r#"{{"name":"root","password":"{password}"}}"#));
        etcd.post("auth/role/add", r#"{"name":"root"}"#);
        etcd.post("auth/user/grant", r#"{"user":"root","role":"root"}"#);
        etcd.post("auth/enable", "{}");
        etcd
    }

    fn start_cluster(directory: &Path, member_count: usize, has_tls: bool) -> Self {
        let mut failure = String::new();
        // Another process may take a port before etcd does.
        for attempt in 0..START_ATTEMPTS {
            let directory = directory.join(format!("etcd-{attempt}"));
            fs::create_dir(&directory).unwrap();
            let members = Vec::from_iter(std::iter::repeat_with(Member::new).take(member_count));
            let mut etcd = Self { directory, members, has_tls };
            match etcd.start_members() {
                Ok(()) => return etcd,
                Err(log) => failure = log,
            }
        }
        panic!("etcd did not start: {failure}")
    }

    /// Kills every member with SIGKILL, starts it again, and waits until all are healthy.
    pub fn restart(&mut self) {
        (0..self.members.len()).for_each(|index| self.kill_member(index));
        self.start_members().unwrap_or_else(|log| panic!("etcd did not start again: {log}"));
    }

    /// Sends SIGKILL to one member.
    pub fn kill_member(&mut self, index: usize) {
        self.members[index].process = None;
    }

    /// Sends SIGSTOP to one member, whose connections then stay open and never respond.
    pub fn suspend_member(&self, index: usize) {
        let process = self.members[index].process.as_ref().unwrap();
        let pid = rustix::process::Pid::from_child(process);
        rustix::process::kill_process(pid, rustix::process::Signal::STOP).unwrap();
    }

    /// Returns each member's plaintext client port.
    pub fn list_ports(&self) -> Vec<u16> {
        self.members.iter().map(|member| member.client_port).collect()
    }

    /// Returns each member's client URL.
    pub fn list_endpoints(&self) -> Vec<String> {
        let build_url = |member: &Member| match self.has_tls {
            true => format!("https://127.0.0.1:{}", member.tls_port),
            false => format!("http://127.0.0.1:{}", member.client_port),
        };
        self.members.iter().map(build_url).collect()
    }

    /// Waits for a leader, and returns its index.
    pub fn find_leader(&self) -> usize {
        let is_leader =
            |member: &Member| member.responds_with("/metrics", "\netcd_server_is_leader 1\n");
        wait_until("etcd has a leader", || self.members.iter().position(is_leader))
    }

    /// Returns the leader's plaintext client port.
    pub fn port(&self) -> u16 {
        self.members[self.find_leader()].client_port
    }

    /// Revokes every lease before it expires, as a stalled leader can.
    pub fn revoke_leases(&self) {
        let response = self.post("lease/leases", "{}");
        let ids = response.split(r#""ID":""#).skip(1).filter_map(|rest| rest.split('"').next());
        let ids = Vec::from_iter(ids);
        assert!(!ids.is_empty(), "etcd has no lease: {response}");
        for id in ids {
            self.post("lease/revoke", &format!(r#"{{"ID":"{id}"}}"#));
        }
    }

    fn post(&self, path: &str, body: &str) -> String {
        let response = send_request(self.port(), &format!("POST /v3/{path}"), body).unwrap();
        assert!(response.starts_with("HTTP/1.0 200"), "{path}: {response}");
        response
    }

    /// Fails with the log of a member that has exited.
    fn start_members(&mut self) -> Result<(), String> {
        (0..self.members.len()).for_each(|index| self.spawn_member(index));
        let is_healthy = |member: &Member| member.responds_with("/health", r#""health":"true""#);
        wait_until("etcd is healthy or a member exits", || {
            let are_healthy = self.members.iter().all(is_healthy);
            let mut processes = self.members.iter_mut().flat_map(|member| &mut member.process);
            match processes.position(|process| process.try_wait().unwrap().is_some()) {
                Some(index) => Some(Err(fs::read_to_string(self.build_log_path(index)).unwrap())),
                None => are_healthy.then_some(Ok(())),
            }
        })
    }

    fn spawn_member(&mut self, index: usize) {
        let build_url = |port| format!("http://127.0.0.1:{port}");
        let members = self.members.iter().enumerate();
        let entries =
            members.map(|(index, peer)| format!("m{index}={}", build_url(peer.peer_port)));
        let cluster = Vec::from_iter(entries).join(",");
        let peer_url = build_url(self.members[index].peer_port);
        let mut client_urls = build_url(self.members[index].client_port);

        let mut command = Command::new(find_program());
        if self.has_tls {
            client_urls += &format!(",{}", self.list_endpoints()[index]);
            command
                .args(["--cert-file", "../etcd-server.pem", "--key-file", "../etcd-server.key"])
                .args(["--trusted-ca-file", "../etcd-authority.pem", "--client-cert-auth"])
                .args(["--auth-token-ttl", "1", "--bcrypt-cost", "4"]);
        }
        let process = command
            .current_dir(&self.directory)
            .args(["--name", &format!("m{index}"), "--initial-cluster", &cluster])
            .args(["--listen-client-urls", &client_urls, "--advertise-client-urls", &client_urls])
            .args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url])
            .stderr(File::create(self.build_log_path(index)).unwrap())
            .spawn();
        self.members[index].process = Some(ChildGuard(process.expect("run scripts/install-etcd")));
    }

    fn build_log_path(&self, index: usize) -> PathBuf {
        self.directory.join(format!("m{index}.log"))
    }
}

/// Returns the etcd that `scripts/install-etcd` installed from conda-forge, or else the one on the
/// PATH.
fn find_program() -> PathBuf {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/etcd/bin/etcd");
    if installed.exists() { installed } else { "etcd".into() }
}

fn write_certificates(directory: &Path) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::write(directory.join("etcd-authority.pem"), authority.pem()).unwrap();
    for name in ["etcd-server", "etcd-client"] {
        let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &authority).unwrap();
        fs::write(directory.join(format!("{name}.pem")), certificate.pem()).unwrap();
        fs::write(directory.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

fn send_request(port: u16, target: &str, body: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let request = format!("{target} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes())?;
    io::read_to_string(stream)
}
