//! The operands of EREPORT and EGETKEY.

use super::Attributes;

/// The values of [`KeyRequest::key_name`].
pub mod key_name {
    pub const EINITTOKEN: u16 = 0;
    pub const PROVISION: u16 = 1;
    pub const PROVISION_SEAL: u16 = 2;
    pub const REPORT: u16 = 3;
    pub const SEAL: u16 = 4;
}

/// The bits of [`KeyRequest::key_policy`].
pub mod key_policy {
    pub const MRENCLAVE: u16 = 1 << 0;
    pub const MRSIGNER: u16 = 1 << 1;
    pub const NOISVPRODID: u16 = 1 << 2;
    pub const CONFIGID: u16 = 1 << 3;
    pub const ISVFAMILYID: u16 = 1 << 4;
    pub const ISVEXTPRODID: u16 = 1 << 5;

    /// Those that need ATTRIBUTES.KSS.
    pub const KSS: u16 = NOISVPRODID | CONFIGID | ISVFAMILYID | ISVEXTPRODID;
    pub const RESERVED: u16 = !(MRENCLAVE | MRSIGNER | KSS);
}

structures! {
    /// CPUSVN, whose contents Intel leaves to the platform. These are ours.
    #[derive(Default)]
    pub struct CpuSvn {
        /// The guest SVN of the monitor's ID block, little-endian.
        pub guest_svn: [u8; 4],
        /// REPORTED_TCB of the monitor's SNP report, as its bytes stand there.
        pub tcb: [u8; 8],
        pub reserved: [u8; 4],
    }

    /// The part of a REPORT that its MAC, or a quote's signature, covers.
    pub struct ReportBody {
        pub cpu_svn: CpuSvn,
        pub miscselect: u32,
        pub reserved1: [u8; 12],
        pub isv_ext_prod_id: [u8; 16],
        pub attributes: Attributes,
        pub mrenclave: [u8; 32],
        pub reserved2: [u8; 32],
        pub mrsigner: [u8; 32],
        pub reserved3: [u8; 32],
        pub config_id: [u8; 64],
        pub isv_prod_id: u16,
        pub isv_svn: u16,
        pub config_svn: u16,
        pub reserved4: [u8; 42],
        pub isv_family_id: [u8; 16],
        pub report_data: [u8; 64],
    }

    /// REPORT.
    pub struct Report {
        pub body: ReportBody,
        pub key_id: [u8; 32],
        /// AES-128-CMAC of the body, under the target's report key.
        pub mac: [u8; 16],
    }

    /// TARGETINFO: the enclave that can check a REPORT.
    pub struct TargetInfo {
        pub measurement: [u8; 32],
        pub attributes: Attributes,
        pub reserved1: [u8; 2],
        pub config_svn: u16,
        pub miscselect: u32,
        pub reserved2: [u8; 8],
        pub config_id: [u8; 64],
        pub reserved3: [u8; 384],
    }

    /// KEYREQUEST.
    pub struct KeyRequest {
        /// One of [`key_name`].
        pub key_name: u16,
        /// See [`key_policy`].
        pub key_policy: u16,
        pub isv_svn: u16,
        pub reserved1: [u8; 2],
        pub cpu_svn: CpuSvn,
        pub attribute_mask: Attributes,
        pub key_id: [u8; 32],
        pub misc_mask: u32,
        pub config_svn: u16,
        pub reserved2: [u8; 434],
    }
}

impl CpuSvn {
    /// Whether `other` is above this in no component. Each byte of a TCB is a component.
    pub fn has_reached(&self, other: &Self) -> bool {
        u32::from_le_bytes(other.guest_svn) <= u32::from_le_bytes(self.guest_svn)
            && other.tcb.iter().zip(&self.tcb).all(|(asked, current)| asked <= current)
            && other.reserved == [0; 4]
    }
}

assert_layout!(CpuSvn, 16);
assert_layout!(
    ReportBody, 384, isv_ext_prod_id @ 32, attributes @ 48, mrenclave @ 64, mrsigner @ 128,
    config_id @ 192, isv_prod_id @ 256, isv_family_id @ 304, report_data @ 320,
);
assert_layout!(Report, 432, key_id @ 384, mac @ 416);
assert_layout!(TargetInfo, 512, attributes @ 32, config_svn @ 50, miscselect @ 52, config_id @ 64);
assert_layout!(
    KeyRequest, 512, cpu_svn @ 8, attribute_mask @ 24, key_id @ 40, misc_mask @ 72, config_svn @ 76,
);
