//! Fingerprints of transactions: POLYVAL (RFC 8452) under a random key, truncated to 96 bits.
//!
//! POLYVAL is a universal hash. For any two different inputs of `n` 16-byte blocks that were chosen
//! without the key, the probability of a match is at most `n / 2^96`. That requires that neither the
//! key nor a fingerprint ever leaves the index.

use std::io;

use polyval::Polyval;
use polyval::universal_hash::UniversalHash;

pub(crate) type Fingerprint = [u8; 12];
pub(crate) type FingerprintKey = [u8; 16];

/// POLYVAL multiplies four blocks in parallel, and any fewer one by one.
const CHUNK_BYTES: usize = 64;

#[derive(Clone)]
pub(crate) struct Fingerprinter {
    pub key: FingerprintKey,
    initial_state: Polyval,
}

impl Fingerprinter {
    pub fn new(key: FingerprintKey) -> Self {
        Self { key, initial_state: Polyval::new(&key.into()) }
    }

    pub fn with_random_key() -> io::Result<Self> {
        let mut key = FingerprintKey::default();
        getrandom::fill(&mut key)?;
        Ok(Self::new(key))
    }

    /// Hashes `bytes`, zeros, and the `le64` length, which ends a chunk.
    #[inline]
    pub fn compute(&self, bytes: &[u8]) -> Fingerprint {
        let (chunks, remainder) = bytes.as_chunks::<CHUNK_BYTES>();
        let length = (bytes.len() as u64).to_le_bytes();
        let mut buffer = [0; 2 * CHUNK_BYTES];
        let padded = &mut buffer[..(remainder.len() + length.len()).next_multiple_of(CHUNK_BYTES)];
        let length_offset = padded.len() - length.len();
        padded[..remainder.len()].copy_from_slice(remainder);
        padded[length_offset..].copy_from_slice(&length);

        let mut state = self.initial_state.clone();
        state.update_padded(chunks.as_flattened());
        state.update_padded(padded);
        let tag = state.finalize();
        std::array::from_fn(|index| tag[index])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_fingerprint_depends_on_the_key_the_length_and_every_byte() {
        let mut fingerprints = HashSet::new();
        for fingerprinter in [(); 2].map(|()| Fingerprinter::with_random_key().unwrap()) {
            for length in 1..140 {
                let mut bytes = vec![0; length];
                assert!(fingerprints.insert(fingerprinter.compute(&bytes)));
                for index in 0..length {
                    bytes[index] = 1;
                    assert!(fingerprints.insert(fingerprinter.compute(&bytes)));
                }
            }
        }
    }
}
