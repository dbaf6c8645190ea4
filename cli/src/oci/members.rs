//! The members of a layer's tar. The tar crate reads each header's fields, but not PAX's records:
//! it ends one at any newline, which a signature or a file's capabilities may hold.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use nix::libc;
use tar::{EntryType, Header};

use super::layer::{Content, Entry, Metadata};

/// Of all that precedes one file's bytes.
pub const MAX_HEADERS: u64 = 1 << 20;
const BLOCK: u64 = 512;
const SPARSE: &str = "it is a sparse file; make the layer without `tar --sparse`";

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Passes on a member's bytes, and returns whether they were all there. Some writers don't pad the last.
pub fn copy(tar: &mut impl Read, size: u64, out: &mut impl Write) -> io::Result<bool> {
    let copied = io::copy(&mut tar.take(size), out)?;
    io::copy(&mut tar.take(size.wrapping_neg() % BLOCK), &mut io::sink())?;
    Ok(copied == size)
}

/// The next member, whose bytes come next if it is a file. They will be stored at `offset`.
pub fn next(tar: &mut impl Read, offset: u64) -> Result<Option<Entry>> {
    let (mut records, mut left) = (Records::new(), MAX_HEADERS);
    while let Some(header) = header(tar)? {
        let kind = header.entry_type();
        if !(kind.is_pax_local_extensions()
            || kind.is_pax_global_extensions()
            || kind.is_gnu_longname()
            || kind.is_gnu_longlink())
        {
            let path = records.remove(&b"path"[..]).unwrap_or_else(|| header.path_bytes().into());
            let described = describe(&header, path.ends_with(b"/"), records, offset);
            let (metadata, content) =
                described.with_context(|| format!("{:.200}", String::from_utf8_lossy(&path)))?;
            return Ok(Some(Entry { path, metadata, content }));
        }
        let (size, mut body) = (header.entry_size()?, Vec::new());
        left = left
            .checked_sub(size.saturating_add(BLOCK))
            .with_context(|| format!("a file has over {MAX_HEADERS} bytes of headers"))?;
        ensure!(copy(tar, size, &mut body)?, "it ends within a header");
        let name = || body.split(|&byte| byte == 0).next().unwrap_or_default().into();
        match kind {
            EntryType::XHeader => {
                parse(&body, &mut records).context("it has a malformed PAX header")?
            }
            EntryType::GNULongName => drop(records.insert(b"path".into(), name())),
            EntryType::GNULongLink => drop(records.insert(b"linkpath".into(), name())),
            _ => {}
        }
    }
    Ok(None)
}

fn header(tar: &mut impl Read) -> Result<Option<Header>> {
    let mut block = Vec::new();
    tar.take(BLOCK).read_to_end(&mut block)?;
    if block.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    let header = (block.len() as u64 == BLOCK).then(|| Header::from_byte_slice(&block).clone());
    let is_sound = |header: &Header| {
        let mut summed = header.clone();
        summed.set_cksum();
        header.cksum().ok() == summed.cksum().ok()
    };
    header.filter(is_sound).map(Some).context("it is no tar archive, plain or with gzip or zstd")
}

/// Each record is `LENGTH KEY=VALUE` and a newline.
fn parse(mut body: &[u8], records: &mut Records) -> Option<()> {
    while !body.is_empty() {
        let space = body.iter().position(|&byte| byte == b' ')?;
        let (record, rest) =
            body.split_at_checked(str::from_utf8(&body[..space]).ok()?.parse().ok()?)?;
        let mut parts =
            record.get(space + 1..)?.strip_suffix(b"\n")?.splitn(2, |&byte| byte == b'=');
        records.insert(parts.next()?.into(), parts.next()?.into());
        body = rest;
    }
    Some(())
}

fn describe(
    header: &Header,
    ends_in_slash: bool,
    mut records: Records,
    offset: u64,
) -> Result<(Metadata, Content)> {
    ensure!(!records.keys().any(|key| key.starts_with(b"GNU.sparse.")), SPARSE);
    let link = records
        .remove(&b"linkpath"[..])
        .unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
    ensure!(link.len() < libc::PATH_MAX as usize, "its target is too long");
    // A time may have a fraction.
    let given = |key: &str| {
        str::from_utf8(records.get(key.as_bytes())?).ok()?.split('.').next()?.parse::<u64>().ok()
    };
    let device = || -> Result<_> {
        let (major, minor) =
            (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0));
        Ok(Content::Special(libc::makedev(major, minor).try_into()?))
    };
    let (kind, content) = match header.entry_type() {
        // So tar marked a folder before it had a type for it.
        EntryType::Regular if ends_in_slash => (libc::S_IFDIR, Content::Folder),
        EntryType::Regular | EntryType::Continuous => (
            libc::S_IFREG,
            Content::File { offset, size: given("size").map_or_else(|| header.entry_size(), Ok)? },
        ),
        EntryType::Directory => (libc::S_IFDIR, Content::Folder),
        EntryType::Symlink => (libc::S_IFLNK, Content::Symlink(link)),
        EntryType::Link => (libc::S_IFREG, Content::HardLink(link)),
        EntryType::Char => (libc::S_IFCHR, device()?),
        EntryType::Block => (libc::S_IFBLK, device()?),
        EntryType::Fifo => (libc::S_IFIFO, Content::Special(0)),
        EntryType::GNUSparse => bail!(SPARSE),
        other => bail!("it has the unknown type {:?}", char::from(other.as_byte())),
    };
    // Some writers leave these blank.
    let [uid, gid, mtime] =
        [("uid", header.uid()), ("gid", header.gid()), ("mtime", header.mtime())]
            .map(|(key, field)| given(key).or(field.ok()).unwrap_or(0));
    // The rest would steer the guest's overlay, or a security module that it does not have.
    let is_kept = |name: &&[u8]| name.starts_with(b"user.") || *name == b"security.capability";
    let attribute = |(key, value): (Vec<u8>, _)| {
        Some((key.strip_prefix(b"SCHILY.xattr.").filter(is_kept)?.into(), value))
    };
    let (mode, attributes) =
        (kind | header.mode()? & 0o7777, records.into_iter().filter_map(attribute).collect());
    Ok((Metadata { mode, uid: uid.try_into()?, gid: gid.try_into()?, mtime, attributes }, content))
}
