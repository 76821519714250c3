//! A connection's bytes, and whether its client is still there.
//!
//! The end of a client's input says little: `nc -N` ends it and then waits for the answer. A Unix
//! socket tells the two apart, since only a closed one refuses a write of nothing. TCP refuses only
//! after real bytes have drawn a reset, so such a client is sent bytes that change nothing: the
//! first ones of the status line, ahead of the rest, or a space before the next line of a stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::connection::{Client, Transport, Turn};

/// How every answer begins.
const STATUS_START: &[u8] = b"HTTP/1.";
/// hyper doubles its buffer whenever a read fills it, so reads stay just short of 16 KiB.
const MAX_READ: u64 = 16_000;
/// How often a waiting client whose input has ended is checked.
const CHECK: Duration = Duration::from_millis(100);

pub struct Socket<'a, S> {
    stream: &'a mut S,
    client: &'a Client,
    /// A byte that was read in search of the input's end.
    peeked: Option<u8>,
    /// Present once the input has ended.
    checks: Option<Interval>,
    checks_made: u64,
    /// The bytes of [`STATUS_START`] that the client has, and that hyper has yet to write.
    sent_ahead: usize,
}

impl<'a, S: AsyncRead + AsyncWrite + Unpin> Socket<'a, S> {
    pub fn new(stream: &'a mut S, client: &'a Client) -> Self {
        Self { stream, client, peeked: None, checks: None, checks_made: 0, sent_ahead: 0 }
    }

    /// Fails once the client has gone. It is called only when all earlier output has been written.
    fn check_client(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if self.peeked.is_none() && self.checks.is_none() {
            let mut byte = [0];
            let mut buffer = ReadBuf::new(&mut byte);
            if Pin::new(&mut *self.stream).poll_read(cx, &mut buffer)?.is_pending() {
                return Ok(());
            }
            self.peeked = buffer.filled().first().copied();
            if self.peeked.is_some() {
                // hyper may be waiting for that very byte.
                cx.waker().wake_by_ref();
            } else {
                let checks = self.checks.insert(interval_at(Instant::now() + CHECK, CHECK));
                checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            }
        }
        while self.checks.as_mut().is_some_and(|checks| checks.poll_tick(cx).is_ready()) {
            self.checks_made += 1;
            // The status line has few bytes to spare, so the probes grow further apart.
            if self.client.transport == Transport::Tcp && self.checks_made.is_power_of_two() {
                self.probe(cx)?;
            }
        }
        self.try_write(cx, &[]).map(drop)
    }

    fn probe(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if self.client.turn() == Turn::DaemonLine {
            self.client.probe_wanted.notify_one();
        } else if let Some(byte) = STATUS_START.get(self.sent_ahead) {
            self.sent_ahead += self.try_write(cx, &[*byte])?;
        }
        Ok(())
    }

    fn try_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> io::Result<usize> {
        match Pin::new(&mut *self.stream).poll_write(cx, bytes) {
            Poll::Ready(written) => written,
            Poll::Pending => Ok(0),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let peeked = self.peeked.take();
        buffer.put_slice(peeked.as_slice());
        let read = Pin::new(&mut (&mut *self.stream).take(MAX_READ)).poll_read(cx, buffer)?;
        if peeked.is_some() { Poll::Ready(Ok(())) } else { read.map(Ok) }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Socket<'_, S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.sent_ahead > 0 {
            let skipped = self.sent_ahead.min(slices.iter().map(|slice| slice.len()).sum());
            self.sent_ahead -= skipped;
            return Poll::Ready(Ok(skipped));
        }
        let written = ready!(Pin::new(&mut *self.stream).poll_write_vectored(cx, slices));
        self.client.mark_active();
        Poll::Ready(written)
    }

    /// Otherwise hyper would copy each answer into a buffer that it never shrinks.
    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes whenever it is polled with nothing left to write.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.client.turn() != Turn::Client {
            self.check_client(cx)?;
        }
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
