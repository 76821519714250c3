//! The options that every command takes.

use std::path::PathBuf;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Options of every command")]
pub struct GlobalOptions {
    /// The settings [default: ./pool.toml, else /etc/hotpool/pool.toml]
    #[arg(short, long, global = true, env = "HOTPOOL_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The daemon's Unix socket [default: found from the settings, else /run/hotpool.sock]
    #[arg(long, global = true, env = "HOTPOOL_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The daemon's TCP address, in place of a socket, such as http://127.0.0.1:8640
    #[arg(long, global = true, env = "HOTPOOL_URL", hide_env_values = true)]
    pub url: Option<String>,
    /// A file with the token for --url [default: the token is in $HOTPOOL_TOKEN]
    #[arg(long, global = true, env = "HOTPOOL_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// PEM certificates to trust for an https --url [default: the system's]
    #[arg(long, global = true, env = "HOTPOOL_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Print JSON, one value a line
    #[arg(long, global = true)]
    pub json: bool,
}
