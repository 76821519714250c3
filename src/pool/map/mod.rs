//! Bounded fan-out over an iterator or a stream.

mod fallible;
mod first_error;
mod launch;
mod methods;
mod source;
mod stream;

pub use stream::Map;
