//! What running tasks print and report, kept in memory for whoever looks.

mod logs;
mod progress;

pub use logs::{Chunk, Cursor, Logs, Piece, Stream, TAIL, Watch, Writer};
pub use progress::Reports;

#[derive(Default)]
pub struct Live {
    pub logs: Logs,
    pub progress: Reports,
}
