//! Sends one result to a callback, signed as Standard Webhooks specifies.

use std::time::{Duration, SystemTime};

use crate::config::CallbackSettings;
use anyhow::Context as _;
use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use ring::hmac;

use super::http::{Endpoint, Response, describe, trouble};
use super::outcome::Outcome;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HOLD: Duration = Duration::from_secs(3600);

/// A reply's body is read only so that its connection can be used again.
const MAX_REPLY: usize = 64 * 1024;

/// A place to send results.
pub struct Callback {
    pub url: String,
    endpoint: Endpoint,
    key: hmac::Key,
}

impl Callback {
    pub fn new(settings: &CallbackSettings) -> anyhow::Result<Self> {
        let mut endpoint = Endpoint::new(&settings.url, settings.ca_file.as_deref())?;
        endpoint.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(Self { url: settings.url.clone(), endpoint, key: key(settings.secret.expose())? })
    }

    /// Makes one delivery. `id` must be the same for every delivery of one message.
    /// The outcome is `Fatal` only if the receiver says that it is gone for good.
    pub async fn send(&self, id: &str, body: Bytes) -> Outcome {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let signature = sign(&self.key, id, timestamp, &body);
        let (Ok(id), Ok(signature)) = (id.parse(), signature.parse()) else {
            return Outcome::Fatal("the message id cannot be sent as a header".into());
        };
        let mut headers = self.endpoint.headers.clone();
        headers.insert("webhook-id", id);
        headers.insert("webhook-timestamp", timestamp.into());
        headers.insert("webhook-signature", signature);

        match self
            .endpoint
            .send(|| headers.clone(), Some(body), MAX_REPLY, None, Some(TIMEOUT))
            .await
        {
            Ok(Response { status, .. }) if status.is_success() => Outcome::Succeeded,
            Ok(Response { status: status @ StatusCode::GONE, .. }) => {
                Outcome::Fatal(describe(status))
            }
            Ok(Response { status, retry_after, .. }) => {
                match trouble(status, retry_after, MAX_HOLD) {
                    Some(hold @ Outcome::Hold(..)) => hold,
                    _ => Outcome::Retry(describe(status)),
                }
            }
            Err(outcome) => outcome,
        }
    }
}

fn key(secret: &str) -> anyhow::Result<hmac::Key> {
    let bytes = match secret.strip_prefix("whsec_") {
        // The decoder's own error would quote a byte of the secret.
        Some(encoded) => (STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok())
            .context("a secret that starts with whsec_ must go on in base64")?,
        None => secret.into(),
    };
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

fn sign(key: &hmac::Key, id: &str, timestamp: u64, body: &[u8]) -> String {
    let mut signer = hmac::Context::with_key(key);
    signer.update(format!("{id}.{timestamp}.").as_bytes());
    signer.update(body);
    format!("v1,{}", STANDARD.encode(signer.sign()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_matches_the_standard_webhooks_test_vector() {
        let key = key("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").unwrap();
        assert_eq!(
            sign(&key, "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, br#"{"test": 2432232314}"#),
            "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
        );
    }
}
