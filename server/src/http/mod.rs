//! A node's HTTP interface. `server` handles connections, and `routes` has the handlers.

mod app;
mod auth;
mod body;
mod budget;
mod conditions;
mod error;
mod grants;
mod health;
mod idempotency;
mod lease;
mod long_poll;
mod metrics;
mod page;
mod response;
mod routes;
mod server;
mod stream;
mod target;
mod task;
mod write_request;
mod write_timeout;

pub use app::App;
pub use idempotency::TABLE as IDEMPOTENCY_TABLE;
pub use metrics::install_recorder;
pub use server::Server;
