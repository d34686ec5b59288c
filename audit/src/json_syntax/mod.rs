//! JSON syntax: the tokenizer, and the canonical form of values. It knows nothing of transactions.

mod canonical;
mod tokenizer;

pub use canonical::{
    CanonicalError, MAX_NESTING, canonicalize, get_only_member, is_canonical_in_format_1,
    is_control_character,
};
pub use tokenizer::{Tokenizer, is_plain_string, unquote};
