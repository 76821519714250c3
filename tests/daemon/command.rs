//! The `command` handler, and the process groups that it shares with `process`.

use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::harness::{Daemon, HOTPOOL, Signal, wait_for, wait_until};

/// A pool whose payloads are shell scripts.
const SHELL: &str = "[pools.sh]\nworkers = 1\ncommand = ['sh']\nkill_grace = '200ms'\n";

/// Starts a child that ignores SIGTERM, and goes on once its id is in the file `stubborn`.
pub const STUBBORN: &str = r#"sh -c 'trap "" TERM; echo $$ > stubborn; exec sleep 300' &
until [ -s stubborn ]; do sleep 0.01; done
"#;

/// Fails if the process in the file `stubborn` is still running.
const STUBBORN_IS_GONE: &str = r#"! grep -qs ') [^Z]' "/proc/$(cat stubborn)/stat""#;

#[track_caller]
pub fn pid_in(daemon: &Daemon, file: &str) -> i32 {
    wait_for(file, || daemon.read(file).strip_suffix('\n')?.parse().ok())
}

/// Whether a process exists, if only as a zombie.
pub fn exists(pid: i32) -> bool {
    std::path::Path::new(&format!("/proc/{pid}")).exists()
}

#[track_caller]
pub fn output_of(daemon: &Daemon, pool: &str, payload: impl AsRef<[u8]>) -> String {
    let id = daemon.submit(pool, payload);
    let task = daemon.wait(&id);
    assert_eq!(task["state"], "succeeded", "{task}");
    daemon.output(&id)
}

#[test]
fn a_command_gets_its_task_its_env_and_its_dir_and_nothing_of_the_daemons() {
    let mut daemon = Daemon::new(&format!("{SHELL}dir = 'sub'\nenv = {{ COLOUR = 'red' }}"));
    std::fs::create_dir(daemon.path("sub")).unwrap();
    let mut serve = daemon.program("sh");
    serve.args(["-c", "exec \"$0\" serve 7<pool.toml", HOTPOOL]);
    serve.env("NOTIFY_SOCKET", daemon.path("none")).env("INVOCATION_ID", "1").env("KEPT", "yes");
    daemon.spawn(serve);
    daemon.wait_ready();

    let script = "echo $HOTPOOL_TASK_ID $HOTPOOL_ATTEMPT $HOTPOOL_POOL $COLOUR $KEPT ${PWD##*/} \
                  $NOTIFY_SOCKET $INVOCATION_ID $(ls /proc/self/fd)";
    let id = daemon.submit("sh", script);
    daemon.wait(&id);
    // Descriptor 3 is the folder that `ls` is reading.
    assert_eq!(daemon.output(&id), format!("{id} 1 sh red yes sub 0 1 2 3\n"));
}

#[test]
fn a_secret_from_the_environment_reaches_only_the_pool_that_names_it() {
    let named =
        "[pools.named]\nworkers = 1\ncommand = ['sh']\nenv.KEY.env = 'TOKEN'\nenv.P.env = 'PATH'";
    let mut daemon = Daemon::new(&format!("{SHELL}{named}"));
    let mut serve = daemon.command(&["serve"]);
    serve.env("TOKEN", "hush").env("LATER", "shh");
    daemon.spawn(serve);
    daemon.wait_ready();
    let script = "echo $TOKEN,$KEY,$LATER,$(env | grep -c ^PATH=)";
    assert_eq!(output_of(&daemon, "named", script), ",hush,shh,1\n");
    assert_eq!(output_of(&daemon, "sh", script), ",,shh,1\n");
    daemon.reconfigure(&format!("{SHELL}{named}\nenv.LATER.env = 'LATER'")).expect(200);
    assert_eq!(output_of(&daemon, "named", script), ",hush,shh,1\n");
    assert_eq!(output_of(&daemon, "sh", script), ",,,1\n");
}

