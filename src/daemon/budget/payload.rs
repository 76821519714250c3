//! A new task's payload, which may have to wait for room in its pool.

use bytes::Bytes;

use super::memory::{Budget, Priority, SpillError};
use super::spool::{BLOCK, Spool};

#[derive(Debug)]
pub enum Payload {
    /// In memory, which stays charged until the last copy of the `Bytes` is dropped.
    Held(Bytes),
    /// There was no memory to hold it in.
    Spooled(Box<Spool>),
}

impl Payload {
    pub async fn new(budget: &'static Budget, bytes: Vec<u8>) -> Result<Self, SpillError> {
        let priority = if bytes.len() <= BLOCK { Priority::SmallTask } else { Priority::LargeTask };
        if let Some(charge) = budget.try_charge(bytes.capacity(), priority) {
            return Ok(Self::Held(counted(bytes, charge)));
        }
        let mut spool = Box::new(Spool::new(budget, Priority::Client));
        spool.push(Bytes::from(bytes)).await?;
        Ok(Self::Spooled(spool))
    }

    /// The whole of a request's body.
    pub async fn of_body(mut body: Spool) -> Result<Self, SpillError> {
        if let Some(bytes) = body.take_small() {
            return Self::new(body.budget, bytes).await;
        }
        Ok(match body.budget.try_charge(body.len(), Priority::LargeTask) {
            Some(charge) => Self::Held(counted(body.to_vec().await?, charge)),
            None => Self::Spooled(body.into()),
        })
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Held(bytes) => bytes.len(),
            Self::Spooled(spool) => spool.len(),
        }
    }

    /// The bytes, which may carry a permit. So drop them before waiting for room or loading more.
    pub async fn load(&self) -> Result<Bytes, SpillError> {
        let spool = match self {
            Self::Held(bytes) => return Ok(bytes.clone()),
            Self::Spooled(spool) => spool,
        };
        let load = async {
            // This much is its connection's own, so that a small task never waits behind large ones.
            if spool.len() <= BLOCK {
                return Ok(spool.to_vec().await?.into());
            }
            let permit = spool.budget.permit(spool.len()).await;
            Ok(counted(spool.to_vec().await?, permit))
        };
        Box::pin(load).await
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::Held(Bytes::new())
    }
}

/// Bytes that give back their charge or permit as they are freed.
pub fn counted(bytes: impl AsRef<[u8]> + Send + 'static, count: impl Send + 'static) -> Bytes {
    struct Counted<B, T> {
        bytes: B,
        _count: T,
    }
    impl<B: AsRef<[u8]>, T> AsRef<[u8]> for Counted<B, T> {
        fn as_ref(&self) -> &[u8] {
            self.bytes.as_ref()
        }
    }
    Bytes::from_owner(Counted { bytes, _count: count })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn with_no_memory_left_a_small_payload_goes_on_and_a_large_one_waits_its_turn() {
        let budget = Budget::new(std::env::temp_dir());
        let (mut charge, permit) = (budget.no_charge(), budget.permit(usize::MAX).await);
        while charge.try_grow(BLOCK, Priority::Operator) {}
        let small = Payload::new(budget, vec![1; BLOCK]).now_or_never().unwrap().unwrap();
        assert!(small.load().now_or_never().unwrap().unwrap() == vec![1; BLOCK]);

        let large = Payload::new(budget, vec![2; BLOCK + 1]).await.unwrap();
        assert!(large.load().now_or_never().is_none());
        drop(permit);
        let loaded = large.load().await.unwrap();
        assert!(loaded == vec![2; BLOCK + 1] && budget.try_permit(usize::MAX).is_none());
        drop(loaded);
        assert!(budget.try_permit(usize::MAX).is_some());
    }
}
