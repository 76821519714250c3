//! A client's connection, and whether the client is still there.

use std::io;
use std::os::fd::AsFd;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use rustix::io::ioctl_fionread;
use rustix::net::sockopt::{set_socket_linger, socket_error};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, Ready};
use tokio::net::{TcpStream, UnixStream};

use super::http1::{Input, Output};
use crate::daemon::handler::http::unacknowledged;

/// tokio takes the end of the input for urgent data, and reports it although bytes before it are
/// unread. Urgent data itself is never reported, since the socket was not registered for it.
const INPUT_ENDED: Interest = Interest::PRIORITY;

/// With less than this unread, a socket's receive buffer is not full.
const MAY_BE_FULL: u64 = 16 * 1024;

pub trait Stream: AsyncRead + AsyncWrite + AsFd + Unpin + Send + Sync + 'static {
    fn ready(&self, interest: Interest) -> impl Future<Output = io::Result<Ready>> + Send;
}

impl Stream for TcpStream {
    fn ready(&self, interest: Interest) -> impl Future<Output = io::Result<Ready>> {
        self.ready(interest)
    }
}

impl Stream for UnixStream {
    fn ready(&self, interest: Interest) -> impl Future<Output = io::Result<Ready>> {
        self.ready(interest)
    }
}

pub struct Client<S> {
    pub stream: S,
    pub input: Input,
    pub output: Output,
    /// Whether it has the first byte of its next reply already.
    is_ahead: bool,
    resets: bool,
    /// The bytes that the kernel had yet to deliver, when that was last asked.
    in_kernel: usize,
}

impl<S: Stream> Client<S> {
    pub fn new(stream: S) -> Self {
        let (input, output) = Default::default();
        Self { stream, input, output, is_ahead: false, resets: false, in_kernel: 0 }
    }

    /// Chooses whether a close is a reset. Where only the close ends a reply, nothing else can tell
    /// the client that the reply is not whole.
    pub fn reset_on_close(&mut self, resets: bool) {
        if std::mem::replace(&mut self.resets, resets) != resets {
            let _ = set_socket_linger(&self.stream, resets.then_some(Duration::ZERO));
        }
    }

    pub fn resets_on_close(&self) -> bool {
        self.resets
    }

    /// Ends once a client that waits for a reply has gone.
    ///
    /// The end of its input does not show that, since `nc -N` ends it and waits. So it is sent the
    /// letter with which every reply begins, which a closed socket refuses.
    pub async fn hung_up(&mut self) {
        let _ = self.stream.ready(INPUT_ENDED).await;
        if self.send_first_letter().await.is_ok() {
            let _ = self.stream.ready(Interest::ERROR).await;
        }
    }

    /// Whether a client whose upload was kept waiting is known to have gone.
    ///
    /// The end of its input is stuck behind the rest of the body, which its kernel goes on sending
    /// after a close. The first letter of the reply makes that kernel reset the connection instead.
    /// From this machine the reset comes at once, and from another it leaves the request unfinished.
    pub async fn has_left_mid_upload(&mut self) -> bool {
        ioctl_fionread(&self.stream).is_ok_and(|unread| unread >= MAY_BE_FULL)
            && (self.send_first_letter().await.is_err() || socket_error(&self.stream) != Ok(Ok(())))
    }

    async fn send_first_letter(&mut self) -> io::Result<()> {
        if !self.is_ahead {
            self.stream.write_all(b"H").await?;
            self.is_ahead = true;
        }
        Ok(())
    }

    pub fn has_ended_input(&self) -> bool {
        self.stream.ready(INPUT_ENDED).now_or_never().is_some()
    }

    /// Whether a client that has had no byte of its reply seems to have gone. One that had only
    /// ended its input when it waited is known by now.
    pub fn seems_gone(&self) -> bool {
        if self.is_ahead { self.has_failed() } else { self.has_ended_input() }
    }

    pub fn has_failed(&self) -> bool {
        self.stream.ready(Interest::ERROR).now_or_never().is_some()
    }

    /// The bytes that the kernel has delivered since the last call, at least. It takes no more from
    /// the gate until a third of its buffer is free, which can take a steady reader a minute.
    pub fn newly_received(&mut self) -> usize {
        let left = unacknowledged(&self.stream);
        std::mem::replace(&mut self.in_kernel, left).saturating_sub(left)
    }

    /// Writes all of the output, and adds the bytes that went to `moved`.
    pub fn poll_write(&mut self, moved: &mut usize, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_ahead && !self.output.is_written() {
            self.is_ahead = false;
            self.output.skip_byte();
        }
        self.output.poll_write(&mut self.stream, moved, cx)
    }
}
