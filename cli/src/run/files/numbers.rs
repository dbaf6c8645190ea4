//! Inode numbers for the guest. It sees one device, so they must differ across all of the host's.

use std::collections::HashMap;

use super::host::Id;

/// So many low bits stay the host's. The rest stand for the device and the host's high bits.
const KEPT_BITS: u32 = 48;
/// The last prefix is for files that are numbered one by one, once the others have run out.
const LAST_PREFIX: u64 = u64::MAX >> KEPT_BITS;

#[derive(Default)]
pub struct Numbers {
    prefixes: HashMap<(u64, u64), u64>,
    others: HashMap<Id, u64>,
}

impl Numbers {
    pub fn of(&mut self, (device, inode): Id) -> u64 {
        let (range, next) = ((device, inode >> KEPT_BITS), self.prefixes.len() as u64);
        if next < LAST_PREFIX || self.prefixes.contains_key(&range) {
            let prefix = *self.prefixes.entry(range).or_insert(next);
            return prefix << KEPT_BITS | inode & ((1 << KEPT_BITS) - 1);
        }
        let next = self.others.len() as u64;
        LAST_PREFIX << KEPT_BITS | *self.others.entry((device, inode)).or_insert(next)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn different_files_never_share_a_number_and_each_keeps_its_own() {
        let inodes = (0..40_000).flat_map(|high| [high << KEPT_BITS | 2, high << KEPT_BITS | 3]);
        let files: Vec<Id> = inodes.flat_map(|inode| [(1, inode), (2, inode)]).collect();
        let mut numbers = Numbers::default();
        let given: Vec<_> = files.iter().map(|file| numbers.of(*file)).collect();
        assert_eq!(given.iter().collect::<HashSet<_>>().len(), files.len());
        assert!(files.iter().map(|file| numbers.of(*file)).eq(given));
    }
}
