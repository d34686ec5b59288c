//! A record's key in a structure that serde turns into JSON: `#[serde(with = "json::key")]`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a key: a string, or an object with only $base64"
)]
enum Key {
    Text(String),
    Bytes {
        #[serde(rename = "$base64")]
        base64: String,
    },
}

/// Serializes `key` in the form of [`write_key`](super::write_key).
///
/// # Errors
///
/// The error of `serializer`.
pub fn serialize<S: Serializer>(key: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    let json_key = match str::from_utf8(key) {
        Ok(text) => Key::Text(text.into()),
        Err(_) => Key::Bytes { base64: BASE64_STANDARD.encode(key) },
    };
    json_key.serialize(serializer)
}

/// Deserializes a key that [`serialize`] wrote.
///
/// # Errors
///
/// Fails unless the input is a string, or an object with only a valid `$base64` member.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    match Key::deserialize(deserializer)? {
        Key::Text(text) => Ok(text.into()),
        Key::Bytes { base64 } => {
            BASE64_STANDARD.decode(base64).map_err(|_| de::Error::custom(crate::Invalid::Base64))
        }
    }
}
