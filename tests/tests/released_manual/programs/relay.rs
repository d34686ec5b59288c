use applyonce::{Result, Store};

fn relay(from: &Store, to: &Store) -> Result<()> {
    let mut feed = from.read_log();
    loop {
        to.apply(feed.recv()?.transaction)?; // or `recv_async().await`
    }
}
