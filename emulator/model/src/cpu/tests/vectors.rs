use super::*;
use crate::cpu::xsave::{self, StandardImage, Vectors};

const COMPACTED: u64 = 1 << 63;
const ALL: u64 = 0x207;

/// Each byte of the registers tells where the standard format has it.
#[derive(Default)]
struct Registers {
    restored: Option<(u64, Vec<u8>)>,
}

fn standard() -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..0xa88).map(|index| (index % 251) as u8).collect();
    bytes[26..28].fill(0);
    bytes
}

impl Vectors for Registers {
    fn xcr0(&self) -> u64 {
        ALL
    }

    fn mxcsr(&self) -> u32 {
        0x1fa0
    }

    fn xsave(&self, _: u64, image: &mut StandardImage) {
        image.0.copy_from_slice(&standard());
    }

    fn xrstor(&mut self, components: u64, image: &StandardImage) {
        self.restored = Some((components, image.0.into()));
    }
}

fn save(guest: &Guest, address: u64, components: u64) -> Result<(), Fault> {
    xsave::save(&guest.linear(), &Registers::default(), address, components)
}

fn restore(guest: &Guest, address: u64, components: u64) -> Result<(u64, Vec<u8>), Fault> {
    let mut registers = Registers::default();
    let result = xsave::restore(&guest.linear(), &mut registers, address, components);
    assert_eq!(result.is_ok(), registers.restored.is_some());
    result.map(|()| registers.restored.unwrap())
}

#[test]
fn xsavec_packs_the_components_that_are_asked_for_and_enabled() {
    for (asked, saved, pkru) in [(u64::MAX, ALL, 832), (0x203, 0x203, 576)] {
        let guest = Guest::new();
        save(&guest, DATA, asked).unwrap();
        let image: [u8; 1024] = guest.ram.get(FRAME);
        assert_eq!(image[..416], standard()[..416]);
        assert_eq!(guest.ram.get::<[u64; 3]>(FRAME + 512), [saved, saved | COMPACTED, 0]);
        assert_eq!(image[576..pkru], standard()[576..pkru]);
        assert_eq!(image[pkru..pkru + 8], standard()[0xa80..]);
        assert!(image[pkru + 8..].iter().all(|&byte| byte == 0));

        let (components, back) = restore(&guest, DATA, asked).unwrap();
        assert_eq!((components, &back[512..528]), (ALL & asked, [saved, 0].as_bytes()));
        for piece in [0..416, 576..pkru, 0xa80..0xa88] {
            assert_eq!(back[piece.clone()], standard()[piece]);
        }
    }
}

#[test]
fn mxcsr_is_reset_with_an_absent_sse_and_kept_if_sse_is_not_asked_for() {
    let guest = Guest::new();
    guest.ram.put(FRAME + 24, &[0xff; 4]);
    guest.ram.put(FRAME + 512, [0, ALL | COMPACTED].as_bytes());
    let mxcsr = |asked| restore(&guest, DATA, asked).unwrap().1[24..28].to_vec();
    assert_eq!([mxcsr(ALL), mxcsr(4)], [0x1f80_u32.as_bytes(), 0x1fa0_u32.as_bytes()]);
    guest.ram.put(FRAME + 512, &[2]);
    assert_eq!(restore(&guest, DATA, ALL), Err(Fault::GeneralProtection), "reserved bits");
}

#[test]
fn a_bad_header_or_alignment_is_a_general_protection_fault() {
    let guest = Guest::new();
    assert_eq!(save(&guest, DATA + 32, ALL), Err(Fault::GeneralProtection));
    assert_eq!(restore(&guest, DATA + 32, ALL), Err(Fault::GeneralProtection));
    for header in [
        [3, 3, 0],
        [3, 0x23 | COMPACTED, 0],
        [7, 3 | COMPACTED, 0],
        [COMPACTED, 3 | COMPACTED, 0],
        [3, 3 | COMPACTED, 1],
    ] {
        guest.ram.put(FRAME + 512, header.as_bytes());
        assert_eq!(restore(&guest, DATA, ALL), Err(Fault::GeneralProtection), "{header:x?}");
    }
}

#[test]
fn a_missing_page_anywhere_in_the_image_is_a_page_fault() {
    for before_end in (64..=832).step_by(64) {
        let (guest, address) = (Guest::new(), DATA + PAGE - before_end);
        guest.map(DATA + PAGE, 0xa000 | OPEN);
        save(&guest, address, ALL).unwrap();
        guest.map(DATA + PAGE, 0);
        let is_there = |result, code| {
            matches!(result, Err(Fault::Page { address, error_code })
                if address / PAGE == DATA / PAGE + 1 && error_code == code)
        };
        assert!(is_there(restore(&guest, address, ALL).map(drop), 4), "{before_end}");
        assert!(is_there(save(&guest, address, ALL), 6), "{before_end}");
    }
}
