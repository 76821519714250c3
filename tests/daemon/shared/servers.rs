//! The ways in which people set up NATS, and sign in to it.

use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use serde_json::{Value, json};

use super::nats::program;
use super::{Nats, TASKS, file, join};
use crate::harness::Daemon;

const CAT: &str = "workers = 1\ncommand = ['cat']";

fn is_2_9() -> bool {
    let version = Command::new(program()).arg("-v").output().unwrap().stdout;
    String::from_utf8_lossy(&version).contains("v2.9.")
}

fn runs_a_task(daemon: &Daemon) {
    assert_eq!(daemon.wait(&daemon.submit("p", "x"))["state"], "succeeded");
}

#[test]
#[ignore = "needs nats-server"]
fn a_lone_server_with_a_cluster_name_is_no_cluster() {
    runs_a_task(&join(&Nats::with_config("cluster { name: alone }"), CAT));
}

#[test]
#[ignore = "needs nats-server"]
fn a_leaf_node_with_a_jetstream_of_its_own_holds_a_pool() {
    let mut hub = Nats::new(1);
    let listen = format!("{}:17422", hub.host);
    let config = format!("jetstream {{ domain: hub }}\nleafnodes {{ listen: \"{listen}\" }}");
    std::fs::write(hub.dir.path().join("config"), config).unwrap();
    hub.serve(0, &["-c", "config"]);
    let remote = format!("leafnodes {{ remotes [{{ url: \"nats://{listen}\" }}] }}");
    let leaf = Nats::with_config(&format!("jetstream {{ domain: leaf }}\n{remote}"));
    runs_a_task(&join(&leaf, CAT));
}

/// Starts a daemon with a wrong secret, and then with the right one.
fn signs_in(nats: &Nats, key: &str, [wrong, right]: [&str; 2]) {
    let mut daemon = Daemon::new(&file(nats, CAT).replace("ack_wait", &format!("{key}\nack_wait")));
    daemon.write("secret", wrong);
    daemon.serve();
    assert!(daemon.wait_log("cannot connect to NATS").contains("authorization violation"));
    daemon.post(TASKS, "x").expect(503);
    daemon.write("secret", right);
    daemon.restart();
    runs_a_task(&daemon);
    assert!(!daemon.log().contains(wrong) && !daemon.log().contains(right));
}

#[test]
#[ignore = "needs nats-server"]
fn a_daemon_signs_in_with_a_token() {
    let mut nats = Nats::new(1);
    nats.serve(0, &["--auth", "the-right-token"]);
    signs_in(&nats, "password.file = 'secret'", ["a-wrong-token", "the-right-token\n"]);
}

/// A JWT in which `issuer` says something of `subject`.
fn claim(issuer: &KeyPair, subject: &KeyPair, kind: &str, mut says: Value) -> String {
    (says["type"], says["version"]) = (kind.into(), 2.into());
    let (iss, sub) = (issuer.public_key(), subject.public_key());
    let body = json!({ "iss": iss, "sub": sub, "name": kind, "iat": 1, "nats": says });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), body];
    let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[test]
#[ignore = "needs nats-server"]
fn a_daemon_signs_in_with_a_creds_file_and_needs_only_the_manuals_subjects() {
    let operator = KeyPair::new_operator();
    let [account, system, stranger] = [(); 3].map(|()| KeyPair::new_account());
    let open = json!({ "subs": -1, "data": -1, "payload": -1 });
    let mut limits = open.clone();
    for limit in ["conn", "disk_storage", "streams", "consumer"] {
        limits[limit] = (-1).into();
    }
    let nats = Nats::with_config(&format!(
        "operator: {}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {1}: {}, {}: {} }}",
        claim(&operator, &operator, "operator", json!({})),
        system.public_key(),
        claim(&operator, &system, "account", json!({ "limits": open })),
        account.public_key(),
        claim(&operator, &account, "account", json!({ "limits": limits })),
    ));
    let creds = [&stranger, &account].map(|issuer| {
        let (user, mut rights) = (KeyPair::new_user(), open.clone());
        let subjects = json!({ "allow": ["hotpool.p.>", "$JS.API.>", "$JS.ACK.>", "_INBOX.>"] });
        (rights["pub"], rights["sub"]) = (subjects.clone(), subjects);
        let block =
            |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n");
        block("NATS USER JWT", claim(issuer, &user, "user", rights))
            + &block("USER NKEY SEED", user.seed().unwrap())
    });
    signs_in(&nats, "credentials = 'secret'", [&creds[0], &creds[1]]);
}

#[test]
#[ignore = "needs nats-server"]
fn the_manuals_single_server_syncs_every_write() {
    let manual = include_str!("../../../docs/shared.md");
    let line = manual.lines().find(|line| line.contains("sync_interval")).unwrap();
    let config = line.split('\'').nth(1).unwrap();
    if is_2_9() {
        // The manual says that this version has no such setting.
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config"), config).unwrap();
        let check =
            Command::new(program()).args(["-t", "-c", "config"]).current_dir(&folder).output();
        return assert!(!check.unwrap().status.success());
    }
    let mut nats = Nats::new(1);
    std::fs::write(nats.dir.path().join("config"), config).unwrap();
    nats.serve(0, &["-c", "config", "-m", "18222"]);
    runs_a_task(&join(&nats, CAT));
    assert_eq!(nats.monitor("jsz")["config"]["sync_always"], true);
}

#[test]
#[ignore = "needs nats-server"]
fn only_a_cluster_of_2_9_refuses_totals_keys_and_names_and_it_runs_a_pool_that_has_none() {
    let nats = Nats::cluster();
    let mut daemon = join(&nats, CAT);
    let with = |setting| file(&nats, &format!("{setting}\n{CAT}"));
    let is_refusal = |text: String| text.contains("NATS 2.9.") && text.contains("upgrade NATS");
    assert_eq!(is_refusal(daemon.post(&format!("{TASKS}?unique=n"), "x").text()), is_2_9());
    for setting in ["total_workers = 1", "total_rate = '9/s'", "per_key = 1"] {
        assert_eq!(is_refusal(daemon.reconfigure(&with(setting)).text()), is_2_9(), "{setting}");
        runs_a_task(&daemon);
    }
    // A daemon starts before it knows its NATS, so then it is the pool that refuses.
    daemon.restart();
    let pool = daemon.wait_pool("p", |pool| pool["shared"]["connected"] == true);
    assert_eq!(is_refusal(pool["shared"]["error"].to_string()), is_2_9());
    assert_eq!(is_refusal(daemon.post(TASKS, "x").text()), is_2_9());
    daemon.reconfigure(&with("")).expect(200);
    runs_a_task(&daemon);
}
