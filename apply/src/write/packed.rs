//! Copies of encoded transactions, in one allocation.

/// A list of encoded transactions.
#[derive(Default)]
pub struct PackedTransactions {
    bytes: Vec<u8>,
    /// The offset in `bytes` at which each transaction ends.
    end_offsets: Vec<usize>,
}

impl PackedTransactions {
    pub fn extend(&mut self, transactions: &[impl AsRef<[u8]>]) {
        self.bytes.reserve(transactions.iter().map(|encoded| encoded.as_ref().len()).sum());
        self.end_offsets.reserve(transactions.len());
        for encoded in transactions {
            self.bytes.extend_from_slice(encoded.as_ref());
            self.end_offsets.push(self.bytes.len());
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let start_offsets = std::iter::once(&0).chain(&self.end_offsets);
        start_offsets.zip(&self.end_offsets).map(|(&start, &end)| &self.bytes[start..end])
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.end_offsets.clear();
    }
}
