//! Log segments with their indexes, snapshots, backups and marker lists. Most checksums are
//! recomputed first, so that the fuzzer gets past them.
#![no_main]

use std::fs;

use applyonce::{InstallMode, Markers, Store};
use applyonce_fuzz::{
    exercise_store, generate_transactions, join_chunks, open_sample_store, set_small_sizes,
    split_chunks, write_seeds,
};
use applyonce_tests::{create_temp_directory, index};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const HEADER_BYTES: usize = 28;

libfuzzer_sys::fuzz_target!(init: write_corpus(), |input: &[u8]| {
    let Some((mode, input)) = input.split_first() else { return };
    let directory = create_temp_directory();
    let builder = index::install(set_small_sizes(Store::builder(&directory)));
    let opened = match mode % 4 {
        0 => {
            drop(set_small_sizes(Store::builder(&directory)).open().unwrap());
            let mut files = split_chunks(input).map(<[u8]>::to_vec);
            while let Some(mut segment) = files.next() {
                let mut index = files.next().unwrap_or_default();
                let first = segment.get(12).copied().unwrap_or(1);
                let path = directory.path().join(format!("log/{first:020}.log"));
                fix_segment_checksums(&mut segment, &mut index, mode / 4 % 32);
                if read_u32(&segment, 8) == Some(2) && segment.len() >= HEADER_BYTES {
                    segment.splice(HEADER_BYTES..HEADER_BYTES, vec![0; FORMAT_2_FRAMES_OFFSET - HEADER_BYTES]);
                }
                fs::write(&path, segment).unwrap();
                if !index.is_empty() {
                    fs::write(path.with_extension("index"), index).unwrap();
                }
            }
            _ = builder.clone().plan_repair(|_| {}).map(|repair| match repair.plan() {
                // Filling a long gap is slow, and finds nothing.
                plan if plan.losses.iter().any(|loss| loss.positions.end.0 > 10_000) => Ok(()),
                _ if mode & 0x80 == 0 => repair.apply(),
                _ => Ok(()),
            });
            builder.open()
        }
        1 => {
            let mut streams = split_chunks(input).map(fix_stream_checksums);
            let backup = streams.next().unwrap_or_default();
let markers = streams.next();
            match markers {
                Some(markers) => builder.restore(&*backup, Markers::From(&mut &*markers)),
                None => builder.restore(&*backup, Markers::Waived),
            }
        }
        other => {
            let mode = if other == 2 { InstallMode::Merge } else { InstallMode::Replace };
            let store = builder.open().unwrap();
            store.apply_batch(&generate_transactions(1));
            store.install(&*fix_stream_checksums(input), mode).map(|()| store)
        }
    };
    match opened {
        Ok(store) => {
            _ = store.verify();
            exercise_store(&store);
        }
        Err(error) => _ = error.to_string(),
    }
});

/// Inputs omit the padding and the slots before this offset, which are far larger than the frames.
const FORMAT_2_FRAMES_OFFSET: usize = 20480;

fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Sets the last four bytes to the checksum of the others.
fn fix_checksum(bytes: &mut [u8], salt: u32) -> Option<()> {
    let (checked, checksum) = bytes.split_last_chunk_mut()?;
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(checked);
    *checksum = hasher.finalize().to_le_bytes();
    Some(())
}

/// If bit `n` of `skip_mask` is set, frame `n` keeps its checksums.
fn fix_segment_checksums(segment: &mut [u8], index: &mut [u8], mut skip_mask: u8) -> Option<()> {
    fix_checksum(segment.get_mut(..HEADER_BYTES)?, 0);
    let salt = read_u32(segment, 20)?;
    let mut offset = HEADER_BYTES;
    let directory = read_u32(index, 0).and_then(|length| index.get_mut(4..4 + length as usize));
    directory.and_then(|directory| fix_checksum(directory, salt));
    loop {
        let end = offset + HEADER_BYTES + read_u32(segment, offset + 12)? as usize;
        if skip_mask & 1 == 0 {
            let checksum =
                crc32fast::hash(segment.get(offset + HEADER_BYTES..end).unwrap_or_default());
            let header = segment.get_mut(offset..offset + HEADER_BYTES)?;
            header[20..24].copy_from_slice(&checksum.to_le_bytes());
            fix_checksum(header, salt);
        }
        (offset, skip_mask) = (end, skip_mask >> 1);
    }
}

fn fix_stream_checksums(stream: &[u8]) -> Vec<u8> {
    let mut stream = stream.to_vec();
    let mut offset = 12;
    let mut hash = 0;
    while let Some(length) = read_u32(&stream, offset).filter(|_| offset + 8 <= stream.len()) {
        stream[offset + 4..offset + 8].copy_from_slice(&(!length).to_le_bytes());
        let end = offset + 8 + length as usize;
        let Some(block) = stream.get_mut(offset + 8..end + 8) else { break };
        let (items, stored) = block.split_at_mut(length as usize);
        hash = xxh3_64_with_seed(items, hash);
        stored.copy_from_slice(&hash.to_le_bytes());
        offset = end + 8;
    }
    stream
}

fn write_corpus() {
    let inputs = (0..6).flat_map(|seed| {
        let node = open_sample_store(seed);
        node.write(|draft| draft.forget("t", "gone", "request", "basis")).unwrap();
        let mut snapshot = Vec::new();
        let mut backup = Vec::new();
        let mut markers = Vec::new();
        node.snapshot("snapshot", &mut snapshot).unwrap();
        node.backup("backup", &mut backup).unwrap();
        node.export_markers(&mut markers).unwrap();
        let log = node.log_files("log").into_iter().flat_map(|path| {
            let mut segment = fs::read(&path).unwrap();
            if read_u32(&segment, 8) == Some(2) {
                segment.drain(HEADER_BYTES..FORMAT_2_FRAMES_OFFSET);
            }
            [segment, fs::read(path.with_extension("index")).unwrap_or_default()]
        });
        [(0, join_chunks(log)), (1, join_chunks([backup, markers])), (2 + seed as u8 % 2, snapshot)]
    });
    write_seeds("files", inputs.map(|(mode, input)| [vec![mode], input].concat()));
}
