//! Reads the monitor's ELF file.

use anyhow::{Context, Result};
use nsgx_abi::address::Gpa;
use object::LittleEndian as LE;
use object::elf::{FileHeader64, PT_LOAD, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

pub struct Program<'a> {
    /// The 32-bit entry point.
    pub entry: u64,
    /// The contents of each segment, by physical address.
    pub segments: Vec<(Gpa, &'a [u8])>,
    /// The version of the compiler that built it.
    pub rustc: &'a str,
}

pub fn parse(file: &[u8]) -> Result<Program<'_>> {
    read(file).context("the monitor's ELF file is damaged; build or install nsgx again")
}

fn read(file: &[u8]) -> Option<Program<'_>> {
    let elf = FileHeader64::<LE>::parse(file).ok()?;
    let segments = elf.program_headers(LE, file).ok()?;
    let loaded = segments.iter().filter(|segment| segment.p_type(LE) == PT_LOAD);
    // The linker script leaves nothing for a loader to fill with zeros.
    let contents = |segment: &ProgramHeader64<LE>| {
        let data = segment.data(LE, file).ok()?;
        (data.len() as u64 == segment.p_memsz(LE)).then_some((Gpa(segment.p_paddr(LE)), data))
    };
    let (_, section) = elf.sections(LE, file).ok()?.section_by_name(LE, b".comment")?;
    let comments = section.data(LE, file).ok()?;
    let rustc =
        comments.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(b"rustc version "))?;
    Some(Program {
        entry: elf.e_entry(LE),
        segments: loaded.map(contents).collect::<Option<_>>()?,
        rustc: str::from_utf8(rustc).ok()?,
    })
}