#[test]
fn a_command_has_huge_pages_and_ignores_and_blocks_no_signal() {
    let grep = "['grep', '-E', '^(THP_enabled|SigBlk|SigIgn)', '/proc/self/status']";
    let mut daemon = Daemon::new(&format!("[pools.p]\nworkers = 1\ncommand = {grep}"));
    let mut serve = daemon.program("sh");
    serve.args(["-c", "trap '' QUIT USR1; exec \"$0\" serve", HOTPOOL]);
    daemon.spawn(serve);
    daemon.wait_ready();
    let ours = std::fs::read_to_string("/proc/self/status").unwrap();
    let huge_pages = ours.lines().find(|line| line.starts_with("THP_enabled")).unwrap();
    let none = "0".repeat(16);
    assert_eq!(
        output_of(&daemon, "p", ""),
        format!("{huge_pages}\nSigBlk:\t{none}\nSigIgn:\t{none}\n")
    );
}

#[test]
#[ignore = "needs script"]
fn a_task_that_reads_the_daemons_terminal_fails_at_once() {
    let mut daemon = Daemon::new(SHELL);
    let mut serve = daemon.program("script");
    serve.args(["-qec", &format!("exec '{HOTPOOL}' serve"), "/dev/null"]);
    serve.stdin(std::process::Stdio::piped());
    daemon.spawn(serve);
    daemon.wait_ready();
    assert_ne!(output_of(&daemon, "sh", "cut -d' ' -f7 /proc/$PPID/stat"), "0\n", "no terminal");
    let task = daemon.wait(&daemon.submit("sh", "cat /dev/tty"));
    assert!(task["stderr"].as_str().unwrap().contains("No such device"), "{task}");
}

#[test]
fn a_cancel_ends_a_child_that_timeout_put_in_a_group_of_its_own() {
    let daemon = Daemon::start(SHELL);
    let script = r#"timeout 300 sh -c 'trap "" TERM; echo $$ > stubborn; exec sleep 300'; true"#;
    let id = daemon.submit("sh", script);
    let stubborn = pid_in(&daemon, "stubborn");
    daemon.delete(&format!("/v1/tasks/{id}"));
    daemon.wait(&id);
    assert!(!exists(stubborn));
}

#[test]
fn a_payload_is_one_argument_and_never_an_option() {
    let daemon = Daemon::start(
        "[pools.plain]\nworkers = 1\ncommand = ['printf', '[%s]', '{payload}']\n\
         [pools.guarded]\nworkers = 1\ncommand = ['printf', '--', '[%s]', '{payload}']",
    );
    for text in ["$(touch run) `touch run`; *\n'two' \"words\"", "", &"x".repeat(128 * 1024 - 1)] {
        assert_eq!(output_of(&daemon, "plain", text), format!("[{text}]"));
    }
    assert_eq!(output_of(&daemon, "guarded", "-rf"), "[-rf]");
    for (text, why) in [("-rf", "option"), ("a\0b", "NUL"), (&"x".repeat(128 * 1024), "at most")] {
        let refusal = daemon.post("/v1/pools/plain/tasks", text);
        assert!(refusal.status / 100 == 4 && refusal.text().contains(why), "{refusal:?}");
    }
}

#[test]
fn a_large_payload_may_be_echoed_or_ignored() {
    let daemon = Daemon::start(
        "[pools.cat]\nworkers = 1\ncommand = ['cat']\n[pools.true]\nworkers = 1\ncommand = ['true']",
    );
    let payload = "0123456789abcdef".repeat(64 * 1024);
    assert!(output_of(&daemon, "cat", &payload) == payload);
    assert_eq!(output_of(&daemon, "true", &payload), "");
}

#[test]
fn a_failure_gives_the_status_and_the_end_of_stderr() {
    let daemon = Daemon::start(SHELL);
    let task = daemon.wait(&daemon.submit("sh", "seq 100000 >&2; exit 3"));
    assert_eq!(task["error"], "exited with status 3");
    let stderr = task["stderr"].as_str().unwrap();
    assert!(stderr.contains("99999\n100000\n") && stderr.len() < 66_000);
    let task = daemon.wait(&daemon.submit("sh", "kill -9 $$"));
    assert_eq!(task["error"], "was killed by signal 9 (SIGKILL)");
}

#[test]
fn endless_output_is_cut_and_the_command_can_still_be_stopped() {
    let daemon = Daemon::start(&format!("{SHELL}max_output = 1000"));
    let id = daemon.submit("sh", "yes | head -c 30000000; touch printed; yes >&2 & exec yes");
    wait_until("30 MB of output", || daemon.path("printed").exists());
    daemon.delete(&format!("/v1/tasks/{id}"));
    assert_eq!(daemon.wait(&id)["output_cut"], true);
    assert_eq!(daemon.output(&id), "y\n".repeat(500));
}

