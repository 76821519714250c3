//! The places where a `pool.toml` may lie.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::cli::assert_fails;
use crate::harness::{Daemon, HOTPOOL, run};

/// Answers with the file `version`, as it was when the worker started.
const VERSION: &str = r#"[pools.p]
workers = 1
process = ['sh', '-c', '''v=$(cat version); echo '{"ready":true}'; exec sed -u "s|\"payload\":\"|\"output\":\"$v|"''']
"#;

/// `hotpool ARGS`, as from a shell that has gone to `folder`.
fn from(daemon: &Daemon, folder: impl AsRef<Path>, args: &[&str]) -> Command {
    let (mut command, folder) = (daemon.command(args), daemon.dir().join(folder));
    command.current_dir(&folder).env("PWD", folder);
    command
}

fn serve(daemon: &mut Daemon, folder: impl AsRef<Path>) {
    daemon.spawn(from(daemon, folder, &["serve"]));
    daemon.wait_log("is ready");
}

/// Makes a release, and points `link` at it.
fn deploy(daemon: &Daemon, link: &str, release: &str, config: &str) {
    fs::create_dir_all(daemon.path(release)).unwrap();
    daemon.write(&format!("{release}/pool.toml"), config);
    daemon.write(&format!("{release}/version"), release);
    symlink(release, daemon.path("next")).unwrap();
    fs::rename(daemon.path("next"), daemon.path(link)).unwrap();
}

/// Starts a daemon in `folder` with its state outside the releases, and then deploys another.
fn swapped_under(folder: &str) -> Daemon {
    let mut daemon = Daemon::new("");
    let config = format!("service.state_dir = {:?}\n{VERSION}", daemon.path(".hotpool"));
    deploy(&daemon, "current", "releases/1", &config);
    serve(&mut daemon, folder);
    deploy(&daemon, "current", "releases/2", &config);
    daemon
}

#[test]
fn every_command_works_in_any_folder() {
    let long = ["long".repeat(60), "deep".repeat(40)].join("/");
    for name in [long.as_bytes(), b"caf\xe9 \xff", b"a:b ?#%41 'q\"\n$x"] {
        let (mut daemon, folder) = (Daemon::new(""), OsStr::from_bytes(name));
        fs::create_dir_all(daemon.dir().join(folder)).unwrap();
        let config = "service.listen = '127.0.0.1:0'\n[pools.p]\nworkers = 1\ncommand = ['cat']\n";
        fs::write(daemon.dir().join(folder).join("pool.toml"), config).unwrap();
        serve(&mut daemon, folder);
        let cli = |args: &[&str]| run(from(&daemon, folder, args), "").ok();
        assert_eq!(cli(&["submit", "p", "hi", "--wait"]), "hi");
        assert!(cli(&["set", "p.workers", "2"]).starts_with("p: workers 1 -> 2"));
        for command in ["check", "reload", "status", "list", "dashboard"] {
            assert!(!cli(&[command]).is_empty());
        }
        assert!(daemon.stop().success());
    }
}

#[test]
fn a_folder_too_deep_for_the_journal_is_refused_with_the_remedy() {
    let (daemon, folder) = (Daemon::new(""), "deep/".repeat(100));
    fs::create_dir_all(daemon.path(&folder)).unwrap();
    daemon.write(&format!("{folder}pool.toml"), VERSION);
    for command in ["check", "serve"] {
        assert_fails(
            &run(from(&daemon, &folder, &[command]), ""),
            78,
            "state_dir to a shorter one",
        );
    }
}

#[test]
fn state_inside_a_release_is_refused_with_the_remedy() {
    let daemon = Daemon::new("");
    deploy(&daemon, "current", "v1", VERSION);
    let mut as_systemd_would = daemon.command(&["serve"]);
    as_systemd_would.current_dir(daemon.path("current"));
    for command in [
        daemon.command(&["serve", "--config", "current/pool.toml"]),
        from(&daemon, "current", &["serve"]),
        from(&daemon, "current", &["check"]),
        as_systemd_would,
    ] {
        assert_fails(&run(command, ""), 78, "set state_dir to a folder outside");
    }
    assert!(!daemon.path("v1/.hotpool").exists());
}

