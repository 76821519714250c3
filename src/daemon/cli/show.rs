//! `hotpool show`

use anyhow::Result;
use hyper::Method;

use super::client::{Client, segment};
use super::exit::Exit;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{StateName, Task};

/// Show a task: its state, input, times, error and stderr
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool show ID
  hotpool show ID --output > result.bin
  hotpool show ID --payload")]
pub struct Args {
    /// The task's id
    id: String,
    /// Print its output and nothing else
    #[arg(short, long, conflicts_with = "json")]
    output: bool,
    /// Print its payload and nothing else
    #[arg(short, long, conflicts_with_all = ["json", "output"])]
    payload: bool,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let path = format!("/v1/tasks/{}", segment(&args.id));
    if args.payload {
        let payload = client.send(Method::GET, &format!("{path}/payload"), &[], Vec::new()).await?;
        return Ok(term::output(&payload.bytes().await?)?);
    }
    let task: Task = client.get(&path).await?;
    if args.output {
        let output = client.send(Method::GET, &format!("{path}/output"), &[], Vec::new()).await?;
        term::output(&output.bytes().await?)?;
        if task.output_cut {
            return Err(Exit::TaskFailed.because("the output was cut at the pool's max_output"));
        }
        return Ok(());
    }
    if options.json {
        return Ok(term::json(&task)?);
    }
    // Any other task may have ended long after its last attempt did.
    let ended_at =
        task.ended_at.filter(|_| matches!(task.state, StateName::Succeeded | StateName::Failed));
    let ran = task.started_at.zip(ended_at).map(|(from, to)| to.since(from));
    let fields = [
        ("id", Some(task.id)),
        ("pool", Some(task.pool)),
        ("state", Some(task.state.to_string())),
        ("input", task.input),
        ("progress", task.progress.map(|progress| progress.to_string())),
        ("attempts", Some(task.attempts.to_string())),
        ("class", task.class),
        ("key", task.key),
        ("unique", task.unique),
        ("labels", Some(task.labels.join(", ")).filter(|labels| !labels.is_empty())),
        ("callback", task.callback),
        ("accepted", Some(task.accepted_at.to_string())),
        ("due", task.due_at.map(|at| at.to_string())),
        ("started", task.started_at.map(|at| at.to_string())),
        ("ended", task.ended_at.map(|at| at.to_string())),
        ("ran", ran.map(|ran| term::seconds(ran.as_secs_f64()))),
        ("output", task.output_cut.then(|| "cut at max_output".into())),
        ("error", task.error),
    ];
    for (name, value) in fields {
        if let Some(value) = value {
            term::say(&format!("{name:9} {}", term::line(&value)))?;
        }
    }
    if let Some(stderr) = task.stderr.filter(|text| !text.is_empty()) {
        term::say(&format!("stderr{}", term::indented(&stderr)))?;
    }
    Ok(())
}
