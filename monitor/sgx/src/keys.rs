//! Key derivation. Sealed data depends on every byte of it: `docs/evidence.md` specifies it.

use ctutils::CtEq;
use nsgx_abi::evidence::QUOTING_MEASUREMENT;
use nsgx_abi::sgx::{
    Attributes, CpuSvn, KeyRequest, Report, ReportBody, TargetInfo, attribute, error, key_name,
    key_policy,
};
use nsgx_crypto::{Aes128Gcm, Features, HmacKey, cmac};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::{Config, Platform, require};

const LABEL: [u8; 16] = *b"nsgx sgx key v1\0";

pub type Key = [u8; 16];

/// The manual's KEYDEPENDENCIES, after a label. A field that a key does not depend on is zero.
#[repr(C)]
#[derive(FromZeros, IntoBytes, Immutable)]
struct Dependencies {
    label: [u8; 16],
    key_name: u16,
    key_policy: u16,
    isv_prod_id: u16,
    isv_svn: u16,
    config_svn: u16,
    reserved: [u8; 6],
    miscselect: u32,
    misc_mask: u32,
    cpu_svn: CpuSvn,
    attributes: Attributes,
    attribute_mask: Attributes,
    mrenclave: [u8; 32],
    mrsigner: [u8; 32],
    key_id: [u8; 32],
    isv_family_id: [u8; 16],
    isv_ext_prod_id: [u8; 16],
    config_id: [u8; 64],
}

fn first_half(bytes: [u8; 32]) -> Key {
    let [half, _]: [Key; 2] = zerocopy::transmute!(bytes);
    half
}

/// `value` if a key depends on it, or else zero.
fn only_if<T: FromZeros>(condition: bool, value: T) -> T {
    if condition { value } else { T::new_zeroed() }
}

pub struct Keys {
    cpu_svn: CpuSvn,
    features: Features,
    report_root: HmacKey,
    report_key_id: [u8; 32],
    pub paging: Aes128Gcm,
}

impl Keys {
    pub fn new(config: &Config) -> Self {
        let from_seed = |purpose: &[u8]| HmacKey::new(&config.seed).mac(config.features, purpose);
        Self {
            cpu_svn: config.cpu_svn,
            features: config.features,
            report_root: HmacKey::new(&from_seed(b"report root")),
            report_key_id: from_seed(b"report key id"),
            paging: Aes128Gcm::new(config.features, &first_half(from_seed(b"paging key"))),
        }
    }

    fn report_key(&self, target: &TargetInfo, key_id: [u8; 32]) -> Key {
        let dependencies = Dependencies {
            label: LABEL,
            key_name: key_name::REPORT,
            config_svn: target.config_svn,
            miscselect: target.miscselect,
            cpu_svn: self.cpu_svn,
            attributes: target.attributes,
            mrenclave: target.measurement,
            key_id,
            config_id: target.config_id,
            ..Dependencies::new_zeroed()
        };
        first_half(self.report_root.mac(self.features, dependencies.as_bytes()))
    }

    fn report_mac(&self, body: &ReportBody, target: &TargetInfo, key_id: [u8; 32]) -> [u8; 16] {
        let blocks: &[[u8; 16]; 24] = zerocopy::transmute_ref!(body);
        cmac(self.features, &self.report_key(target, key_id), blocks)
    }

    /// The result of EREPORT.
    pub fn report(&self, identity: &ReportBody, target: &TargetInfo, data: [u8; 64]) -> Report {
        let body = ReportBody { cpu_svn: self.cpu_svn, report_data: data, ..*identity };
        let key_id = self.report_key_id;
        Report { body, key_id, mac: self.report_mac(&body, target, key_id) }
    }

    pub fn verify_for_quoting(&self, report: &Report) -> bool {
        let target = TargetInfo { measurement: QUOTING_MEASUREMENT, ..TargetInfo::new_zeroed() };
        self.report_mac(&report.body, &target, report.key_id).ct_eq(&report.mac).to_bool()
    }

