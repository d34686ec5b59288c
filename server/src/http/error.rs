//! Error responses, and the status and code of each error. No message contains a payload or token.

use std::fmt::Display;

use applyonce_fence::Refusal;
use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use hyper::header::WWW_AUTHENTICATE;
use serde::Serialize;
use serde_json::{Value, json};

use super::response;

pub const LEASE_REQUIRED: &str = "lease_required";

pub type Result<T = Response> = std::result::Result<T, ApiError>;

#[derive(Clone, Serialize)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// Machine-readable, and stable across releases.
    pub code: &'static str,
    /// Human-readable.
    pub error: String,
    retryable: bool,
    /// A JSON object whose members are added to the response body.
    #[serde(flatten)]
    pub details: Option<Value>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        let retryable =
            matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::REQUEST_TIMEOUT);
        Self { status, code, error: message.to_string(), retryable, details: None }
    }

    pub fn with_details(self, details: Value) -> Self {
        Self { details: Some(details), ..self }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    pub fn unavailable(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub fn precondition_failed() -> Self {
        let message =
            "this node's record does not satisfy If-Match or If-None-Match; read it again";
        Self::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", message)
    }

    /// For a write to the fenced `shard` without its lease.
    pub fn lease_required(shard: &str, host: Option<&str>) -> Self {
        let cause = applyonce::Error::Fenced { shard: shard.into(), host: host.map(Into::into) };
        Self::new(StatusCode::CONFLICT, LEASE_REQUIRED, cause)
            .with_details(json!({ "shard": shard, "host": host, "fresh_token_helps": false }))
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(error = self.error, "a request failed");
        }
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (challenge, response::json(self.status, &self)).into_response()
    }
}

impl From<applyonce::Invalid> for ApiError {
    fn from(cause: applyonce::Invalid) -> Self {
        Self::invalid(cause)
    }
}

impl From<applyonce::JsonError> for ApiError {
    fn from(cause: applyonce::JsonError) -> Self {
        Self::invalid(cause)
    }
}

impl From<applyonce::Error> for ApiError {
    fn from(cause: applyonce::Error) -> Self {
        use applyonce::Error::*;
        match cause {
            Invalid(cause) => cause.into(),
            Changed => Self::precondition_failed(),
            NeedsSnapshot { first } => Self::new(StatusCode::GONE, "needs_snapshot", cause)
                .with_details(json!({ "first": first })),
            ChangesUnavailable { .. } => Self::new(StatusCode::GONE, "needs_snapshot", cause),
            NotCaptured(_) => Self::new(StatusCode::CONFLICT, "not_captured", cause),
            LastCopy { .. } => Self::new(StatusCode::CONFLICT, "last_copy", cause),
            NotANumber { .. } => Self::new(StatusCode::CONFLICT, "not_a_number", cause),
            MergeRefused { .. } => Self::new(StatusCode::CONFLICT, "merge_refused", cause),
            NoMergeFunction(_) => Self::new(StatusCode::CONFLICT, "no_merge_function", cause),
            ExpiryWithoutClock => Self::invalid(cause),
            TableMismatch { .. } | MissingMergeFunction { .. } => {
                Self::new(StatusCode::CONFLICT, "refused", cause)
            }
            UniqueViolation { ref index, .. } => {
                let details = json!({ "index": index });
                Self::new(StatusCode::CONFLICT, "unique_violation", cause).with_details(details)
            }
            UnknownIndex(_) => Self::new(StatusCode::NOT_FOUND, "unknown_index", cause),
            IndexNotReady(_) => Self::unavailable("index_not_ready", cause),
            InvalidIndex { .. } => Self::invalid(cause),
            OutcomeUnknown { .. } => Self::unavailable("outcome_unknown", cause),
            UnsharedBelowHorizon { .. } | MissingHook { .. } | Hook { is_veto: true, .. } => {
                Self::new(StatusCode::CONFLICT, "refused", cause)
            }
            Fenced { shard, host } => Self::lease_required(&shard, host.as_deref()),
            Aborted(ref reason) => match reason.downcast_ref::<applyonce_fence::Error>() {
                Some(fence_error) => fence_error.clone().into(),
                None => Self::internal(cause),
            },
            Closed => Self::unavailable("unavailable", cause),
            _ if cause.is_retryable() => Self::unavailable("unavailable", cause),
            _ => Self::internal(cause),
        }
    }
}

impl From<applyonce_mesh::Error> for ApiError {
    fn from(cause: applyonce_mesh::Error) -> Self {
        use applyonce_mesh::Error::*;
        match cause {
            Store(cause) => cause.into(),
            Barrier => Self::unavailable("being_forgotten", cause),
            NotReady => Self::unavailable("starting", cause),
            ClockSkew { .. } => Self::unavailable("clock_skew", cause),
            Unverified(_) => Self::unavailable("erasure_unverified", cause),
            Removed(_) => Self::new(StatusCode::GONE, "removed", cause),
            NotAMember(_) => Self::new(StatusCode::NOT_FOUND, "not_a_member", cause),
            NoResident => Self::new(StatusCode::CONFLICT, "no_resident", cause),
            OnlyCopy { ref member, record_count } => {
                let details = json!({ "member": member, "record_count": record_count });
                Self::new(StatusCode::CONFLICT, "only_copy", cause).with_details(details)
            }
            BodyUnavailable { ref residents } => {
                let details = json!({ "residency": residents });
                Self::unavailable("body_unavailable", cause).with_details(details)
            }
            BadName(_) => Self::invalid(cause),
            Refused(_) => Self::new(StatusCode::CONFLICT, "refused", cause),
            _ if cause.is_retryable() => Self::unavailable("unavailable", cause),
            _ => Self::internal(cause),
        }
    }
}

impl From<applyonce_fence::Error> for ApiError {
    fn from(cause: applyonce_fence::Error) -> Self {
        use applyonce_fence::Error;
        match cause {
            Error::Refused(refusal) => convert_fence_refusal(&refusal),
            Error::Store(cause) => cause.into(),
            Error::Invalid(message) => Self::invalid(message),
            Error::Witness(_) => Self::unavailable("witness_unavailable", cause),
            _ => Self::internal(cause),
        }
    }
}

fn convert_fence_refusal(refusal: &Refusal) -> ApiError {
    use Refusal::*;
    let status = match refusal {
        MalformedToken | UnknownKey | BadSignature | RetiredKey | WrongAudience | NotYetValid
        | Expired => StatusCode::UNAUTHORIZED,
        OutOfScope | IssuerMayNotGrant | OutsideShard => StatusCode::FORBIDDEN,
        UnknownShard => StatusCode::NOT_FOUND,
        NotHost { host: Some(_) } => StatusCode::MISDIRECTED_REQUEST,
        NotHost { host: None } | ClosedAfterRestore | ReclaimInProgress => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => StatusCode::CONFLICT,
    };
    let mut details = match refusal {
        NotHost { host } => json!({ "host": host }),
        EpochFenceViolation { epoch, generation } => {
            json!({ "epoch": epoch, "generation": generation })
        }
        LeaseHeld { holder } => json!({ "holder": holder }),
        _ => json!({}),
    };
    details["fresh_token_helps"] = refusal.fresh_token_helps().into();
    ApiError::new(status, refusal.code(), refusal).with_details(details)
}
