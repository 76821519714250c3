//! What running tasks print, report and submit, kept in memory for whoever looks.

mod logs;
mod parents;
mod progress;

pub use logs::{Chunk, Cursor, Logs, Piece, Stream, TAIL, Watch, Writer};
pub use parents::{Parent, Parents};
pub use progress::{Progress, Reports};

#[derive(Default)]
pub struct Live {
    pub logs: Logs,
    pub parents: Parents,
    pub progress: Reports,
}