    /// A report of the quoting identity's. One for that identity itself could be turned into evidence.
    pub fn report_as_quoting(&self, target: &TargetInfo, digest: [u8; 32]) -> Option<Report> {
        let (mrenclave, mrsigner) = (QUOTING_MEASUREMENT, QUOTING_MEASUREMENT);
        let identity = ReportBody { mrenclave, mrsigner, ..ReportBody::new_zeroed() };
        let data = zerocopy::transmute!([digest, [0; 32]]);
        (target.measurement != QUOTING_MEASUREMENT).then(|| self.report(&identity, target, data))
    }

    /// The result of EGETKEY for a well-formed request: a key or an error code.
    pub fn get(
        &self,
        platform: &impl Platform,
        identity: &ReportBody,
        request: &KeyRequest,
    ) -> Result<Key, u32> {
        let name = request.key_name;
        let needed = match name {
            key_name::REPORT => return Ok(self.report_key(&target_of(identity), request.key_id)),
            key_name::SEAL => 0,
            key_name::PROVISION | key_name::PROVISION_SEAL => attribute::PROVISIONKEY,
            key_name::EINITTOKEN => attribute::EINITTOKEN_KEY,
            _ => return Err(error::INVALID_KEYNAME),
        };
        require(identity.attributes.flags & needed == needed, error::INVALID_ATTRIBUTE)?;
        require(self.cpu_svn.has_reached(&request.cpu_svn), error::INVALID_CPUSVN)?;
        require(request.isv_svn <= identity.isv_svn, error::INVALID_ISVSVN)?;
        let sealing = matches!(name, key_name::SEAL | key_name::PROVISION_SEAL);
        require(!sealing || request.config_svn <= identity.config_svn, error::INVALID_ISVSVN)?;

        let policy = only_if(sealing, request.key_policy);
        let asks = |bit| policy & bit != 0;
        let (seal, token) = (name == key_name::SEAL, name == key_name::EINITTOKEN);
        let mask = request.attribute_mask;
        let dependencies = Dependencies {
            label: LABEL,
            key_name: name,
            key_policy: policy,
            isv_prod_id: only_if(!asks(key_policy::NOISVPRODID), identity.isv_prod_id),
            isv_svn: request.isv_svn,
            config_svn: only_if(asks(key_policy::CONFIGID), request.config_svn),
            reserved: [0; 6],
            miscselect: identity.miscselect & request.misc_mask,
            misc_mask: only_if(!token, !request.misc_mask),
            cpu_svn: request.cpu_svn,
            attributes: Attributes {
                flags: identity.attributes.flags
                    & (mask.flags | attribute::INIT | attribute::DEBUG),
                xfrm: identity.attributes.xfrm & mask.xfrm,
            },
            attribute_mask: only_if(!token, mask),
            mrenclave: only_if(seal && asks(key_policy::MRENCLAVE), identity.mrenclave),
            mrsigner: only_if(!seal || asks(key_policy::MRSIGNER), identity.mrsigner),
            key_id: only_if(seal || token, request.key_id),
            isv_family_id: only_if(asks(key_policy::ISVFAMILYID), identity.isv_family_id),
            isv_ext_prod_id: only_if(asks(key_policy::ISVEXTPRODID), identity.isv_ext_prod_id),
            config_id: only_if(asks(key_policy::CONFIGID), identity.config_id),
        };
        let CpuSvn { guest_svn, tcb, .. } = request.cpu_svn;
        let root = platform.sealing_root(u32::from_le_bytes(guest_svn), u64::from_le_bytes(tcb));
        Ok(first_half(
            root.ok_or(error::INVALID_CPUSVN)?.mac(self.features, dependencies.as_bytes()),
        ))
    }
}

fn target_of(identity: &ReportBody) -> TargetInfo {
    let ReportBody { mrenclave, attributes, config_svn, miscselect, config_id, .. } = *identity;
    let blank = TargetInfo::new_zeroed();
    TargetInfo { measurement: mrenclave, attributes, config_svn, miscselect, config_id, ..blank }
}
