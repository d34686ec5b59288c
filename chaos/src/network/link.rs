//! The state of a directed link between two nodes.

/// What happens to the traffic from one node to another.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LinkState {
    /// All of it is delivered.
    #[default]
    Open,
    /// Part of it is dropped at random.
    Lossy,
    /// All of it is dropped.
    Blocked,
}
