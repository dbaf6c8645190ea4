//! Turns a layer's tar into the cache's form: its files' bytes, the list of its entries, and the
//! size of that list.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::digest::{Digest, Hashing};
use super::manifest::Blob;
use super::members::{self, MAX_HEADERS};
use super::progress::Progress;

const LIMIT_VARIABLE: &str = "NSGX_IMAGE_LIMIT";
const MAX_BYTES: u64 = 32 << 30;
pub const MAX_ENTRIES: usize = 2_000_000;
/// Of names, links and attributes, which are all held in memory.
const MAX_TEXT: usize = 512 << 20;
const BUFFER: usize = 1 << 18;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Metadata {
    /// With the file's type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u64,
    pub attributes: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
pub enum Content {
    Folder,
    File {
        offset: u64,
        size: u64,
    },
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    /// A device of this number, or a pipe.
    Special(u32),
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub path: Vec<u8>,
    pub metadata: Metadata,
    pub content: Content,
}

pub struct Layer {
    pub file: File,
    pub entries: Vec<Entry>,
}

impl Layer {
    pub fn open(file: File) -> Result<Self> {
        let damaged = "the cache's file is damaged";
        let (end, mut size) = (file.metadata()?.len().checked_sub(8).context(damaged)?, [0; 8]);
        file.read_exact_at(&mut size, end)?;
        let start = end.checked_sub(u64::from_le_bytes(size)).context(damaged)?;
        let mut list = vec![0; usize::try_from(end - start)?];
        file.read_exact_at(&mut list, start)?;
        Ok(Self { entries: postcard::from_bytes(&list)?, file })
    }
}

/// What is left of the limits, which hold for all of an image's layers together.
pub struct Budget {
    pub limit: u64,
    bytes: u64,
    entries: usize,
    text: usize,
}

impl Budget {
    pub fn new() -> Result<Self> {
        let given = std::env::var(LIMIT_VARIABLE).ok().map(|text| crate::run::parse_size(&text));
        let limit = given.transpose().map_err(anyhow::Error::msg).context(LIMIT_VARIABLE)?;
        Ok(Self::of(limit.unwrap_or(MAX_BYTES)))
    }

    pub fn of(limit: u64) -> Self {
        Self { limit, bytes: limit, entries: MAX_ENTRIES, text: MAX_TEXT }
    }

    pub fn spend_on(&mut self, layer: &Layer) -> Result<()> {
        layer.entries.iter().try_for_each(|entry| self.spend(entry))
    }

    fn spend(&mut self, entry: &Entry) -> Result<()> {
        let attributes =
            entry.metadata.attributes.iter().map(|(name, value)| 64 + name.len() + value.len());
        let (size, link) = match &entry.content {
            Content::File { size, .. } => (*size, 0),
            Content::Symlink(target) | Content::HardLink(target) => (0, target.len()),
            Content::Folder | Content::Special(_) => (0, 0),
        };
        self.bytes = self.bytes.checked_sub(size).with_context(|| self.refusal())?;
        let left = self.text.checked_sub(entry.path.len() + link + attributes.sum::<usize>());
        (self.entries, self.text) = (self.entries.checked_sub(1).zip(left)).with_context(|| {
            format!(
                "the image has more than {MAX_ENTRIES} files, or {} MiB of names",
                MAX_TEXT >> 20
            )
        })?;
        Ok(())
    }

    pub fn refusal(&self) -> String {
        format!(
            "the image expands past {} MiB; to allow more, set {LIMIT_VARIABLE}",
            self.limit >> 20
        )
    }
}

/// By its first bytes: an archive of `docker save` has no media types.
pub fn decompress<'a>(mut reader: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match reader.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(reader)?)
        }
        _ => Box::new(reader),
    })
}

/// Checks the blob's digest, and returns that of its tar.
pub fn convert(
    data: impl Read,
    blob: &Blob,
    out: impl Write,
    budget: &mut Budget,
    progress: &Progress,
) -> Result<Digest> {
    let mut stored = Hashing::new(progress.watch(data.take(blob.size)));
    let id = unpack(decompress(BufReader::with_capacity(BUFFER, &mut stored))?, out, budget);
    // Damage explains any other failure.
    if let Some(digest) = blob.digest {
        digest.check(stored.finish()?)?;
    }
    id
}

fn unpack(tar: impl Read, out: impl Write, budget: &mut Budget) -> Result<Digest> {
    let mut tar = Hashing::new(tar);
    let (mut out, mut offset, mut entries) = (BufWriter::with_capacity(BUFFER, out), 0, Vec::new());
    while let Some(entry) = members::next(&mut tar, offset)? {
        budget.spend(&entry)?;
        if let Content::File { size, .. } = entry.content {
            let shown = || format!("it ends within {:.200}", String::from_utf8_lossy(&entry.path));
            members::copy(&mut tar, size, &mut out)?.then_some(()).with_context(shown)?;
            offset += size;
        }
        entries.push(entry);
    }
    let padding = io::copy(&mut (&mut tar).take(MAX_HEADERS + 1), &mut io::sink())?;
    ensure!(padding <= MAX_HEADERS, "it has over {MAX_HEADERS} bytes of padding at its end");
    let list = postcard::to_stdvec(&entries)?;
    out.write_all(&list)?;
    out.write_all(&(list.len() as u64).to_le_bytes())?;
    out.flush()?;
    Ok(tar.finish()?)
}
