//! `hotpool socket`, which lets other programs find the daemon as the command line does.

use std::os::unix::ffi::OsStrExt;

use anyhow::Result;

use super::client::Client;
use super::exit::Exit;
use super::options::GlobalOptions;
use super::term;

pub async fn run(options: &GlobalOptions) -> Result<()> {
    let Client::Unix(socket) = Client::find(options).await? else {
        return Err(Exit::Usage.because("a daemon that is named by --url has no socket here"));
    };
    let socket = std::path::absolute(socket)?;
    if options.json {
        return Ok(term::json(&serde_json::json!({ "socket": socket.to_string_lossy() }))?);
    }
    Ok(term::output(&[socket.as_os_str().as_bytes(), b"\n"].concat())?)
}
