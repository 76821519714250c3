//! A TCP connection that can tell, once it has broken, whether the peer read what was last sent.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// How soon after a request a reset must come, beyond a round trip, to be taken for a server that
/// was closing the connection as idle. A later one may be a proxy that gave up on the request.
const PROMPT: Duration = Duration::from_millis(100);

/// The size of the TLS record with which a server says that it is closing.
const CLOSE_NOTIFY: usize = 31;

/// One copy carries the bytes, and another is kept to ask about them.
#[derive(Clone)]
pub struct Socket(Arc<Inner>);

struct Inner {
    state: Mutex<Traffic>,
    /// How long it took to connect, which is at least a round trip.
    round_trip: Duration,
    /// The most that the peer can send without having begun a reply.
    farewell: usize,
}

struct Traffic {
    stream: TcpStream,
    /// The bytes of the present request that have been written, and when the first were.
    written: usize,
    first_write: Option<Instant>,
    /// The bytes that have come since the request began.
    received: usize,
    /// The first error, if the connection has had one. A reset that follows the peer's orderly
    /// close is a broken pipe.
    error: Option<ErrorKind>,
}

impl Socket {
    pub fn new(stream: TcpStream, round_trip: Duration, is_tls: bool) -> Self {
        let state =
            Mutex::new(Traffic { stream, written: 0, received: 0, first_write: None, error: None });
        Self(Arc::new(Inner { state, round_trip, farewell: if is_tls { CLOSE_NOTIFY } else { 0 } }))
    }

    pub fn begin_request(&self) {
        let mut traffic = self.0.state.lock();
        (traffic.written, traffic.received, traffic.first_write) = (0, 0, None);
    }

    /// Whether the peer closed the connection without reading the request.
    ///
    /// A peer's orderly close acknowledges all that it had received, so a request that is still
    /// unacknowledged came too late. A peer that closes with bytes unread sends a reset instead.
    /// So does one that aborts on purpose, and a reset acknowledges nothing, even what was read. So
    /// a reset counts only where closing as idle explains it: promptly, with no reply begun, on a
    /// connection that was `reused`.
    pub async fn left_unread(&self, reused: bool) -> bool {
        let (written, received, first_write) = {
            let traffic = self.0.state.lock();
            (traffic.written, traffic.received, traffic.first_write)
        };
        let Some(first_write) = first_write else { return true };
        let may_be_idle = reused && received <= self.0.farewell;
        let deadline = first_write + PROMPT + self.0.round_trip;
        loop {
            let prompt = Instant::now() < deadline;
            let (error, unacknowledged) = self.0.state.lock().inspect();
            if unacknowledged >= written && matches!(error, None | Some(ErrorKind::BrokenPipe)) {
                return true;
            }
            if error.is_some() || !prompt || !may_be_idle {
                return error.is_some() && prompt && may_be_idle;
            }
            // A server may shut its side first, and close with the request unread a moment later.
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

impl Traffic {
    fn note(&mut self, error: &io::Error) {
        self.error.get_or_insert(error.kind());
    }

    /// The connection's first error, and the bytes that the peer has not acknowledged.
    fn inspect(&mut self) -> (Option<ErrorKind>, usize) {
        let unacknowledged = unacknowledged(&self.stream);
        if let Ok(Some(error)) = self.stream.take_error() {
            self.note(&error);
        }
        (self.error, unacknowledged)
    }
}

/// The bytes written to a socket that have yet to reach its peer.
pub fn unacknowledged(socket: &impl AsFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: The descriptor is open, and this request writes one int. On a socket, TIOCOUTQ is
    // SIOCOUTQ.
    #[expect(unsafe_code)]
    unsafe {
        libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes)
    };
    bytes as usize
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut traffic = self.0.state.lock();
        let before = buffer.filled().len();
        let read = ready!(Pin::new(&mut traffic.stream).poll_read(cx, buffer));
        traffic.received += buffer.filled().len() - before;
        Poll::Ready(read.inspect_err(|error| traffic.note(error)))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut traffic = self.0.state.lock();
        let written = ready!(Pin::new(&mut traffic.stream).poll_write_vectored(cx, slices));
        let written = written.inspect_err(|error| traffic.note(error))?;
        traffic.written += written;
        traffic.first_write.get_or_insert_with(Instant::now);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// The connection closes when it is dropped. A FIN before that would count as a byte unread.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
