//! Stops and crashes, and what the next start makes of them.

use super::backend::{Backend, TASKS, gated, pool, progress, stubborn, time};
use crate::harness::{Signal, wait_until};

on_both_backends! {
    a_stop_lets_running_tasks_finish_and_keeps_the_rest_in_order,
    a_task_that_stops_interrupt_loses_no_retry_and_is_no_suspect,
    a_stop_answers_a_waiting_request_with_the_task_as_it_stands,
    after_a_kill_a_running_task_runs_again_at_no_cost_and_an_ended_one_does_not,
    a_backlog_above_a_smaller_queue_is_recovered_whole,
    delays_and_backoff_survive_a_kill,
    a_task_that_kills_daemons_fails_and_its_neighbour_does_not,
    a_follow_up_is_stored_during_a_stop_even_if_the_queue_is_full,
    a_stop_answers_a_submitter_that_is_waiting_for_room,
    a_second_signal_ends_even_a_task_that_ignores_sigterm,
    time_spent_down_counts_towards_queue_timeout,
    time_spent_running_before_a_stop_does_not_count_towards_queue_timeout,
}

fn a_stop_lets_running_tasks_finish_and_keeps_the_rest_in_order(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 1"));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    daemon.wait_started(1);
    daemon.signal(Signal::TERM);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);
    daemon.write("gate", "");
    assert!(daemon.exit().success());
    assert_eq!(daemon.wait_started(1), ["a"]);
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(progress(&daemon.wait(id)), ("succeeded", 1)));
    assert_eq!(daemon.wait_started(3), ["a", "b", "c"]);
}

fn a_task_that_stops_interrupt_loses_no_retry_and_is_no_suspect(backend: Backend) {
    let file = format!("[service]\nstop_timeout = '1ms'\n{}", gated("workers = 1"));
    let mut daemon = backend.start(&file);
    let [id, next] = ["a", "b"].map(|payload| daemon.submit("p", payload));
    for starts in 1..=6 {
        daemon.wait_started(starts);
        daemon.restart();
    }
    daemon.wait_started(7);
    daemon.write("gate", "");
    let task = daemon.wait(&id);
    assert!(progress(&task) == ("succeeded", 1) && task["error"].is_null(), "{task}");
    daemon.wait(&next);
    assert_eq!(daemon.wait_started(8).concat(), "aaaaaaab");
}

fn a_stop_answers_a_waiting_request_with_the_task_as_it_stands(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 0"));
    let client = daemon.clone();
    let waiting = std::thread::spawn(move || client.post("/v1/pools/p/tasks?wait=1h", "a"));
    daemon.wait_pool("p", |pool| pool["totals"]["accepted"] == 1);
    assert!(daemon.stop().success());
    assert_eq!(progress(&waiting.join().unwrap().expect(202).json()), ("queued", 0));
}

fn after_a_kill_a_running_task_runs_again_at_no_cost_and_an_ended_one_does_not(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 1"));
    daemon.write("gate.done", "");
    let done = daemon.wait(&daemon.submit("p", "done"));
    let ids = ["a", "b", "c"].map(|payload| daemon.submit("p", payload));
    daemon.wait_started(2);
    daemon.kill();
    daemon.write("gate", "");
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(progress(&daemon.wait(id)), ("succeeded", 1)));
    let mut started = daemon.wait_started(5);
    started.sort();
    assert_eq!(started, ["a", "a", "b", "c", "done"]);
    let id = done["id"].as_str().unwrap();
    assert_eq!((&daemon.task(id), &*daemon.output(id)), (&done, "done"));
}

fn a_backlog_above_a_smaller_queue_is_recovered_whole(backend: Backend) {
    let classes = "schedule = 'priority'\nclasses = { gone = 2 }";
    let mut daemon = backend.start(&gated(&format!("workers = 0\n{classes}")));
    let ids = Vec::from_iter((0..5).map(|_| daemon.submit_with("p", "class=gone", "x")));
    daemon.cancel(&ids[0]).expect(200);
    daemon.kill();
    daemon.save(&gated("workers = 1\nqueue = 1"));
    daemon.write("gate", "");
    daemon.serve();
    ids[1..].iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
    daemon.retry(&ids[0]).expect(202);
    assert_eq!(daemon.wait(&ids[0])["state"], "succeeded", "though its class has left the file");
}

fn delays_and_backoff_survive_a_kill(backend: Backend) {
    let settings = "workers = 1\nretries = 1\nbackoff = { min = '1h', max = '1h' }";
    let mut daemon = backend.start(&pool(settings, "command = ['grep', 'good']"));
    let ids = [daemon.submit("p", "bad"), daemon.submit_with("p", "delay=1h", "good")];
    let before = ids.each_ref().map(|id| daemon.wait_state(id, "scheduled"));
    let soon = daemon.post("/v1/pools/p/tasks?delay=500ms", "good").json();
    daemon.kill();
    daemon.serve();
    let task = daemon.wait(soon["id"].as_str().unwrap());
    assert!(time(&task["started_at"]) >= time(&soon["due_at"]), "{soon} became {task}");
    assert_eq!(ids.map(|id| daemon.task(&id)), before);
}

