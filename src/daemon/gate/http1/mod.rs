//! Where HTTP/1 messages begin and end (RFC 9112), for a gateway. `httparse` does the parsing.
//!
//! hyper's server cannot pass on an interim response, nor see a client hang up behind a body that
//! it has not read, and a gate needs both.

mod body;
mod buffer;
mod fields;

pub use body::{Body, Framing};
pub use buffer::{Input, Output};
pub use fields::{Field, Hop, Malformed, elements, field_slots, is_same_name};
