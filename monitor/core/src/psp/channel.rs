//! The encrypted channel to the PSP, under VMPCK0.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use nsgx_abi::snp::message::{AUTHENTICATED_OFFSET, Header};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Hardware;

/// Owns the key and the sequence number, so that no nonce can be used twice.
pub struct Channel {
    cipher: Aes256Gcm,
    /// The number of the next request. After an exchange has failed there is none: the monitor
    /// can't tell whether the PSP saw it.
    sequence: Option<u64>,
}

impl Channel {
    pub fn new(vmpck0: &[u8; 32]) -> Self {
        Self { cipher: Aes256Gcm::new(vmpck0.into()), sequence: Some(1) }
    }

    /// Sends a request of type `kind` and returns the PSP's authentic response to that request.
    pub fn exchange<Request, Response>(
        &mut self,
        cpu: &impl Hardware,
        kind: u8,
        mut request: Request,
    ) -> Option<Response>
    where
        Request: FromBytes + IntoBytes + Immutable,
        Response: FromBytes + IntoBytes,
    {
        let sequence = self.sequence.take()?;
        let (reply, next) = (sequence.checked_add(1)?, sequence.checked_add(2)?);

        // Both directions are processed in private memory, where the host can't look or interfere.
        let mut header = Header::new(0, sequence, kind, size_of::<Request>().try_into().ok()?);
        let (nonce, plain) = (header.nonce().into(), request.as_mut_bytes().into());
        header.tag =
            self.cipher.encrypt_inout_detached(&nonce, associated(&header)?, plain).ok()?.into();
        let (mut found, mut response) = (Header::new_zeroed(), Response::new_zeroed());
        let parts = [found.as_mut_bytes(), response.as_mut_bytes()];
        cpu.send_to_psp([header.as_bytes(), request.as_bytes()], parts).then_some(())?;

        // Only the tag is taken from the host. It holds only if the PSP wrote the header we expect.
        let size = size_of::<Response>().try_into().ok()?;
        let header = Header::new(0, reply, kind.checked_add(1)?, size);
        let (nonce, sealed) = (header.nonce().into(), response.as_mut_bytes().into());
        self.cipher
            .decrypt_inout_detached(&nonce, associated(&header)?, sealed, &found.tag.into())
            .ok()?;
        self.sequence = Some(next);
        Some(response)
    }
}

fn associated(header: &Header) -> Option<&[u8]> {
    header.as_bytes().get(AUTHENTICATED_OFFSET..)
}