fn a_task_that_kills_daemons_fails_and_its_neighbour_does_not(backend: Backend) {
    let file = |workers| pool(&format!("workers = {workers}"), "command = ['./task', '{payload}']");
    let mut daemon = backend.prepare(&file(0));
    // The killer strikes only while the bystander runs, until the two must take turns.
    daemon.script(
        "task",
        r#"echo "$1" >> started
        count() { grep -c "$1" started; }
        if [ "$1" = killer ]; then
            until [ "$(count killer)" -gt 3 ] || [ "$(count bystander)" -ge "$(count killer)" ]; do
                [ -e started ] || exit 1
                sleep 0.02
            done
            kill -9 $PPID
        elif [ "$(count bystander)" -le 3 ]; then
            sleep 60
        fi"#,
    );
    daemon.serve();
    let (killer, bystander) = (daemon.submit("p", "killer"), daemon.submit("p", "bystander"));
    assert!(daemon.stop().success());
    daemon.save(&file(2));
    for _ in 0..5 {
        let serve = daemon.command(&["serve"]);
        daemon.spawn(serve);
        assert_eq!(daemon.exit().code(), None);
    }
    daemon.serve();
    let error = "the daemon died 5 times in a row while this task ran";
    assert_eq!(daemon.wait(&killer)["error"], error);
    assert_eq!(progress(&daemon.wait(&bystander)), ("succeeded", 1));
}

fn a_follow_up_is_stored_during_a_stop_even_if_the_queue_is_full(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 1\nqueue = 1\nmax_waiters = 4"));
    let mut ids = vec![daemon.submit("p", "running"), daemon.submit("p", "queued")];
    daemon.wait_started(1);
    daemon.signal(Signal::TERM);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);

    let batch = daemon.post("/v1/pools/p/batch", "{\"payload\":\"bulk\"}\n".repeat(9)).lines();
    ids.extend(batch.iter().filter_map(|line| line["id"].as_str().map(String::from)));
    assert_eq!((ids.len(), &batch[8]["code"]), (4, &"stopping".into()), "a batch leaves room");
    ids.extend([daemon.submit("p", "follow-up"), daemon.submit("p", "follow-up")]);
    assert_eq!(daemon.post(TASKS, "too many").expect(503).json()["code"], "stopping");

    daemon.write("gate", "");
    assert!(daemon.exit().success());
    assert_eq!(daemon.wait_started(1), ["running"]);
    daemon.serve();
    ids.iter().for_each(|id| assert_eq!(daemon.wait(id)["state"], "succeeded"));
}

fn a_stop_answers_a_submitter_that_is_waiting_for_room(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 0\nqueue = 1\nsubmit_timeout = '1h'"));
    daemon.submit("p", "a");
    let client = daemon.clone();
    let blocked = std::thread::spawn(move || client.post(TASKS, "b"));
    daemon.wait_pool("p", |pool| pool["blocked"] == 1);
    assert!(daemon.stop().success());
    let reply = blocked.join().unwrap();
    daemon.serve();
    assert!(matches!(reply.status, 202 | 503), "{reply:?}");
    assert_eq!(daemon.list("").len(), 1 + usize::from(reply.status == 202));
}

fn a_second_signal_ends_even_a_task_that_ignores_sigterm(backend: Backend) {
    let mut daemon = backend.start(&format!("[service]\nstop_timeout = '1h'\n{}", stubborn()));
    let id = daemon.submit("p", "a");
    daemon.wait_started(1);
    daemon.signal(Signal::INT);
    wait_until("the stop to begin", || daemon.status()["stopping"] == true);
    daemon.signal(Signal::INT);
    assert!(daemon.exit().success());
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(progress(&daemon.wait(&id)), ("succeeded", 1));
}

fn time_spent_down_counts_towards_queue_timeout(backend: Backend) {
    let mut daemon = backend.start(&gated("workers = 0"));
    let task = daemon.post(TASKS, "a").json();
    daemon.kill();
    wait_until("the time to pass", || {
        time(&task["accepted_at"]).elapsed().is_ok_and(|waited| waited.as_millis() > 500)
    });
    daemon.save(&gated("workers = 1\nqueue_timeout = '500ms'"));
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(progress(&daemon.wait(task["id"].as_str().unwrap())), ("expired", 0));
}

fn time_spent_running_before_a_stop_does_not_count_towards_queue_timeout(backend: Backend) {
    let pool = gated("workers = 1\nqueue_timeout = '10s'");
    let mut daemon = backend.start(&format!("[service]\nstop_timeout = '1ms'\n{pool}"));
    let id = daemon.submit("p", "a");
    let accepted = time(&daemon.wait_state(&id, "running")["accepted_at"]);
    // The limit is far more than a restart takes, and less than the task has run.
    wait_until("the time to pass", || accepted.elapsed().is_ok_and(|ran| ran.as_secs() > 10));
    assert!(daemon.stop().success());
    daemon.write("gate", "");
    daemon.serve();
    assert_eq!(progress(&daemon.wait(&id)), ("succeeded", 1));
}
