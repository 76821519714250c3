//! The start of a connection to a port that speaks TLS.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::reply::Json;
use super::request::bad;

/// The longest that a handshake may take, however its bytes trickle in.
const PATIENCE: Duration = Duration::from_secs(10);

/// Fails if the client stalls, or speaks something else.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    tls: TlsAcceptor,
    stream: S,
) -> io::Result<TlsStream<BufReader<S>>> {
    let handshake = async {
        let mut stream = BufReader::with_capacity(1, stream);
        // A method's name is in capitals, and TLS starts with a control character.
        if stream.fill_buf().await?.first().is_some_and(u8::is_ascii_uppercase) {
            refuse_plain(&mut stream).await?;
            return Err(io::ErrorKind::InvalidData.into());
        }
        tls.accept(stream).await
    };
    tokio::time::timeout(PATIENCE, handshake).await?
}

/// Tells a client of plain HTTP its mistake, which it could not read from a TLS alert.
async fn refuse_plain(stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let body = Json(bad("this port speaks TLS: use https://")).to_vec();
    let head = format!(
        "HTTP/1.1 400 Bad Request\r\ncontent-type: application/problem+json\r\n\
         connection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), &body].concat()).await
}
