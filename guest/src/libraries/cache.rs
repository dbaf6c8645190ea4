//! The cache of glibc's dynamic loader.

use std::cmp::Ordering;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const CACHE: &str = "/etc/ld.so.cache";
const MAGIC: [u8; 20] = *b"glibc-ld.so.cache1.1";
pub const X86_64_LIBRARY: u32 = 0x303;

/// The cache is this, the entries, and their strings. Offsets count from here.
#[repr(C)]
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
struct Header {
    magic: [u8; 20],
    count: U32,
    strings_size: U32,
    flags: U32,
    extensions: U32,
    unused: [u8; 12],
}

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Entry {
    flags: U32,
    name: U32,
    path: U32,
    unused: U32,
    hwcap: U64,
}

#[derive(Debug, PartialEq)]
pub struct Library<'a> {
    pub flags: u32,
    pub name: &'a [u8],
    pub path: &'a [u8],
}

/// Variants for particular CPUs are left out: they need the extensions, and each has a plain twin.
fn parse(cache: &[u8]) -> Option<(&Header, Vec<Library<'_>>)> {
    let (header, rest) = Header::ref_from_prefix(cache).ok().filter(|(h, _)| h.magic == MAGIC)?;
    let (entries, _) =
        <[Entry]>::ref_from_prefix_with_elems(rest, header.count.get() as usize).ok()?;
    let text = |at: U32| cache.get(at.get() as usize..)?.split(|&byte| byte == 0).next();
    let library = |entry: &Entry| {
        Some(Library { flags: entry.flags.get(), name: text(entry.name)?, path: text(entry.path)? })
    };
    let plain = entries.iter().filter(|entry| entry.hwcap == 0);
    Some((header, plain.map(library).collect::<Option<_>>()?))
}

pub fn extend(cache: &[u8], ours: Vec<Library<'_>>) -> Option<Vec<u8>> {
    let (header, mut all) = parse(cache)?;
    for library in ours {
        // The names descend, and of equal ones the loader takes the first.
        let at = all.partition_point(|other| compare(other.name, library.name).is_gt());
        all.insert(at, library);
    }
    let start = size_of::<Header>() + all.len() * size_of::<Entry>();
    let (mut entries, mut strings) = (Vec::new(), Vec::new());
    for library in &all {
        let [name, path] = [library.name, library.path].map(|text| {
            let offset = u32::try_from(start + strings.len()).ok().map(U32::new);
            strings.extend_from_slice(text);
            strings.push(0);
            offset
        });
        let flags = library.flags.into();
        entries.push(Entry {
            flags,
            name: name?,
            path: path?,
            unused: U32::ZERO,
            hwcap: U64::ZERO,
        });
    }
    let header = Header {
        count: u32::try_from(all.len()).ok()?.into(),
        strings_size: u32::try_from(strings.len()).ok()?.into(),
        extensions: U32::ZERO,
        ..header.clone()
    };
    Some([header.as_bytes(), entries.as_bytes(), &strings].concat())
}

pub fn list(cache: &[u8]) -> Vec<Library<'_>> {
    parse(cache).map(|(_, all)| all).unwrap_or_default()
}

/// The loader's order: a run of digits counts by its value, and is above any other character.
fn compare(left: &[u8], right: &[u8]) -> Ordering {
    fn pieces(name: &[u8]) -> impl Iterator<Item = (bool, u64)> {
        let add = |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add((digit & 15).into());
        name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(move |piece| match piece
            [0]
        {
            b'0'..=b'9' => (true, piece.iter().fold(0, add)),
            other => (false, other.into()),
        })
    }
    pieces(left).cmp(pieces(right))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn our_order_is_that_of_this_machines_cache() {
        let cache = fs::read(CACHE).unwrap();
        let (_, all) = parse(&cache).unwrap();
        assert!(all.len() > 10);
        assert!(all.is_sorted_by(|a, b| compare(a.name, b.name).is_ge()));
    }

    #[test]
    fn our_library_goes_ahead_of_its_namesake_and_the_rest_stay() {
        let cache = fs::read(CACHE).unwrap();
        let ours = || Library { flags: X86_64_LIBRARY, name: b"libc.so.6", path: b"/ours" };
        let extended = extend(&cache, vec![ours()]).unwrap();
        let (_, mut all) = parse(&extended).unwrap();
        let first = all.iter().position(|library| library.name == b"libc.so.6").unwrap();
        assert_eq!(all.remove(first), ours());
        assert_eq!(all, parse(&cache).unwrap().1);
    }

    #[test]
    fn a_cache_that_is_cut_short_or_of_another_format_is_left_alone() {
        assert!(extend(&fs::read(CACHE).unwrap()[..100], Vec::new()).is_none());
        assert!(extend(&[b'x'; 4096], Vec::new()).is_none());
    }
}
