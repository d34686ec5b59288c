//! The replicated commands. This is the only part of the example that is specific to applyonce.

use std::fmt;

use applyonce::{Draft, Record, fields};
use applyonce_raft::{Answer, Command};
use serde::{Deserialize, Serialize};

pub const TABLE: &str = "values";

openraft::declare_raft_types!(pub Types: D = Request, R = Answer<Reply>, Node = openraft::EmptyNode);

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Sets `key` to `new` if its value is `expected`. `None` means that the key is absent.
    Swap {
        key: String,
        expected: Option<String>,
        new: String,
    },
    Forget {
        key: String,
        requestor: String,
    },
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    #[default]
    Done,
    /// The key has this value, which is not the expected one.
    Found(Option<String>),
}

impl Request {
    pub fn swap(key: &str, expected: Option<&str>, new: &str) -> Self {
        Self::Swap { key: key.into(), expected: expected.map(Into::into), new: new.into() }
    }

    pub fn forget(key: &str, requestor: &str) -> Self {
        Self::Forget { key: key.into(), requestor: requestor.into() }
    }
}

impl Command for Request {
    type Output = Reply;

    fn apply(self, draft: &mut Draft) -> applyonce::Result<Reply> {
        match self {
            Self::Swap { key, expected, new } => {
                let actual = read_value(&draft.get(TABLE, &key)?);
                if actual != expected {
                    return Ok(Reply::Found(actual));
                }
                draft.put(TABLE, key, fields! { "value": new })?;
            }
            Self::Forget { key, requestor } => {
                draft.forget(TABLE, key, &requestor, "gdpr_art17")?
            }
        }
        Ok(Reply::Done)
    }
}

pub fn read_value(record: &Record) -> Option<String> {
    Some(record.field("value")?.as_str()?.into_owned())
}

/// openraft traces its entries, so neither `Display` nor `Debug` shows a value.
impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Swap { key, .. } => write!(formatter, "swap {key:?}"),
            Self::Forget { key, .. } => write!(formatter, "forget {key:?}"),
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
