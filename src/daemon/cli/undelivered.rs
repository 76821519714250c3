//! `hotpool undelivered`

use anyhow::Result;

use super::client::{Client, query, segment};
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{MAX_PAGE, PageQuery, Retried, Undelivered, UndeliveredPage};

/// List the outcomes whose delivery to a callback was given up, or send them again
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool undelivered mail
  hotpool undelivered mail --retry")]
pub struct Args {
    /// The pool's name
    pool: String,
    /// Send them all again, each under its old webhook-id
    #[arg(long)]
    retry: bool,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let path = format!("/v1/pools/{}/undelivered", segment(&args.pool));
    if args.retry {
        let done: Retried = client.post(&format!("{path}/retry"), Vec::new()).await?;
        let said = format!("{} to be sent again", term::count(done.retried, "outcome"));
        return Ok(if options.json { term::json(&done) } else { term::say(&said) }?);
    }
    let (mut asked, mut rows) = (PageQuery { limit: Some(MAX_PAGE), after: None }, Vec::new());
    loop {
        let page: UndeliveredPage = client.get(&format!("{path}?{}", query(&asked))).await?;
        for one in &page.undelivered {
            if options.json { term::json(one)? } else { rows.push(row(one)) }
        }
        asked.after = page.next;
        if asked.after.is_none() {
            break;
        }
    }
    if !options.json {
        term::say(&term::table(["TASK", "CALLBACK", "AGE", "ERROR"], &rows))?;
    }
    Ok(())
}

fn row(Undelivered { task, callback, error, given_up_at }: &Undelivered) -> [String; 4] {
    [term::line(task), term::line(callback), term::age(*given_up_at), term::line(error)]
}
