//! A binary report, and what firmware, kernels and clouds put around it.

use zerocopy::FromBytes;

use super::Content;
use crate::bundle::Bundle;
use crate::error::{Result, unreadable};
use crate::report::{Report, SIZE, is_zero};

/// Both MSG_REPORT_RSP and Azure's HCL report have this many bytes before the report.
const HEADER: usize = 32;
/// Linux's SNP_GET_REPORT pads the response to this size.
const LINUX_RESPONSE: usize = 4000;
const HCL_SIGNATURE: u32 = u32::from_le_bytes(*b"HCLA");
/// In the request data that follows an HCL report's hardware report.
const HCL_TDX: u32 = 4;

/// `None` if `bytes` does not start as any of these does.
pub(super) fn report(bytes: &[u8], layers: u8) -> Result<Option<Content>> {
    let header = <[u32; 8]>::read_from_prefix(bytes).map_or([0; 8], |(header, _)| header);
    let is_response_size = [HEADER + SIZE, LINUX_RESPONSE].contains(&bytes.len());
    match header {
        [HCL_SIGNATURE, 0..=0xff, ..] => hcl(&bytes[HEADER..]),
        [0, size, 0, 0, 0, 0, 0, 0] if size as usize == SIZE => followed(&bytes[HEADER..], layers),
        [status @ 1..=u32::MAX, _, 0, 0, 0, 0, 0, 0] if is_response_size => Err(unreadable!(
            "found a firmware response with error status {status:#x} and no report; 0x16 means \
             that a VMPL or key was asked for that the guest may not use"
        )),
        [1..=0xff, ..] => followed(bytes, layers),
        [0..=0xffff, ..] if bytes.len() == SIZE && !is_zero(bytes) => followed(bytes, layers),
        _ => return Ok(None),
    }
    .map(Some)
}

/// Nothing signs what follows the report, apart from the hash of it that is the report data.
fn hcl(bytes: &[u8]) -> Result<Content> {
    let Some((report, request)) = bytes.split_first_chunk() else { return Ok(short(bytes)) };
    if let Ok(([_, _, HCL_TDX], _)) = <[u32; 3]>::read_from_prefix(request) {
        return Ok(Content::other("Azure's HCL report from an Intel TDX machine"));
    }
    Ok(Content::Report(Report::new(report)?.into(), Bundle::default()))
}

/// A report, and then padding, certificates or both.
fn followed(bytes: &[u8], layers: u8) -> Result<Content> {
    let Some((report, rest)) = bytes.split_first_chunk() else { return Ok(short(bytes)) };
    let is_padding = |byte: &u8| [0, 0x1a, 0xff].contains(byte) || byte.is_ascii_whitespace();
    if rest.iter().all(is_padding) {
        return Ok(Content::Report(Report::new(report)?.into(), Bundle::default()));
    }
    // A GUID may start with zeros too, but is never all zeros.
    let padding = rest.iter().position(|&byte| byte != 0).filter(|&zeros| zeros >= 16).unwrap_or(0);
    let carried = match Content::layer(&rest[padding..], layers) {
        Ok(Content::Bundle(bundle)) => bundle,
        Ok(other) => {
            let error = other.instead_of("certificates or padding");
            return Err(unreadable!(
                "after the {SIZE} bytes of what starts like an SNP report: {error}"
            ));
        }
        Err(error) => return Err(unreadable!("after the SNP report: {error}")),
    };
    Ok(Content::Report(Report::new(report)?.into(), carried))
}

fn short(bytes: &[u8]) -> Content {
    Content::other(format!("{} bytes that start like an SNP report, which has {SIZE}", bytes.len()))
}