#[test]
fn the_whole_group_ends_before_the_slot_is_reused() {
    let daemon = Daemon::start(SHELL);
    let first = daemon.submit("sh", format!("{STUBBORN}wait"));
    let next = daemon.submit("sh", STUBBORN_IS_GONE);
    pid_in(&daemon, "stubborn");
    daemon.delete(&format!("/v1/tasks/{first}"));
    assert_eq!(daemon.wait(&next)["state"], "succeeded");
    assert_eq!(daemon.task(&first)["state"], "cancelled");
}

#[test]
fn a_timeout_sends_sigterm_first_even_to_a_stopped_process() {
    let config = "[pools.sh]\nworkers = 1\ncommand = ['sh']\ntimeout = '2s'\nkill_grace = '10m'";
    let daemon = Daemon::start(config);
    let id = daemon.submit("sh", "trap 'echo tidied; exit 0' TERM; sleep 300 & kill -STOP $$");
    assert_eq!(daemon.wait(&id)["error"], "timed out after 2s");
    assert_eq!(daemon.output(&id), "tidied\n");
}

#[test]
fn a_child_left_in_the_group_is_ended_and_the_task_succeeds() {
    let daemon = Daemon::start(SHELL);
    assert_eq!(output_of(&daemon, "sh", format!("{STUBBORN}echo done")), "done\n");
    assert!(!exists(pid_in(&daemon, "stubborn")));
}

#[test]
fn a_child_that_leaves_the_group_with_the_pipe_is_spared_and_later_reaped() {
    let daemon = Daemon::start(SHELL);
    let script = "setsid sh -c 'echo $$ > free; while [ -e free ]; do sleep 0.02; done' &
                  until [ -s free ]; do sleep 0.01; done; echo done";
    assert_eq!(output_of(&daemon, "sh", script), "done\n");
    let free = pid_in(&daemon, "free");
    assert!(exists(free));
    std::fs::remove_file(daemon.path("free")).unwrap();
    wait_until("the orphan to be reaped", || !exists(free));
}

#[test]
fn a_restart_ends_leftovers_before_their_task_runs_again() {
    let leaders = [
        // Known only by the record.
        "exec env -i sh -c 'echo $$ > leader; exec sleep 300'",
        // Gone before the restart, so that its group is known only by the mark.
        "echo $$ > leader; while [ -e leader ]; do sleep 0.02; done",
    ];
    for leader in leaders {
        let mut daemon = Daemon::start(SHELL);
        let unmark = if leader.contains("env -i") { "unset HOTPOOL_RUN" } else { "" };
        let script = format!(
            "[ -e stubborn ] && {{ {STUBBORN_IS_GONE}; exit; }}\n{unmark}\n{STUBBORN}{leader}"
        );
        let id = daemon.submit("sh", script);
        let leader = pid_in(&daemon, "leader");
        let mut bystander = daemon.program("sleep").arg("300").process_group(0).spawn().unwrap();
        daemon.kill();
        std::fs::remove_file(daemon.path("leader")).unwrap();
        wait_until("the leader to exit", || {
            let stat = std::fs::read_to_string(format!("/proc/{leader}/stat"));
            !unmark.is_empty() || !stat.is_ok_and(|stat| !stat.contains(") Z"))
        });
        // As if the bystander had been given the id of a task that ended long ago.
        let record = daemon.read(".hotpool/groups") + &format!("{} 1 2 0\n", bystander.id());
        daemon.write(".hotpool/groups", record);

        daemon.serve();
        assert_eq!(daemon.wait(&id)["state"], "succeeded");
        assert_eq!(bystander.try_wait().unwrap(), None);
        bystander.kill().unwrap();
        bystander.wait().unwrap();
    }
}

