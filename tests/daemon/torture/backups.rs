//! Backups that are taken amid everything else.

use serde_json::json;

use super::run::Run;
use crate::harness::Daemon;
use crate::ledger::serve;

/// Takes a backup and restores it. It must hold every task and outcome that was known before.
pub fn check(run: &Run) {
    let known = run.told.lock().clone();
    let backup = run.insist("GET", "/v1/backup", "").expect(200).body;
    // With no pools, it runs nothing and delivers nothing.
    let mut restored = Daemon::new("[pools]\n");
    std::fs::create_dir(restored.path(".hotpool")).unwrap();
    restored.write(".hotpool/journal.db", backup);
    serve(&mut restored, 0);
    for known in known.chunks(5000) {
        let ids = Vec::from_iter(known.iter().map(|told| &told.id));
        let request = json!({ "ids": ids, "wait": "0s" }).to_string();
        let lines = restored.post("/v1/outcomes", request).expect(200).lines();
        assert_eq!(lines.len(), known.len());
        for (told, line) in known.iter().zip(lines) {
            assert!(line["task"].is_object(), "the backup lacks {}", told.id);
            if let Some((seen, _)) = &told.outcome {
                assert_eq!(&line["task"], seen, "the backup has another outcome");
            }
        }
    }
    assert!(!restored.log().contains("damaged"));
    run.count("backups");
}
