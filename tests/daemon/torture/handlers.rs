//! What runs the tasks, and the receiver of their callbacks.
//!
//! A handler echoes its payload, whose first word says what else it does: `good` succeeds, `bad`
//! fails, `slow` outlasts its timeout, and `busy` gets one 429 from the `url` handler.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use hyper::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;

use crate::harness::{Daemon, Mock, PATIENCE};
use crate::ledger::Ledger;

/// A slow task runs until it is killed, or its worker is told to cancel it, or the test is gone.
const RUN: &str = r#"run() {
    [ "${2#slow}" = "$2" ] || echo "cancel $1" >> "$3.ledger"
    echo "start $1 $LIFE $VERSION $2" >> "$3.ledger"
    sleep 0.02
    while [ "${2#slow}" != "$2" ] && [ -d stops ]; do
        [ -e "stops/$1.$$" ] && rm "stops/$1.$$" && return 1
        sleep 0.02
    done
    echo "end $1 $LIFE" >> "$3.ledger"
    [ "${2#bad}" = "$2" ]
}"#;
const COMMAND: &str = r#"echo "log of $1" >&2
run "$HOTPOOL_TASK_ID" "$1" command && printf %s "$1""#;
const PROCESS: &str = r#"echo '{"ready":true}'
while read -r line; do
    case $line in '{"cancel":"'*)
        id=${line#*:'"'}; : > "stops/${id%%'"'*}.$$"; continue
    esac
    id=${line#*'"id":"'}; id=${id%%'"'*}
    payload=${line#*'"payload":"'}; payload=${payload%%'"'*}
    {
        printf '{"task":"%s","log":"log of %s"}\n' "$id" "$payload"
        run "$id" "$payload" process && field=output || field=error
        printf '{"id":"%s","%s":"%s"}\n' "$id" "$field" "$payload"
    } &
done"#;

pub fn write_scripts(daemon: &Daemon) {
    std::fs::create_dir(daemon.path("stops")).unwrap();
    daemon.script("command", &format!("{RUN}\n{COMMAND}"));
    daemon.script("process", &format!("{RUN}\n{PROCESS}"));
}

/// Serves a `url` handler or a gate. A request through a gate is known by its body.
pub fn downstream(ledger: Ledger) -> Mock {
    let refused = Mutex::new(HashSet::new());
    Mock::start(move |headers, body| {
        let payload = String::from_utf8(body.to_vec()).unwrap();
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap());
        let id = header("hotpool-task-id").unwrap_or(&payload);
        let [life, version] = ["life", "version"].map(|name| header(name).unwrap());
        if payload.starts_with("busy") && refused.lock().insert(id.to_owned()) {
            return (StatusCode::TOO_MANY_REQUESTS, body);
        }
        let is_slow = payload.starts_with("slow");
        if is_slow {
            ledger.note(format!("cancel {id}"));
        }
        ledger.note(format!("start {id} {life} {version} {payload}"));
        if is_slow {
            sleep(PATIENCE / 4);
            return (StatusCode::OK, body);
        }
        sleep(Duration::from_millis(20));
        ledger.note(format!("end {id} {life}"));
        (if payload.starts_with("bad") { StatusCode::BAD_REQUEST } else { StatusCode::OK }, body)
    })
}

/// By task, the `webhook-id` and the body of each delivery that was taken.
pub type Deliveries = Arc<Mutex<HashMap<String, Vec<(String, Value)>>>>;

/// Takes callbacks, but refuses the first of each task that has failed.
pub fn receiver(deliveries: Deliveries) -> Mock {
    let refused = Mutex::new(HashSet::new());
    Mock::start(move |headers, body| {
        let outcome: Value = serde_json::from_slice(&body).unwrap();
        let id = outcome["id"].as_str().unwrap().to_owned();
        if outcome["task"]["state"] == "failed" && refused.lock().insert(id.clone()) {
            return StatusCode::INTERNAL_SERVER_ERROR;
        }
        let webhook_id = headers["webhook-id"].to_str().unwrap().to_owned();
        deliveries.lock().entry(id).or_default().push((webhook_id, outcome));
        StatusCode::OK
    })
}
