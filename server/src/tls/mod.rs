//! A cluster's certificate authority, and a node's TLS files.

mod authority;
mod files;
mod monitor;
pub(crate) mod settings;
mod validity;

pub use authority::Authority;
pub use files::{Credentials, TlsContents, TlsFiles, rename_file, replace_file};
pub(crate) use monitor::NodeTls;
pub use validity::Validity;
