//! Newtypes for the numbers and names that identify and order transactions.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])+ $name:ident) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl $name {
            /// The number after this one.
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// An origin's number for one of its transactions: 1 or more, and possibly sparse.
    LogKey
}

number! {
    /// The sequence that orders writes, assigned by their origin. It need not be unique.
    Version
}

number! {
    /// The number of an entry in one store's log, from 1. It is meaningless in another store. The
    /// positions of transactions have gaps, where the store logged local entries.
    Position
}

/// The name of the source that created a transaction. Relaying never changes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin(Box<str>);

impl From<&str> for Origin {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl Deref for Origin {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Origin {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The unique identifier of a transaction. Duplicate detection uses nothing else.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The source that created the transaction.
    pub origin: Origin,
    /// The origin's number for it.
    pub log_key: LogKey,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "log key {} of origin {:?}", self.log_key, &*self.origin)
    }
}
