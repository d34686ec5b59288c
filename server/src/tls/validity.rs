//! When certificates expire, and when they are due for renewal.

use std::time::{Duration, SystemTime};

use applyonce::Time;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, BERReader, BERReaderSeq, Tag};

pub const DAY: Duration = Duration::from_hours(24);
const MAX_RENEWAL_WINDOW: Duration = DAY.saturating_mul(180);

/// A certificate's validity period.
#[derive(Clone, Copy, Debug)]
pub struct Validity {
    not_before: Time,
    /// When it expires.
    pub not_after: Time,
}

impl Validity {
    /// Returns the period that ends first among the parsable certificates in `pem`.
    pub fn find_earliest(pem: &[u8]) -> Option<Self> {
        let certificates = CertificateDer::pem_slice_iter(pem).flatten();
        let periods = certificates.flat_map(|der| yasna::parse_der(&der, read_certificate));
        periods.min_by_key(|validity| validity.not_after)
    }

    /// Whether `now` is in the last 180 days of the period, or the last third of a shorter one.
    pub fn is_due(self, now: Time) -> bool {
        let lifetime = Duration::from_micros(self.not_after.0.saturating_sub(self.not_before.0));
        let remaining = Duration::from_micros(self.not_after.0.saturating_sub(now.0));
        remaining <= MAX_RENEWAL_WINDOW.min(lifetime / 3)
    }

    /// Returns the days from `now` to the expiry, which are negative after it.
    pub fn count_days_left(self, now: Time) -> f64 {
        (self.not_after.0 as f64 - now.0 as f64) / DAY.as_micros() as f64
    }
}

/// RFC 5280, section 4.1.
fn read_certificate(reader: BERReader) -> ASN1Result<Validity> {
    reader.read_sequence(|certificate| {
        let validity = certificate.next().read_sequence(|fields| {
            fields.read_optional(|version| {
                version.read_tagged(Tag::context(0), |tag| tag.read_u8())
            })?;
            for _skipped in ["serialNumber", "signature", "issuer"] {
                fields.next().read_der()?;
            }
            let validity = fields.next().read_sequence(|times| {
                let not_before = read_time(times.next())?;
                let not_after = read_time(times.next())?;
                Ok(Validity { not_before, not_after })
            })?;
            skip_remaining(fields)?;
            Ok(validity)
        })?;
        skip_remaining(certificate)?;
        Ok(validity)
    })
}

fn read_time(reader: BERReader) -> ASN1Result<Time> {
    let time = if reader.lookahead_tag()? == TAG_UTCTIME {
        *reader.read_utctime()?.datetime()
    } else {
        *reader.read_generalized_time()?.datetime()
    };
    Ok(SystemTime::from(time).into())
}

fn skip_remaining(sequence: &mut BERReaderSeq) -> ASN1Result<()> {
    while sequence.read_optional(|element| element.read_der())?.is_some() {}
    Ok(())
}