#[test]
fn running_out_of_descriptors_holds_the_pool_and_fails_nothing() {
    let config = |workers| format!("[pools.cat]\nworkers = {workers}\ncommand = ['cat']");
    let daemon = Daemon::start(&config(0));
    let ids: Vec<_> = (0..20).map(|task| daemon.submit("cat", task.to_string())).collect();
    // Enough to read the file, and too few for a payload and two pipes.
    let open = || std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count() as u64;
    let pid = Pid::from_raw(daemon.pid() as i32);
    let usual = rustix::process::getrlimit(Resource::Nofile);
    prlimit(pid, Resource::Nofile, Rlimit { current: Some(open() + 2), ..usual }).unwrap();
    daemon.write("pool.toml", config(4));
    daemon.wait_log("held: out of file descriptors");

    prlimit(pid, Resource::Nofile, usual).unwrap();
    for (task, id) in ids.iter().enumerate() {
        assert_eq!(daemon.wait(id)["state"], "succeeded");
        assert_eq!(daemon.output(id), task.to_string());
    }
}

#[test]
fn a_program_that_goes_missing_holds_the_backlog_and_then_every_worker_resumes() {
    let mut daemon = Daemon::new("[pools.job]\nworkers = 3\ncommand = ['./job']");
    daemon.script("job", "echo >> started; until [ -e gate ]; do sleep 0.02; done");
    daemon.serve();
    std::fs::rename(daemon.path("job"), daemon.path("away")).unwrap();
    let ids = daemon.cli_with(&["submit", "job", "--lines"], "x\n".repeat(10)).ok();
    daemon.wait_log("held: cannot start ./job");
    std::fs::rename(daemon.path("away"), daemon.path("job")).unwrap();
    daemon.wait_started(3);
    daemon.write("gate", "");
    for id in ids.lines() {
        assert_eq!(daemon.wait(id)["state"], "succeeded");
    }
}

#[test]
fn a_flood_of_failures_is_counted_in_the_log_and_not_listed() {
    let mut daemon = Daemon::start("[pools.p]\nworkers = 4\ncommand = ['false']");
    daemon.cli_with(&["submit", "p", "--lines", "--wait"], "x\n".repeat(100));
    assert!(daemon.stop().success());
    let log = daemon.log();
    let listed = log.matches("p: task ").count();
    let counts = log.lines().filter_map(|line| line.split_once("p: failed tasks not logged: "));
    let counted: usize = counts.map(|(_, count)| count.parse::<usize>().unwrap()).sum();
    assert!(counted > 0 && listed + counted == 100, "{listed} and {counted}");
}

#[test]
#[ignore = "needs root"]
fn as_pid_1_the_daemon_leaves_no_zombies() {
    let mut daemon = Daemon::new(SHELL);
    let mut serve = daemon.program("unshare");
    serve.args(["--pid", "--mount-proc", "--kill-child", HOTPOOL, "serve"]);
    daemon.spawn(serve);
    daemon.wait_ready();
    output_of(&daemon, "sh", "for i in 1 2 3; do (setsid true &); (true &); done");
    wait_until("the orphans to be reaped", || {
        !output_of(&daemon, "sh", "cat /proc/[0-9]*/stat; true").contains(") Z")
    });
    daemon.signal(Signal::KILL);
}

#[test]
#[ignore = "needs root"]
fn tasks_are_ended_when_the_daemons_session_lies_outside_its_container() {
    let mut daemon = Daemon::new(SHELL);
    // In the new namespace, the daemon's session and process group both have the id 0.
    let mut serve = daemon.program("unshare");
    let twice = r#""$0" serve; "$0" serve; true"#;
    serve.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", twice, HOTPOOL]);
    daemon.spawn(serve);
    daemon.wait_ready();

    let stubborn = r#"timeout 300 sh -c 'trap "" TERM; echo $$ > stubborn; exec sleep 300'; true"#;
    let id = daemon.submit("sh", stubborn);
    pid_in(&daemon, "stubborn");
    daemon.delete(&format!("/v1/tasks/{id}"));
    assert_eq!(daemon.wait(&id)["state"], "cancelled");
    output_of(&daemon, "sh", STUBBORN_IS_GONE);

    let crash = "echo $$ > stubborn; kill -9 $PPID; exec sleep 300";
    let once = format!("if [ -e gate ]; then {STUBBORN_IS_GONE}; exit; fi");
    let script = format!("{once}; until [ -e go ]; do sleep 0.02; done; touch gate; {crash}");
    let id = daemon.submit("sh", script);
    daemon.write("go", "");
    daemon.wait_log("that the last run left behind");
    daemon.wait_ready();
    assert_eq!(daemon.wait(&id)["state"], "succeeded");
    daemon.signal(Signal::KILL);
}

