//! What the daemon promises on either backend. Each test is written once, and runs on the journal
//! and on NATS.

/// Makes two tests of each function: `journal::NAME` and `nats::NAME`.
macro_rules! on_both_backends {
    ($($test:ident,)*) => {
        mod journal {
            $(#[test]
            fn $test() {
                super::$test(super::Backend::Journal)
            })*
        }
        mod nats {
            $(#[test]
            #[ignore = "needs nats-server"]
            fn $test() {
                super::$test(super::Backend::Nats)
            })*
        }
    };
}

mod adaptive;
pub mod backend;
mod batches;
mod bulk;
mod callbacks;
mod cancel;
mod follow_ups;
mod idempotency;
pub mod keys;
mod limits;
mod logs;
mod options;
mod pause;
mod restarts;
mod retries;
mod search;
mod states;
mod tokens;
pub mod unique;
