//! The VM save area (APM volume 2, table B-4).

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// Where KVM puts a launch VMSA that is not in guest memory. It then measures one for each vCPU.
pub const LAUNCH_ADDRESS: u64 = 0xffff_ffff_f000;
/// A VMSA runs only while this bit of its EFER is set.
pub const EFER_SVME: u64 = 1 << 12;
/// [`Vmsa::guest_exit_code`] after a VMGEXIT.
pub const EXIT_VMGEXIT: u64 = 0x403;

/// Bits of [`Vmsa::sev_features`].
pub mod features {
    pub const SNP: u64 = 1;
    pub const REFLECT_VC: u64 = 1 << 2;
    pub const RESTRICTED_INJECTION: u64 = 1 << 3;
    pub const DEBUG_SWAP: u64 = 1 << 5;
}

#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
pub struct Segment {
    pub selector: u16,
    pub attributes: u16,
    pub limit: u32,
    pub base: u64,
}
assert_layout!(Segment, 16);

impl Segment {
    /// A segment at address zero.
    pub const fn new(selector: u16, attributes: u16, limit: u32) -> Self {
        Self { selector, attributes, limit, base: 0 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Vmsa {
    pub es: Segment,
    pub cs: Segment,
    pub ss: Segment,
    pub ds: Segment,
    pub fs: Segment,
    pub gs: Segment,
    pub gdtr: Segment,
    pub ldtr: Segment,
    pub idtr: Segment,
    pub tr: Segment,
    pub reserved_0a0: [u8; 42],
    pub vmpl: u8,
    pub cpl: u8,
    pub reserved_0cc: u32,
    pub efer: u64,
    pub reserved_0d8: [u8; 104],
    pub xss: u64,
    pub cr4: u64,
    pub cr3: u64,
    pub cr0: u64,
    pub dr7: u64,
    pub dr6: u64,
    pub rflags: u64,
    pub rip: u64,
    pub dr: [u64; 4],
    pub dr_address_mask: [u64; 4],
    pub reserved_1c0: [u8; 24],
    pub rsp: u64,
    pub s_cet: u64,
    pub ssp: u64,
    pub isst_address: u64,
    pub rax: u64,
    pub star: u64,
    pub lstar: u64,
    pub cstar: u64,
    pub sfmask: u64,
    pub kernel_gs_base: u64,
    pub sysenter_cs: u64,
    pub sysenter_esp: u64,
    pub sysenter_eip: u64,
    pub cr2: u64,
    pub reserved_248: [u8; 32],
    pub g_pat: u64,
    pub reserved_270: [u8; 120],
    pub pkru: u32,
    pub tsc_aux: u32,
    pub reserved_2f0: [u8; 24],
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub reserved_320: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub reserved_380: [u8; 16],
    pub guest_exit_info_1: u64,
    pub guest_exit_info_2: u64,
    pub guest_exit_int_info: u64,
    pub guest_next_rip: u64,
    pub sev_features: u64,
    pub vintr_control: u64,
    pub guest_exit_code: u64,
    pub virtual_tom: u64,
    pub tlb_id: u64,
    pub pcpu_id: u64,
    pub event_injection: u64,
    pub xcr0: u64,
    pub reserved_3f0: [u8; 16],
    pub x87_dp: u64,
    pub mxcsr: u32,
    pub x87_ftw: u16,
    pub x87_fsw: u16,
    pub x87_fcw: u16,
    pub x87_fop: u16,
    pub x87_ds: u16,
    pub x87_cs: u16,
    pub x87_rip: u64,
    pub x87_registers: [u8; 80],
    pub xmm: [u8; 256],
    pub ymm_high: [u8; 256],
    pub reserved_670: [u8; 2448],
}
assert_layout!(
    Vmsa, 4096,
    vmpl @ 0xca, efer @ 0xd0, cr4 @ 0x148, rip @ 0x178, rsp @ 0x1d8, rax @ 0x1f8, g_pat @ 0x268,
    pkru @ 0x2e8, rcx @ 0x308, r8 @ 0x340, sev_features @ 0x3b0, guest_exit_code @ 0x3c0,
    xcr0 @ 0x3e8, mxcsr @ 0x408, xmm @ 0x470,
);

impl Vmsa {
    /// A processor as a reset leaves it (APM volume 2, 14.1.3), ready to run.
    pub fn after_reset(vmpl: u8, sev_features: u64) -> Self {
        let data = Segment::new(0, 0x93, 0xffff);
        Self {
            es: data,
            cs: Segment { base: 0xffff_0000, ..Segment::new(0xf000, 0x9b, 0xffff) },
            ss: data,
            ds: data,
            fs: data,
            gs: data,
            gdtr: Segment::new(0, 0, 0xffff),
            ldtr: Segment::new(0, 0x82, 0xffff),
            idtr: Segment::new(0, 0, 0xffff),
            tr: Segment::new(0, 0x8b, 0xffff),
            vmpl,
            efer: EFER_SVME,
            cr0: 0x10,
            dr7: 0x400,
            dr6: 0xffff_0ff0,
            rflags: 2,
            rip: 0xfff0,
            g_pat: 0x0007_0406_0007_0406,
            sev_features,
            xcr0: 1,
            mxcsr: 0x1f80,
            x87_fcw: 0x37f,
            ..Self::new_zeroed()
        }
    }
}
