use applyonce::{Result, Store};

async fn on_frames(store: &Store, frames: &[Vec<u8>]) -> Result<()> {
    let pending: Vec<_> = frames.chunks(1000).map(|batch| store.submit_batch(batch)).collect();
    for batch in pending {
        batch.await.into_iter().try_for_each(|outcome| outcome.map(drop))?;
    }
    Ok(())
}
