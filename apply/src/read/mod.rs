//! Reading: records and hook rows through a view, transactions through a feed.

mod commits;
mod digest;
mod driver;
mod feed;
mod indexes;
mod log;
mod log_reader;
mod logged;
mod projection;
mod view;

pub use commits::CommitWatcher;
pub use digest::{Difference, Digest, KeyHash};
pub use driver::{FeedDriver, FeedReader};
pub use feed::Feed;
pub use log::{
    find_logged, open_feed_at, open_missing_feed, open_rejected_feed, open_retained_feed,
};
pub use log_reader::Selection;
pub use logged::Logged;
pub use projection::Projector;
pub use view::View;
