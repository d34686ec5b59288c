//! The five checks of a delegated read, and their order.

use applyonce_fence::Operation;
use applyonce_tests::on_each_engine;

use super::*;

on_each_engine!(
    the_first_failed_check_determines_the_refusal,
    a_token_is_valid_from_nbf_until_just_before_exp,
    a_greater_epoch_is_served_only_under_a_shared_authority,
    scopes_match_whole_segments_and_named_operations,
    an_expired_lease_advances_the_generation_before_the_epoch_is_compared,
    a_node_that_is_not_the_host_names_the_one_that_is,
);

fn the_first_failed_check_determines_the_refusal(engine: Engine) {
    let host = HostFixture::new(engine);
    let epoch = host.acquire_lease().epoch;
    for is_reclaiming in [false, true] {
        if is_reclaiming {
            host.fence.begin_reclaim(SHARD).unwrap();
        }
        for bits in 0..16 {
            let [is_altered, is_expired, is_out_of_scope, is_old] =
                [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let mut claims = host.build_claims(if is_old { Generation(0) } else { epoch });
            if is_expired {
                claims.expires_at = START;
            }
            if is_out_of_scope {
                claims.scope[0].path = "orders/v2".into();
            }
            let mut token = host.key.sign(&claims).unwrap().into_bytes();
            if is_altered {
                // The signature ends the part before the footer.
                let offset = token.iter().rposition(|&byte| byte == b'.').unwrap() - 60;
                token[offset] = if token[offset] == b'A' { b'B' } else { b'A' };
            }
            let checks = [
                (is_altered, Refusal::BadSignature),
                (is_expired, Refusal::Expired),
                (is_out_of_scope, Refusal::OutOfScope),
                (is_reclaiming, Refusal::ReclaimInProgress),
                (is_old, build_violation(0, epoch.0)),
            ];
            let expected = checks.into_iter().find(|(fails, _)| *fails).map(|(_, refusal)| refusal);
            let grant = extract_refusal(host.fence.verify(str::from_utf8(&token).unwrap()));
            assert_eq!(
                grant.and_then(|grant| host.read_record(&grant)).err(),
                expected,
                "{bits:04b}, {is_reclaiming}"
            );
        }
    }
}

fn a_token_is_valid_from_nbf_until_just_before_exp(engine: Engine) {
    let host = HostFixture::new(engine);
    let grant = host.issue_grant(Generation(0));
    let nbf = grant.claims().not_before.0;
    let exp = grant.claims().expires_at.0;
    let cases = [
        (nbf - 1, Err(Refusal::NotYetValid)),
        (nbf, Ok(())),
        (exp - 1, Ok(())),
        (exp, Err(Refusal::Expired)),
    ];
    for (now, expected) in cases {
        host.set_clock(Time(now));
        assert_eq!(host.read_record(&grant), expected);
    }
}

fn a_greater_epoch_is_served_only_under_a_shared_authority(engine: Engine) {
    let host = HostFixture::new(engine);
    host.acquire_lease();
    assert_eq!(host.read_record(&host.issue_grant(Generation(2))), Err(build_violation(2, 1)));

    let host =
        HostFixture::with_shard(engine, Shard::new(SHARD, "orders").shares_epoch_authority());
    host.acquire_lease();
    assert_eq!(host.read_record(&host.issue_grant(Generation(2))), Ok(()));
    assert_eq!(host.read_record(&host.issue_grant(Generation(0))), Err(build_violation(0, 1)));
}

fn scopes_match_whole_segments_and_named_operations(engine: Engine) {
    let host = HostFixture::with_shard(engine, Shard::new("orders/v30", "orders").prefix("k"));
    let read = |path: &str, operation, key: &[u8]| {
        let claims =
            Claims::new("seller", "a", Generation(0), START, HOUR).allow(path, &[operation]);
        extract_refusal(
            host.fence.get(&Access::new(&host.verify_claims(&claims).unwrap(), "orders/v30"), key),
        )
        .map(drop)
    };
    for path in ["orders", "orders/v30"] {
        assert_eq!(read(path, Operation::Get, b"k1"), Ok(()));
        assert_eq!(read(path, Operation::Scan, b"k1"), Err(Refusal::OutOfScope));
        assert_eq!(read(path, Operation::Get, b"other"), Err(Refusal::OutsideShard));
    }
    for path in ["orders/v3", "order", "orders/v30/x", "v30"] {
        assert_eq!(read(path, Operation::Get, b"k1"), Err(Refusal::OutOfScope), "{path}");
    }
}

fn an_expired_lease_advances_the_generation_before_the_epoch_is_compared(engine: Engine) {
    let host = HostFixture::new(engine);
    let lease = host.acquire_lease();
    let grant = host.issue_grant(lease.epoch);
    host.set_clock(Time(lease.expires_at.0 - 1));
    assert_eq!(host.read_record(&grant), Ok(()));
    host.set_clock(lease.expires_at);
    assert_eq!(extract_refusal(host.put_record(&lease, "k")), Err(Refusal::LeaseLost));
    assert_eq!(host.read_record(&grant), Err(build_violation(1, 2)));

    host.set_clock(START);
    assert_eq!(
        host.read_record(&grant),
        Err(build_violation(1, 2)),
        "a clock that goes back must not restore the epoch"
    );
    assert_eq!(extract_refusal(host.put_record(&lease, "k")), Err(Refusal::LeaseLost));
}

fn a_node_that_is_not_the_host_names_the_one_that_is(engine: Engine) {
    let host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").host("b"));
    let not_host = Refusal::NotHost { host: Some("b".into()) };
    assert_eq!(host.read_record(&host.issue_grant(Generation(0))), Err(not_host.clone()));
    assert_eq!(extract_refusal(host.fence.acquire(SHARD, "seller", HOUR)), Err(not_host));
    let error = host.node.write(|tx| tx.delete("orders", "k")).unwrap_err();
    assert!(error.to_string().ends_with("on its host, \"b\""), "{error}");
}
