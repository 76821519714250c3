//! Prints what NATS holds of a pool, to show why its backlog stands still.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::Nats;

/// The most messages that are printed of one stream.
const MOST: usize = 100;

impl Nats {
    /// The first stored message that a request finds: its number, and its text without a payload.
    fn read(&self, stream: &str, which: Value) -> Option<(u64, String)> {
        let found = self.call(&format!("STREAM.MSG.GET.hotpool~p~{stream}"), &which);
        let (message, seq) = (&found["message"], found["message"]["seq"].as_u64()?);
        let body = STANDARD.decode(message["data"].as_str()?).ok()?;
        let head = String::from_utf8_lossy(&body).lines().next()?.to_owned();
        eprintln!("{stream} {seq} {} {}: {head}", message["time"], message["subject"]);
        Some((seq, head))
    }

    pub fn print_contents(&self) {
        eprintln!("--- NATS contents ---");
        for stream in ["tasks", "notes", "lines"] {
            let info = self.stream(&format!("hotpool~p~{stream}"));
            eprintln!("{stream}: {} {} {}", info["state"], info["cluster"], info["error"]);
        }
        eprintln!("{}", self.call("CONSUMER.INFO.hotpool~p~tasks.default", &json!({})));
        for stream in ["lines", "tasks"] {
            let mut from = 1;
            for _ in 0..MOST {
                let which = json!({ "seq": from, "next_by_subj": ">" });
                let Some((seq, head)) = self.read(stream, which) else { break };
                for id in head.split("\"id\":\"").skip(1).filter_map(|it| it.split('"').next()) {
                    self.print_notes(id);
                }
                from = seq + 1;
            }
        }
    }

    fn print_notes(&self, id: &str) {
        let (subject, mut from) = (format!("hotpool.p.notes.{id}"), 1);
        while let Some((seq, _)) =
            self.read("notes", json!({ "seq": from, "next_by_subj": subject }))
        {
            from = seq + 1;
        }
    }
}
