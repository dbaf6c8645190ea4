//! Predicts what the PSP will report of an IGVM image.

use alloc::collections::BTreeMap;

use igvm::IgvmDirectiveHeader as Directive;
use igvm_defs::IgvmPageDataType;
use nsgx_abi::{PAGE, PAGE_SIZE};
use serde::Serialize;
use sha2::Sha384;
use zerocopy::IntoBytes;

use crate::error::{Result, escaped, unreadable};
use crate::platform::*;
use crate::report::key_digest;
use crate::{GuestPolicyFlag, Hex};

/// In a measured page, this starts `key=value` lines that end at a NUL.
const BUILD_INPUTS: &[u8] = b"nsgx build inputs v1\n";

/// The launch digest that an SEV-SNP host gets when it loads this IGVM file.
pub fn launch_digest(igvm: &[u8]) -> Result<[u8; 48]> {
    Image::read(igvm).map(|image| image.launch_digest.0)
}

/// What an IGVM image fixes of a report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Image {
    /// Computed from the image's pages.
    pub launch_digest: Hex<48>,
    /// The same on a host that turns debug swap on, which is a bit of each VMSA.
    pub debug_swap_digest: Hex<48>,
    /// The policy that the image asks for. Only an ID block makes the host keep to it.
    pub guest_policy: Option<u64>,
    /// Its known bits.
    pub guest_policy_flags: Vec<GuestPolicyFlag>,
    /// `None` for an unsigned image.
    pub id_block: Option<IdBlock>,
    /// What the image says that it was built from.
    pub build_inputs: BTreeMap<String, String>,
}

/// An image's ID block.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct IdBlock {
    /// The key that signed it.
    pub id_key_digest: Hex<48>,
    /// The key that signed the ID key.
    pub author_key_digest: Option<Hex<48>>,
    /// The signer's security version.
    pub guest_svn: u32,
    /// The signer's choice.
    pub family_id: Hex<16>,
    /// The signer's choice.
    pub image_id: Hex<16>,
    /// The launch digest that was signed. The PSP refuses to launch if it differs.
    pub signed_digest: Hex<48>,
}

/// PAGE_TYPE of SNP_LAUNCH_UPDATE. Hosts disagree on an IGVM page without data, so nsgx's images
/// have none. Here, as in the `igvm` crate, it is a normal page of zeros.
#[derive(Clone, Copy)]
enum PageType {
    Normal = 1,
    Vmsa = 2,
    Unmeasured = 4,
    Secrets = 5,
    Cpuid = 6,
}

impl Image {
    pub(crate) fn read(file: &[u8]) -> Result<Self> {
        let file = nsgx_igvm::parse(file).map_err(|error| unreadable!("{}", error.cause()))?;
        let guest_policy = nsgx_igvm::guest_policy(&file);
        let mut image = Self {
            launch_digest: Hex([0; 48]),
            debug_swap_digest: Hex([0; 48]),
            guest_policy,
            guest_policy_flags: GuestPolicyFlag::set_in(guest_policy.unwrap_or(0)),
            id_block: None,
            build_inputs: BTreeMap::new(),
        };
        let mut areas = BTreeMap::new();
        for directive in file.directives() {
            image.load(directive, &mut areas)?;
        }
        Ok(image)
    }

