//! `--cpusvn`: reading it, and saying why the monitor refused it.

use std::ffi::OsString;
use std::path::Path;

use nsgx_abi::launch::{CPU_SVN_LABEL, Stop};
use nsgx_abi::sgx::CpuSvn;
use nsgx_attestation::{Document, Hex};
use zerocopy::transmute;

const SOURCES: &str = "give the 32 hex digits that a boot log shows as the VM's CPUSVN, or a file \
    of evidence from that time";

pub fn parse(argument: OsString) -> Result<CpuSvn, String> {
    let bytes = match argument.to_string_lossy().parse::<Hex<16>>() {
        Ok(bytes) => bytes,
        Err(_) if argument == "-" => return Err(format!("stdin is the program's; {SOURCES}")),
        Err(_) if Path::new(&argument).exists() => in_evidence(argument.as_ref())?,
        Err(error) => return Err(format!("{error}, and there is no such file; {SOURCES}")),
    };
    match transmute!(bytes.0) {
        found @ CpuSvn { reserved: [0, 0, 0, 0], .. } => Ok(found),
        _ => Err(format!("a CPUSVN of nsgx's ends in 8 zeros; {SOURCES}")),
    }
}

fn in_evidence(path: &Path) -> Result<Hex<16>, String> {
    let enclave = match crate::attest::document(path).map_err(|error| error.to_string())? {
        Document::Evidence(claims) => claims.enclave,
        _ => None,
    };
    enclave.map(|found| found.cpu_svn).ok_or_else(|| format!("it is not evidence; {SOURCES}"))
}

/// What there is to add when a monitor that was given `asked` has stopped with this code.
pub fn advice(asked: CpuSvn, code: u8, boot_log: &str) -> Option<String> {
    if code == Stop::Parameters as u8 {
        return Some("an image of nsgx 0.1.0 stops so because it has no --cpusvn".into());
    } else if code != Stop::CpuSvn as u8 {
        return None;
    }
    let shown: Hex<16> = boot_log.split_once(CPU_SVN_LABEL)?.1.get(..32)?.parse().ok()?;
    let own: CpuSvn = transmute!(shown.0);
    let [asked_svn, own_svn] = [asked, own].map(|it| u32::from_le_bytes(it.guest_svn));
    let excess = match asked.tcb.iter().zip(own.tcb).enumerate().find(|(_, (a, b))| *a > b) {
        Some((index, (asked, own))) => {
            format!("{asked} in byte {index} of its TCB, where the firmware has {own}")
        }
        None => format!("the SVN {asked_svn}, where the image has {own_svn}"),
    };
    Some(format!("--cpusvn has {excess}; {CPU_SVN_LABEL}{shown}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: &str = "0200000004000000000018db00000000";

    fn cpu_svn(text: &str) -> CpuSvn {
        parse(text.into()).unwrap()
    }

    #[test]
    fn a_cpusvn_is_hex_or_that_of_evidence() {
        let fixtures = nsgx_tests::root().join("tests/fixtures/0.1.0");
        let wanted =
            CpuSvn { guest_svn: [1, 0, 0, 0], tcb: [4, 0, 0, 0, 0, 0, 24, 219], reserved: [0; 4] };
        assert_eq!(cpu_svn("0x0100000004000000000018DB00000000"), wanted);
        assert_eq!(parse(fixtures.join("evidence.bin").into()), Ok(wanted));
        for (bad, why) in [
            ("".into(), "found 0 hex digits, wanted 32"),
            ("01".into(), "found 2 hex digits, wanted 32"),
            ("missing.bin".into(), "no such file"),
            ("-".into(), "stdin"),
            ("0100000004000000000018db00000001".into(), "ends in 8 zeros"),
            (fixtures.join("../state/trust-root.pem").into(), "not evidence"),
            (fixtures.into(), "Is a directory"),
        ] {
            let error = parse(bad).unwrap_err();
            assert!(error.contains(why), "{error}");
        }
    }

    #[test]
    fn a_refusal_names_what_is_too_new() {
        let log = format!("nsgx monitor: {CPU_SVN_LABEL}{OWN}\r\n");
        let advice = |asked, stop: Stop| advice(cpu_svn(asked), stop as u8, &log);
        let told = |asked| advice(asked, Stop::CpuSvn).unwrap();
        assert!(
            told("0001000004000000000018db00000000").contains("SVN 256, where the image has 2")
        );
        assert!(told("0100000004000000000019db00000000").contains("25 in byte 6 of its TCB"));
        assert!(advice(OWN, Stop::Parameters).unwrap().contains("0.1.0"));
        assert_eq!(advice(OWN, Stop::Memory), None);
    }
}
