//! Fits the host's certificate table into evidence.

use nsgx_abi::snp::certificates::{ASK, Entry, VCEK, VLEK};
use zerocopy::{FromBytes, IntoBytes};

const ENTRY: usize = size_of::<Entry>();

/// The table in `pages` without its padding, in at most `room` bytes; nothing if it has no entry.
/// Where all does not fit, what a verifier is least likely to have comes first.
pub fn compact(pages: &[u8], room: usize) -> Vec<u8> {
    let mut found: Vec<([u8; 16], &[u8])> = pages
        .chunks_exact(ENTRY)
        .map_while(|bytes| Entry::read_from_bytes(bytes).ok().filter(|entry| entry.guid != [0; 16]))
        .filter_map(|entry| {
            Some((entry.guid, pages.get(entry.offset as usize..)?.get(..entry.length as usize)?))
        })
        .collect();
    found.sort_by_key(|(guid, _)| (![VCEK, VLEK].contains(guid), *guid != ASK));
    let mut size = ENTRY;
    found.retain(|(_, data)| {
        let fits = size + ENTRY + data.len() <= room;
        size += if fits { ENTRY + data.len() } else { 0 };
        fits
    });
    if found.is_empty() {
        return Vec::new();
    }

    let mut table = vec![0; (found.len() + 1) * ENTRY];
    for (index, (guid, data)) in found.into_iter().enumerate() {
        let (Ok(offset), Ok(length)) = (table.len().try_into(), data.len().try_into()) else {
            return Vec::new();
        };
        table[index * ENTRY..][..ENTRY].copy_from_slice(Entry { guid, offset, length }.as_bytes());
        table.extend(data);
    }
    table
}

#[cfg(test)]
mod tests {
    use nsgx_abi::snp::certificates::ARK;

    use super::*;

    /// A table whose entries are (GUID, offset, length), over bytes that count up.
    fn pages(entries: &[([u8; 16], u32, u32)]) -> Vec<u8> {
        let mut pages: Vec<u8> = (0..=255).cycle().take(4096).collect();
        pages[..256].fill(0);
        for (&(guid, offset, length), slot) in entries.iter().zip(pages.chunks_mut(ENTRY)) {
            slot.copy_from_slice(Entry { guid, offset, length }.as_bytes());
        }
        pages
    }

    #[test]
    fn the_chips_certificate_is_the_last_to_be_left_out() {
        let pages = pages(&[(ARK, 256, 100), (ASK, 512, 100), (VCEK, 1027, 3)]);
        assert_eq!(compact(&pages, 4096).len(), 4 * ENTRY + 203);
        let entry = Entry { guid: VCEK, offset: 48, length: 3 };
        assert_eq!(compact(&pages, 100), [entry.as_bytes(), &[0; ENTRY], &[3, 4, 5]].concat());
    }

    #[test]
    fn an_empty_or_broken_table_gives_nothing() {
        assert!(compact(&pages(&[]), 4096).is_empty());
        assert!(compact(&pages(&[(VCEK, 4000, 97), (ASK, u32::MAX, 1)]), 4096).is_empty());
    }
}
