//! Capability tokens: PASETO v4.public, with the key's id in the footer.

use std::fmt;
use std::str::FromStr;

use pasetors::Public;
use pasetors::keys::{AsymmetricKeyPair, AsymmetricPublicKey, AsymmetricSecretKey, Generate};
use pasetors::paserk::{FormatAsPaserk, Id};
use pasetors::token::UntrustedToken;
use pasetors::version4::{PublicToken, V4};
use serde::{Deserialize, Serialize};

use crate::path::validate_path;
use crate::{Claims, Error, Refusal, Result};

const MAX_TOKEN_BYTES: usize = 8 << 10;

#[derive(Serialize, Deserialize)]
struct Footer {
    kid: String,
}

/// An issuer's private key. As text it is a PASERK, `k4.secret.…`.
pub struct SigningKey {
    secret: AsymmetricSecretKey<V4>,
    public: PublicKey,
}

impl SigningKey {
    /// Generates a random key.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the system's random number generator fails.
    pub fn generate() -> Result<Self> {
        let pair = AsymmetricKeyPair::<V4>::generate()
            .map_err(|_| Error::Invalid("the random number generator failed".into()))?;
        Ok(Self { secret: pair.secret, public: PublicKey(pair.public) })
    }

    /// Returns the key that verifies this key's tokens.
    pub fn public_key(&self) -> PublicKey {
        self.public.clone()
    }

    /// Returns the secret as text. The type has no `Display`, so that it is not printed by
    /// accident.
    pub fn expose(&self) -> String {
        format_paserk(&self.secret)
    }

    /// Returns a token with `claims` as its payload.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a scope's path is invalid, or the token would exceed 8 KiB.
    pub fn sign(&self, claims: &Claims) -> Result<String> {
        for scope in &claims.scope {
            validate_path(&scope.path)?;
        }
        let payload = serde_json::json!(claims).to_string();
        let footer = serde_json::json!(Footer { kid: self.public.id() }).to_string();
        match PublicToken::sign(&self.secret, payload.as_bytes(), Some(footer.as_bytes()), None) {
            Ok(token) if token.len() <= MAX_TOKEN_BYTES => Ok(token),
            _ => Err(Error::Invalid("the claims do not fit into a token of 8 KiB".into())),
        }
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SigningKey").field("id", &self.public.id()).finish_non_exhaustive()
    }
}

impl FromStr for SigningKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let build_error =
            |_| Error::Invalid("not a signing key: expected the form k4.secret.…".into());
        let secret = AsymmetricSecretKey::<V4>::try_from(text).map_err(build_error)?;
        let public = PublicKey((&secret).try_into().map_err(build_error)?);
        Ok(Self { secret, public })
    }
}

/// An issuer's public key. As text it is a PASERK, `k4.public.…`.
#[derive(Clone, Debug, PartialEq)]
pub struct PublicKey(AsymmetricPublicKey<V4>);

impl PublicKey {
    /// Returns the id that a token's footer contains, `k4.pid.…`.
    pub fn id(&self) -> String {
        format_paserk(&Id::from(&self.0))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        FormatAsPaserk::fmt(&self.0, f)
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let build_error =
            |_| Error::Invalid("not a public key: expected the form k4.public.…".into());
        text.try_into().map(Self).map_err(build_error)
    }
}

fn format_paserk(key: &impl FormatAsPaserk) -> String {
    fmt::from_fn(|f| key.fmt(f)).to_string()
}

/// A token whose signature has not been checked. Its claims may only be used to look up the key.
pub(crate) struct UnverifiedToken {
    token: UntrustedToken<Public, V4>,
    pub claims: Claims,
    pub key_id: String,
}

impl UnverifiedToken {
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > MAX_TOKEN_BYTES {
            return None;
        }
        let token = UntrustedToken::try_from(text).ok()?;
        let claims = serde_json::from_slice(token.untrusted_payload()).ok()?;
        let Footer { kid } = serde_json::from_slice(token.untrusted_footer()).ok()?;
        Some(Self { token, claims, key_id: kid })
    }

    pub fn verify(self, key: &PublicKey) -> Result<Claims> {
        PublicToken::verify(&key.0, &self.token, None, None).map_err(|_| Refusal::BadSignature)?;
        Ok(self.claims)
    }
}

impl Claims {
    /// Returns the claims of `token` and the id of its key, for display. It does not check the
    /// signature.
    ///
    /// # Errors
    /// [`Refusal::MalformedToken`] if `token` cannot be parsed.
    pub fn unverified(token: &str) -> Result<(Self, String)> {
        let token = UnverifiedToken::parse(token).ok_or(Refusal::MalformedToken)?;
        Ok((token.claims, token.key_id))
    }
}