#[test]
fn behind_any_other_link_the_daemon_is_found_after_a_swap_and_its_backlog_is_not_left_behind() {
    let mut daemon = Daemon::new("");
    deploy(&daemon, "app", "v1", VERSION);
    serve(&mut daemon, "app");
    deploy(&daemon, "app", "v2", VERSION);
    let cli = |daemon: &Daemon, args: &[&str]| run(from(daemon, "app", args), "");
    cli(&daemon, &["reload", "--restart", "p"]).ok();
    assert_eq!(cli(&daemon, &["submit", "p", "", "--wait"]).ok(), "v2");
    assert!(daemon.stop().success());
    assert_fails(&cli(&daemon, &["serve"]), 78, "v1/.hotpool there");
}

#[test]
fn a_daemon_follows_the_link_that_it_was_started_through() {
    let daemon = swapped_under("current");
    run(from(&daemon, "current", &["reload", "--restart", "p"]), "").ok();
    assert_eq!(run(from(&daemon, "current", &["submit", "p", "", "-w"]), "").ok(), "releases/2");
}

#[test]
fn a_daemon_that_stays_in_the_old_release_reports_no_roll_out() {
    let daemon = swapped_under("releases/1");
    for args in [&["reload", "--restart", "p"][..], &["reload"], &["set", "p.workers", "2"]] {
        assert_fails(&run(from(&daemon, "current", args), ""), 2, "the daemon reads");
    }
    assert_eq!(daemon.pool("p")["generation"], 1);
}

#[test]
fn set_changes_a_file_under_all_its_names() {
    let daemon = Daemon::start("[pools.p]\ncommand = ['cat']\nworkers = 100\n");
    fs::hard_link(daemon.path("pool.toml"), daemon.path("twin")).unwrap();
    daemon.cli(&["set", "p.workers", "2"]).ok();
    assert_eq!(daemon.read("twin"), "[pools.p]\ncommand = ['cat']\nworkers = 2\n");
}

#[test]
#[ignore = "needs user namespaces"]
fn set_works_on_a_bind_mounted_file() {
    let folder = Daemon::new("");
    folder.write("host.toml", "[pools.p]\ncommand = ['cat']\nworkers = 100\n");
    let mut command = folder.program("unshare");
    let script = r#"mount --bind host.toml pool.toml && exec "$0" set p.workers 2"#;
    command.args(["--user", "--map-root-user", "--mount", "sh", "-c", script, HOTPOOL]);
    run(command, "").ok();
    assert_eq!(folder.read("host.toml"), "[pools.p]\ncommand = ['cat']\nworkers = 2\n");
}

#[test]
#[ignore = "needs user namespaces"]
fn a_daemon_that_is_left_with_a_stale_mount_of_the_file_reports_no_change_as_made() {
    let mut daemon = Daemon::new("[pools.p]\ncommand = ['cat']\nworkers = 1\n");
    fs::copy(daemon.path("pool.toml"), daemon.path("stale")).unwrap();
    fs::hard_link(daemon.path("pool.toml"), daemon.path("twin")).unwrap();
    let mut command = daemon.program("unshare");
    let script = r#"mount --bind stale pool.toml && exec "$0" serve"#;
    command.args(["--user", "--map-root-user", "--mount", "sh", "-c", script, HOTPOOL]);
    daemon.spawn(command);
    daemon.wait_ready();
    for args in [&["set", "p.workers", "2"][..], &["reload"]] {
        assert_fails(&daemon.cli(args), 70, "mount its folder");
    }
}

#[test]
fn a_program_is_found_in_dir_and_path_can_extend_itself() {
    let keys = "command = ['./job']\ndir = 'work'\nenv.PATH = 'bin:$PATH'";
    let mut daemon = Daemon::new(&format!("[pools.p]\nworkers = 1\n{keys}"));
    fs::create_dir_all(daemon.path("work/bin")).unwrap();
    daemon.script("work/job", "tool | cat");
    daemon.script("work/bin/tool", "echo ran");
    daemon.serve();
    assert_eq!(daemon.cli(&["submit", "p", "", "--wait"]).ok(), "ran\n");
}

#[test]
fn a_path_climbs_from_where_a_link_leads() {
    let mut daemon = Daemon::new("");
    deploy(&daemon, "current", "releases/1", &format!("service.state_dir = '../state'\n{VERSION}"));
    serve(&mut daemon, "current");
    assert!(daemon.path("releases/state/journal.db").exists());
}
