//! Token verification, and the keyring.

use applyonce::Markers;
use applyonce_fence::Operation;
use applyonce_tests::create_temp_directory;
use pasetors::version4::PublicToken;

use super::*;

#[test]
fn no_altered_token_verifies() {
    let host = HostFixture::new(Engine::Lmdb);
    let token = host.key.sign(&host.build_claims(Generation(0))).unwrap();
    assert!(token.starts_with("v4.public."));
    for offset in 0..token.len() {
        let mut altered = token.clone().into_bytes();
        altered[offset] = if altered[offset] == b'Q' { b'g' } else { b'Q' };
        assert!(
            extract_refusal(host.fence.verify(str::from_utf8(&altered).unwrap())).is_err(),
            "byte {offset}"
        );
        assert!(
            extract_refusal(host.fence.verify(&token[..offset])).is_err(),
            "truncated at {offset}"
        );
    }
    assert_eq!(
        extract_refusal(host.fence.verify(&"v4.public.A".repeat(1000))).err(),
        Some(Refusal::MalformedToken)
    );
}

#[test]
fn a_key_is_valid_only_for_its_issuer_and_a_token_only_for_its_audience() {
    let host = HostFixture::new(Engine::Lmdb);
    let claims = host.build_claims(Generation(0));
    let other = SigningKey::generate().unwrap();
    let verify = |key: &SigningKey, claims| {
        extract_refusal(host.fence.verify(&key.sign(claims).unwrap())).err()
    };
    assert_eq!(verify(&other, &claims), Some(Refusal::UnknownKey));
    host.fence.keyring().trust("carrier", &other.public_key(), &["orders"]).unwrap();
    assert_eq!(verify(&other, &claims), Some(Refusal::UnknownKey));

    let mut other_audience = claims.clone();
    other_audience.audience = "b".into();
    assert_eq!(verify(&host.key, &other_audience), Some(Refusal::WrongAudience));
    let foreign_grant = HostFixture::new(Engine::Lmdb).issue_grant(Generation(0));
    assert_eq!(host.read_record(&foreign_grant), Err(Refusal::WrongAudience));
}

#[test]
fn key_rotation_and_revoked_permissions_apply_to_verified_grants() {
    let mut host = HostFixture::new(Engine::Lmdb);
    let claims = host.build_claims(Generation(0));
    let new_key = SigningKey::generate().unwrap();
    let keyring = host.fence.keyring();
    keyring.trust("seller", &new_key.public_key(), &["orders"]).unwrap();
    let new_token = new_key.sign(&claims).unwrap();
    let old = host.verify_claims(&claims).unwrap();
    let new = host.fence.verify(&new_token).unwrap();
    assert_eq!((host.read_record(&old), host.read_record(&new)), (Ok(()), Ok(())));

    keyring.retire("seller", &host.key.public_key().id()).unwrap();
    assert_eq!(
        (host.read_record(&old), host.read_record(&new)),
        (Err(Refusal::RetiredKey), Ok(()))
    );
    assert!(keyring.trust("seller", &host.key.public_key(), &["orders"]).is_err());
    keyring.trust("seller", &new_key.public_key(), &["orders/v30"]).unwrap();
    assert_eq!(host.read_record(&new), Err(Refusal::IssuerMayNotGrant));

    host.crash();
    assert_eq!(extract_refusal(host.verify_claims(&claims)).err(), Some(Refusal::RetiredKey));
    assert_eq!(
        host.read_record(&host.fence.verify(&new_token).unwrap()),
        Err(Refusal::IssuerMayNotGrant)
    );
}

#[test]
fn a_cached_authorization_covers_no_other_shard_operation_or_time() {
    let mut host = HostFixture::new(Engine::Lmdb);
    let fence = Fence::builder(&host.node).shard(Shard::new(SHARD, "orders"));
    host.fence = fence.shard(Shard::new("orders/v30", "other")).open().unwrap();
    let claims = Claims::new("seller", "a", Generation(0), START, HOUR);
    let grant = host.verify_claims(&claims.allow(SHARD, &[Operation::Get])).unwrap();
    let build_access = |shard| Access::new(&grant, shard);

    host.read_record(&grant).unwrap();
    assert_eq!(
        extract_refusal(host.fence.get(&build_access("orders/v30"), b"k")).err(),
        Some(Refusal::OutOfScope)
    );
    assert_eq!(
        extract_refusal(host.fence.scan(&build_access(SHARD), b"", None)).err(),
        Some(Refusal::OutOfScope)
    );
    for (time, refused) in
        [(Time(START.0 - 1), Refusal::NotYetValid), (grant.claims().expires_at, Refusal::Expired)]
    {
        host.set_clock(START);
        host.read_record(&grant).unwrap();
        host.set_clock(time);
        assert_eq!(host.read_record(&grant), Err(refused));
    }
}

