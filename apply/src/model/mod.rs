//! Plain value types that every layer uses. They do no I/O and return no store errors.

mod change_position;
mod clock;
mod counts;
mod log_keys;
mod origin;
mod outcome;
mod recent_reads;
mod settings;
mod state;
mod value_reference;
mod version_unit;

pub use change_position::{ChangePosition, ParsePositionError};
pub use clock::{Clock, SystemClock, Time};
pub use counts::{Counts, OutcomeCounters};
pub use log_keys::{RANDOMIZED_ROOT, build_randomized_key, count_log_keys, is_randomized};
pub use origin::{build_local_origin, get_origin_node, is_local_origin};
pub use outcome::{
    Commit, Committed, Outcome, Rejection, RejectionReason, WriteOutcome, WriteOutcomes,
};
pub use recent_reads::RecentReads;
pub use settings::{Durability, Settings};
pub use state::State;
pub use value_reference::{
    MIN_LARGE_VALUE_BYTES, ValueId, ValueReference, do_values_match, get_content, mask_reference,
};
pub use version_unit::{MIN_MICROSECOND_VERSION, Versions};
