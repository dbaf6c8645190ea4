//! The file of signing keys. Each has a time from which it signs, so replicas that share the file
//! change keys together, with no word between them.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use aws_lc_rs::{hkdf, hmac};
use nsgx_token::{Bytes, PublicKey, encode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{MAX_LIFETIME, read_text, show_time};

const VERSION: u64 = 1;
/// How long a key is kept after the next one has begun: its tokens' life, and as much for clocks.
const KEPT: u64 = 2 * MAX_LIFETIME;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    keys: Vec<StoredKey>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredKey {
    /// In seconds since 1970.
    signs_from: u64,
    pkcs8: Bytes,
}

pub struct Key {
    /// Its thumbprint (RFC 7638).
    id: String,
    signs_from: u64,
    pair: EcdsaKeyPair,
    public: PublicKey,
    pub for_nonces: hmac::Key,
}

/// One or more, the oldest first.
pub struct Keys(pub Vec<Key>);

impl Keys {
    pub fn read(path: &Path) -> Result<Self> {
        let keys = read(path)?.keys.iter().map(Key::new).collect::<Result<_>>();
        keys.map(Self).with_context(|| path.display().to_string())
    }

    pub fn signer(&self, now: u64) -> &Key {
        self.0.iter().rfind(|key| key.signs_from <= now).unwrap_or(&self.0[0])
    }

    /// The JWKS. It also has the keys that don't sign yet, or any more.
    pub fn published(&self) -> Value {
        let jwk = |key: &Key| {
            let mut jwk = json!(key.public);
            (jwk["kid"], jwk["alg"], jwk["use"]) = (json!(key.id), json!("ES256"), json!("sig"));
            jwk
        };
        json!({ "keys": self.0.iter().map(jwk).collect::<Vec<_>>() })
    }
}

impl Key {
    fn new(stored: &StoredKey) -> Result<Self> {
        let pair = EcdsaKeyPair::from_pkcs8(&ES256, &stored.pkcs8.0);
        let pair = pair.map_err(|_| anyhow!("a key is damaged, or is not for P-256"))?;
        let public = PublicKey(pair.public_key().as_ref().try_into()?);
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(&stored.pkcs8.0);
        let for_nonces = secret.expand(&[b"nsgx nonce key v1"], hmac::HMAC_SHA256)?.into();
        let id = encode(digest(&SHA256, &serde_json::to_vec(&public)?));
        Ok(Self { id, signs_from: stored.signs_from, pair, public, for_nonces })
    }

    /// A JWT with these claims.
    pub fn sign(&self, claims: &[u8]) -> Result<String> {
        let header = format!(r#"{{"alg":"ES256","typ":"JWT","kid":"{}"}}"#, self.id);
        let signed = [encode(header), encode(claims)].join(".");
        let signature = self.pair.sign(&SystemRandom::new(), signed.as_bytes())?;
        Ok([signed, encode(signature)].join("."))
    }
}

fn read(path: &Path) -> Result<Stored> {
    let name = path.display();
    let text = read_text(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => anyhow!("{name} is missing; make it with: nsgx rotate-keys {name}"),
        _ => anyhow!("cannot read {name}: {error}"),
    })?;
    // Serde's own message could quote a key.
    let wrong = |_| anyhow!("{name} is not a whole file of keys, as nsgx rotate-keys writes it");
    let file: Value = serde_json::from_str(&text).map_err(wrong)?;
    if let Some(version) = file["version"].as_u64() {
        ensure!(
            version == VERSION,
            "{name} has version {version}, wanted {VERSION}; a newer one needs a newer nsgx"
        );
    }
    let mut stored: Stored = serde_json::from_value(file).map_err(wrong)?;
    ensure!(!stored.keys.is_empty(), "{name} has no key");
    stored.keys.sort_by_key(|key| key.signs_from);
    Ok(stored)
}

/// Adds a key, and drops those that no token needs any more. Says what it did.
pub fn rotate(path: &Path, now: u64, delay: u64) -> Result<String> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().context("a file of keys needs a name")?;
    let cannot_write = || format!("cannot write {}", path.display());
    // Or two rotations at once would lose a key that may have been published.
    let lock = File::open(folder).with_context(cannot_write)?;
    lock.lock().with_context(cannot_write)?;

    // A link that leads nowhere is not a missing file: its keys may be on a volume that is not mounted.
    let old = path.symlink_metadata().ok();
    let mut keys = if old.is_some() { read(&path)?.keys } else { Vec::new() };
    let dropped =
        keys.iter().rposition(|key| key.signs_from.saturating_add(KEPT) <= now).unwrap_or(0);
    keys.drain(..dropped);
    let signs_from = if old.is_some() { now + delay } else { now };
    let new = StoredKey {
        signs_from,
        pkcs8: Bytes(EcdsaKeyPair::generate(&ES256)?.to_pkcs8v1()?.as_ref().into()),
    };
    let id = Key::new(&new)?.id;
    keys.push(new);

    let write = || -> Result<()> {
        // Only its owner can read a new one.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        if let Some(old) = &old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.as_file().set_permissions(old.permissions())?;
        }
        writeln!(file, "{:#}", json!(Stored { version: VERSION, keys }))?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(lock.sync_all()?)
    };
    write().with_context(cannot_write)?;
    Ok(format!("the key {id} signs from {}; dropped {dropped} older", show_time(signs_from)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_published_before_it_signs_and_until_its_tokens_have_lapsed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys");
        let ids = |now| {
            rotate(&path, now, 600).unwrap();
            Keys::read(&path).unwrap().0.into_iter().map(|key| key.id).collect::<Vec<_>>()
        };
        let (first, second) = (ids(1000), ids(5000));
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!((second.len(), &second[0]), (2, &first[0]));
        let signers = [0, 5599, 5600].map(|now| Keys::read(&path).unwrap().signer(now).id.clone());
        assert_eq!(signers, [0, 0, 1].map(|at| second[at].clone()));

        assert_eq!(ids(5600 + KEPT - 1)[0], first[0]);
        assert_eq!(ids(5600 + KEPT)[0], second[1]);
    }
}