    /// `areas` has the size of each parameter area that is declared and not yet inserted.
    fn load(&mut self, directive: &Directive, areas: &mut BTreeMap<u32, u64>) -> Result<()> {
        match directive {
            Directive::PageData { gpa, flags, .. } if flags.is_2mb_page() => {
                return Err(unreadable!("found a 2 MiB page at {gpa:#x}, wanted 4 KiB pages"));
            }
            Directive::PageData { flags, .. } if flags.shared() => {}
            Directive::PageData { gpa, flags, data_type, data, .. } => match *data_type {
                IgvmPageDataType::SECRETS => self.extend(PageType::Secrets, *gpa, &[]),
                IgvmPageDataType::CPUID_DATA | IgvmPageDataType::CPUID_XF => {
                    self.extend(PageType::Cpuid, *gpa, &[]);
                }
                IgvmPageDataType::NORMAL if flags.unmeasured() => {
                    self.extend(PageType::Unmeasured, *gpa, &[]);
                }
                IgvmPageDataType::NORMAL => {
                    self.extend(PageType::Normal, *gpa, data);
                    self.note_build_inputs(data);
                }
                other => {
                    return Err(unreadable!("the page at {gpa:#x} has unknown type {other:?}"));
                }
            },
            Directive::ParameterArea { number_of_bytes, parameter_area_index, .. } => {
                areas.insert(*parameter_area_index, *number_of_bytes);
            }
            Directive::ParameterInsert(insert) => {
                let size = areas.remove(&insert.parameter_area_index);
                let end = size.and_then(|size| insert.gpa.checked_add(size)).ok_or_else(|| {
                    unreadable!(
                        "the parameter area at {:#x} is undeclared or too large",
                        insert.gpa
                    )
                })?;
                for page in insert.gpa / PAGE..end.div_ceil(PAGE) {
                    self.extend(PageType::Unmeasured, page * PAGE, &[]);
                }
            }
            Directive::SnpVpContext { gpa, vmsa, .. } => {
                let mut swapping = vmsa.clone();
                swapping.sev_features.set_debug_swap(true);
                let contents = [vmsa, &swapping].map(|vmsa| page_digest(vmsa.as_bytes()));
                self.extend_each(PageType::Vmsa, *gpa, contents);
            }
            Directive::SnpIdBlock {
                author_key_enabled,
                ld,
                family_id,
                image_id,
                guest_svn,
                id_public_key,
                author_public_key,
                ..
            } => {
                let [id, author] = [id_public_key, author_public_key]
                    .map(|key| key_digest(key.curve, key.qx, key.qy));
                self.id_block = Some(IdBlock {
                    id_key_digest: id,
                    author_key_digest: (*author_key_enabled != 0).then_some(author),
                    guest_svn: *guest_svn,
                    family_id: Hex(*family_id),
                    image_id: Hex(*image_id),
                    signed_digest: Hex(*ld),
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn extend(&mut self, kind: PageType, gpa: u64, data: &[u8]) {
        let is_measured = matches!(kind, PageType::Normal);
        self.extend_each(
            kind,
            gpa,
            [if is_measured { page_digest(data) } else { Hex([0; 48]) }; 2],
        );
    }

    /// Hashes one PAGE_INFO (firmware ABI, SNP_LAUNCH_UPDATE) into each of the two digests.
    fn extend_each(&mut self, kind: PageType, gpa: u64, contents: [Hex<48>; 2]) {
        const PAGE_INFO_SIZE: u8 = 0x70;
        // No migration image, and no rights for the lower VMPLs.
        let fields = [PAGE_INFO_SIZE, 0, kind as u8, 0, 0, 0, 0, 0];
        let digests = [&mut self.launch_digest, &mut self.debug_swap_digest];
        for (digest, contents) in digests.into_iter().zip(contents) {
            *digest = Hex::digest::<Sha384>(&[&digest.0, &contents.0, &fields, &gpa.to_le_bytes()]);
        }
    }

    fn note_build_inputs(&mut self, page: &[u8]) {
        let Some(start) = page.windows(BUILD_INPUTS.len()).position(|at| at == BUILD_INPUTS) else {
            return;
        };
        let text = page[start + BUILD_INPUTS.len()..].split(|&byte| byte == 0).next();
        let text = String::from_utf8_lossy(text.unwrap_or_default());
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        self.build_inputs.extend(pairs.map(|(key, value)| (escaped(key), escaped(value))));
    }
}

fn page_digest(data: &[u8]) -> Hex<48> {
    Hex::digest::<Sha384>(&[data, &[0; PAGE_SIZE][data.len().min(PAGE_SIZE)..]])
}