#[test]
fn each_running_command_has_the_lowest_slot_that_is_free() {
    let daemon = Daemon::start("[pools.sh]\nworkers = 2\ncommand = ['sh']");
    let gated = "echo $HOTPOOL_SLOT >> started; until [ -e gate ]; do sleep 0.02; done";
    let first = daemon.submit("sh", gated);
    assert_eq!(daemon.wait_started(1), ["0"]);
    daemon.reconfigure("[pools.sh]\nworkers = 2\ncommand = ['sh', '-e']").expect(200);
    assert_eq!(output_of(&daemon, "sh", "printf $HOTPOOL_SLOT"), "1");
    daemon.write("gate", "");
    daemon.wait(&first);
    assert_eq!(output_of(&daemon, "sh", "printf $HOTPOOL_SLOT"), "0");
}

#[test]
fn a_final_exit_is_not_retried() {
    let daemon = Daemon::start(&format!(
        "{SHELL}retries = 1\nbackoff = {{ min = '1ms' }}\nfinal_exits = [2, 75]"
    ));
    let attempts =
        |code| daemon.wait(&daemon.submit("sh", format!("exit {code}")))["attempts"].take();
    assert_eq!([1, 2, 75].map(attempts), [2, 1, 1]);
}

#[test]
fn max_memory_counts_a_commands_children_together() {
    let daemon = Daemon::start(&format!("{SHELL}max_memory = '32MiB'"));
    let hog = "{ head -c 20M /dev/zero; sleep 300; } | timeout 300 tail -n 1";
    let task = daemon.wait(&daemon.submit("sh", format!("{hog} &\n{hog}")));
    assert_eq!(task["error"], "the command used more than max_memory");
}

#[test]
fn a_field_of_the_payload_is_one_argument_under_the_payloads_rules() {
    let argv = "['printf', '%s|', '{payload.name}', '{payload.size}']";
    let daemon = Daemon::start(&format!("[pools.p]\nworkers = 1\ncommand = {argv}"));
    assert_eq!(
        output_of(&daemon, "p", r#"{"size":1.50,"name":"a \"b\" $c"}"#),
        r#"a "b" $c|1.50|"#
    );
    for (payload, why) in [
        ("name", "not a JSON object"),
        (r#"{"name":"a","size":null}"#, "which the payload lacks"),
        (r#"{"name":"-rf","size":1}"#, "as an option"),
        (r#"{"name":"\u0000","size":1}"#, "NUL"),
    ] {
        let refusal = daemon.post("/v1/pools/p/tasks", payload);
        assert!(refusal.text().contains(why), "{}", refusal.text());
    }
}

#[test]
fn check_points_out_the_templates_of_other_tools() {
    let said = |argv: &str| {
        let ran = Daemon::new(&format!("[pools.p]\nworkers = 1\ncommand = {argv}")).cli(&["check"]);
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.stdout + &ran.stderr
    };
    assert!(said("['gzip', '{}']").contains("holds {}, which is passed on as it is"));
    assert!(said("['cp', '{payload}', 'out/{/.}.png']").contains("holds {/.}"));
    assert!(said("['cp', '--to={payload.to}']").contains("not replaced"));
    assert!(!said("['find', '{payload}', '-exec', 'wc', '{}', '+']").contains("holds"));
}

#[test]
fn submit_paths_makes_each_payload_absolute() {
    let daemon = Daemon::start("[pools.p]\nworkers = 1\ncommand = ['echo', '{payload}']");
    let here = daemon.dir().canonicalize().unwrap().display().to_string();
    assert_eq!(
        daemon.cli(&["submit", "p", "./a b", "--paths", "--wait"]).ok(),
        format!("{here}/a b\n")
    );
    let lines = daemon.cli_with(&["submit", "p", "--paths", "--lines", "--wait"], "-x\n\n/etc\n");
    assert_eq!(lines.ok(), format!("{here}/-x\n/etc\n"));
}