#[test]
fn a_restore_does_not_reenable_a_key_retired_after_the_backup() {
    let host = HostFixture::new(Engine::Lmdb);
    let mut backup = Vec::new();
    host.node.backup("nightly", &mut backup).unwrap();
    host.fence.keyring().retire("seller", &host.key.public_key().id()).unwrap();

    let directory = create_temp_directory();
    let store = Engine::Lmdb.builder(directory.path()).restore(&*backup, Markers::Waived).unwrap();
    let verify = |key: &SigningKey| {
        let token = key.sign(&host.build_claims(Generation(0))).unwrap();
        extract_refusal(Fence::builder(&store).open().unwrap().verify(&token)).err()
    };
    assert_eq!(verify(&host.key), Some(Refusal::UnknownKey));

    let fence = Fence::builder(&store).open().unwrap();
    let new_key = SigningKey::generate().unwrap();
    fence.keyring().trust("seller", &new_key.public_key(), &["orders"]).unwrap();
    assert_eq!((verify(&host.key), verify(&new_key)), (Some(Refusal::UnknownKey), None));

    fence.keyring().retire("seller", &host.key.public_key().id()).unwrap();
    assert_eq!(verify(&host.key), Some(Refusal::RetiredKey));
    assert!(fence.keyring().trust("seller", &host.key.public_key(), &["orders"]).is_err());
}

#[test]
fn keys_round_trip_as_text_and_errors_do_not_quote_them() {
    let key = SigningKey::generate().unwrap();
    assert_eq!(key.expose().parse::<SigningKey>().unwrap().public_key(), key.public_key());
    assert_eq!(
        key.public_key().to_string().parse::<applyonce_fence::PublicKey>().unwrap(),
        key.public_key()
    );
    let error = key.expose().parse::<applyonce_fence::PublicKey>().unwrap_err();
    assert_eq!(error.to_string(), "not a public key: expected the form k4.public.…");
}

#[test]
fn a_token_time_may_have_any_rfc_3339_offset() {
    let parse_time = |text: &str| serde_json::from_value::<Time>(text.into()).ok();
    for text in
        ["2027-01-15T08:00:00Z", "2027-01-15T10:00:00+02:00", "2027-01-14T22:30:00.000-09:30"]
    {
        assert_eq!(parse_time(text), Some(START), "{text}");
    }
    for text in ["2027-01-15T08:00:00", "2027-01-15T08:00:00+25:00", "2027-02-30T08:00:00Z", ""] {
        assert_eq!(parse_time(text), None, "{text}");
    }
    assert_eq!(parse_time("1970-01-01T00:00:00+02:00"), Some(Time(0)));
    assert!(parse_time("9999-12-31T23:59:59-23:59") > Some(START));
    assert_eq!(Time(START.0 + 7999).to_string(), "2027-01-15T08:00:00.007Z");
    assert_eq!(Time(u64::MAX).to_string(), "9999-12-31T23:59:59.999Z");

    // As another PASETO library would issue it.
    let host = HostFixture::new(Engine::Lmdb);
    let mut claims = serde_json::json!(host.build_claims(Generation(0)));
    claims["nbf"] = "2027-01-15T10:00:00+02:00".into();
    claims["exp"] = "2027-01-15T11:00:00+02:00".into();
    let footer = serde_json::json!({ "kid": host.key.public_key().id() }).to_string();
    let secret = host.key.expose().as_str().try_into().unwrap();
    let payload = claims.to_string();
    let token = PublicToken::sign(&secret, payload.as_bytes(), Some(footer.as_bytes()), None);
    let grant = host.fence.verify(&token.unwrap()).unwrap();
    assert_eq!(host.read_record(&grant), Ok(()));
    host.set_clock(Time(START.0 + HOUR.as_micros() as u64));
    assert_eq!(host.read_record(&grant), Err(Refusal::Expired));
}
