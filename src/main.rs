mod daemon;

fn main() -> anyhow::Result<()> {
    daemon::service::serve("pool.toml".as_ref())
}
