//! The report of a campaign, as JSON, plain text or HTML.

mod escape;
mod html;
mod summary;
mod text;
mod timeline;

pub use self::summary::Report;
