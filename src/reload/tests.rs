//! The ways a file is saved, under each kind of evidence that its writer is done.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::source::FileReader;
use super::watch::FileWatch;
use super::*;
use crate::config::{Mode, Settings};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Evidence {
    LeaseAndEvents,
    /// The file is another user's.
    Events,
    /// No inotify watch is to be had.
    Lease,
}

const ALL: [Evidence; 3] = [Evidence::LeaseAndEvents, Evidence::Events, Evidence::Lease];

/// Notes `workers` each time it differs.
struct Applied(Arc<Mutex<Vec<usize>>>);

impl Apply for Applied {
    async fn apply(
        &mut self,
        new: &Arc<Settings>,
        _: &[String],
    ) -> Result<Vec<PoolChange>, Refusal> {
        let (mut applied, workers) = (self.0.lock(), new.pools["p"].config.workers);
        if workers == 666 {
            return Err(Refusal { pool: Some("p".into()), cause: "unlucky".into() });
        }
        assert_ne!(workers, 667, "a bug");
        applied.push(workers);
        Ok(vec![PoolChange::new("p", Action::Changed)])
    }
}

struct Rig {
    path: PathBuf,
    reloader: Reloader,
    applied: Arc<Mutex<Vec<usize>>>,
    dir: tempfile::TempDir,
}

fn text(workers: usize) -> String {
    format!("[pools.p]\nworkers = {workers}")
}

fn plain(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
}

fn by_rename(path: &Path, text: &str) {
    plain(&path.with_extension("tmp"), text);
    fs::rename(path.with_extension("tmp"), path).unwrap();
}

fn like_vim(path: &Path, text: &str) {
    let _ = fs::rename(path, path.with_extension("toml~"));
    plain(path, text);
    fs::set_permissions(path, path.metadata().unwrap().permissions()).unwrap();
    let _ = fs::remove_file(path.with_extension("toml~"));
}

fn by_recreating(path: &Path, text: &str) {
    let _ = fs::remove_file(path);
    plain(path, text);
}

fn like_a_config_map(path: &Path, text: &str) {
    let dir = path.parent().unwrap();
    let (old, new) = (fs::read_link(dir.join("..data")), format!("..{}", hash(text)));
    fs::create_dir(dir.join(&new)).unwrap();
    plain(&dir.join(&new).join("pool.toml"), text);
    symlink(new, dir.join("..data_tmp")).unwrap();
    fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    match old {
        Ok(old) => fs::remove_dir_all(dir.join(old)).unwrap(),
        Err(_) => symlink("..data/pool.toml", path).unwrap(),
    }
}

fn through_a_symlink(path: &Path, text: &str) {
    let elsewhere = path.parent().unwrap().with_file_name("elsewhere");
    fs::create_dir_all(&elsewhere).unwrap();
    by_rename(&elsewhere.join("real.toml"), text);
    let _ = symlink("../elsewhere/real.toml", path);
}

impl Rig {
    async fn new(evidence: Evidence, save: fn(&Path, &str)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("etc/pool.toml");
        fs::create_dir(path.parent().unwrap()).unwrap();
        save(&path, &text(0));
        let mut loaded = Loaded::read(&path, Mode::Library).await.unwrap();
        loaded.source.leases = evidence != Evidence::Events;
        let applied = Arc::<Mutex<Vec<usize>>>::default();
        let reloader = Reloader::start_with(
            loaded,
            Applied(applied.clone()),
            match evidence {
                Evidence::Lease => |_| Err(notify::Error::new(notify::ErrorKind::MaxFilesWatch)),
                _ => FileWatch::new,
            },
        );
        Self { path, reloader, applied, dir }
    }

    async fn until(&self, condition: impl Fn(&Status) -> bool) {
        let poll = async {
            while !condition(&self.reloader.status()) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        let waited = tokio::time::timeout(Duration::from_secs(60), poll).await;
        waited.unwrap_or_else(|_| panic!("gave up at {:#?}", self.reloader.status()));
    }

    async fn runs(&self, workers: usize) {
        self.until(|status| status.hash == hash(&text(workers)) && status.error.is_none()).await;
    }

    async fn refuses(&self, cause: &str) {
        self.until(|status| status.error.as_ref().is_some_and(|e| e.to_string().contains(cause)))
            .await;
    }

    fn applied(&self) -> Vec<usize> {
        self.applied.lock().clone()
    }
}

async fn under_all(scenario: impl AsyncFn(Evidence)) {
    futures_util::future::join_all(ALL.map(|evidence| scenario(evidence))).await;
}

#[test]
fn saves_of_other_files_in_the_folder_call_for_no_read() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().canonicalize().unwrap().join("pool.toml");
    plain(&path, &text(1));
    let hints = Arc::<Mutex<usize>>::default();
    let counted = hints.clone();
    let mut watch = FileWatch::new(move || *counted.lock() += 1).unwrap();
    watch.follow(&path).unwrap();
    // Asking about the writer takes in every event so far.
    let mut is_hinted = || (watch.writer(), *hints.lock() > 0).1;
    for save in [plain, by_rename, like_vim, by_recreating] {
        save(&path.with_file_name("hotpool.log"), "a line");
    }
    assert!(!is_hinted());
    by_rename(&path, &text(2));
    assert!(is_hinted());
}

#[tokio::test]
async fn every_way_of_saving_applies_each_save_once() {
    under_all(async |evidence| {
        let ways =
            [plain, by_rename, like_vim, by_recreating, like_a_config_map, through_a_symlink];
        for save in ways {
            let rig = Rig::new(evidence, save).await;
            for workers in 1..=3 {
                save(&rig.path, &text(workers));
                rig.runs(workers).await;
            }
            assert_eq!(rig.applied(), [1, 2, 3], "{evidence:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn every_way_of_saving_sends_a_hint() {
    for save in [plain, by_rename, like_vim, by_recreating, like_a_config_map, through_a_symlink] {
        let rig = Rig::new(Evidence::Lease, save).await;
        let mut watch = FileWatch::new(|| {}).unwrap();
        for workers in 1..=3 {
            watch.follow(&rig.path).unwrap();
            let (_, before) = watch.writer();
            fs::read(&rig.path).unwrap();
            plain(&rig.path.with_file_name("neighbour"), "x");
            assert_eq!(watch.writer().1, before, "reads and other files are no hints");
            save(&rig.path, &text(workers));
            assert!(watch.writer().1 > before);
        }
    }
}

#[test]
fn a_write_is_known_of_as_soon_as_it_returns() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("pool.toml");
    let mut file = File::create(&path).unwrap();
    let mut watch = FileWatch::new(|| {}).unwrap();
    watch.follow(&path).unwrap();
    let mut events = 0;
    for write in 0..20_000 {
        file.write_all(b"#").unwrap();
        let before = std::mem::replace(&mut events, watch.writer().1);
        assert!(events > before, "write {write}");
    }
}

#[tokio::test]
async fn half_of_a_stalled_save_is_never_applied() {
    under_all(async |evidence| {
        let rig = Rig::new(evidence, plain).await;
        let mut writer = File::create(&rig.path).unwrap();
        writer.write_all(text(1).as_bytes()).unwrap();
        let error = rig.reloader.reload(Vec::new()).await.unwrap_err();
        assert!(error.cause.contains("still being written"), "{evidence:?}: {error}");
        rig.refuses("still being written").await;
        writer.write_all(b"6").unwrap();
        drop(writer);
        rig.runs(16).await;
        assert_eq!(rig.applied(), [16], "{evidence:?}");
    })
    .await;
}

#[tokio::test]
async fn a_start_refuses_half_a_file() {
    let mut writer = tempfile::NamedTempFile::new().unwrap();
    writer.write_all(text(1).as_bytes()).unwrap();
    let error = Loaded::read(writer.path(), Mode::Library).await.err().unwrap();
    assert!(error.cause.contains("still being written"), "{error}");
}

#[test]
fn with_no_evidence_a_save_must_have_been_quiet() {
    let file = tempfile::NamedTempFile::new().unwrap();
    plain(file.path(), &text(1));
    let mut source = FileReader::new(file.path().into());
    source.leases = false;
    assert_eq!(source.read().unwrap().bytes, text(1).as_bytes());
    let age = file.path().metadata().unwrap().modified().unwrap().elapsed().unwrap();
    assert!(age >= source::QUIET);
}

#[tokio::test]
async fn an_emptied_or_deleted_file_changes_nothing_and_later_saves_apply() {
    under_all(async |evidence| {
        let rig = Rig::new(evidence, plain).await;
        plain(&rig.path, "");
        rig.refuses("is empty").await;
        fs::remove_file(&rig.path).unwrap();
        rig.refuses("cannot be read").await;
        plain(&rig.path, &text(1));
        rig.runs(1).await;
        fs::remove_dir_all(rig.dir.path().join("etc")).unwrap();
        rig.refuses("cannot be read").await;
        fs::create_dir(rig.dir.path().join("etc")).unwrap();
        plain(&rig.path, &text(2));
        rig.runs(2).await;
        assert_eq!(rig.applied(), [1, 2], "{evidence:?}");
    })
    .await;
}

#[tokio::test]
async fn a_refusal_gives_the_pools_line_and_is_tried_once_for_each_save() {
    let rig = Rig::new(Evidence::LeaseAndEvents, plain).await;
    by_rename(&rig.path, &format!("\n{}", text(666)));
    rig.refuses("pool.toml:2: pools.p cannot be applied: unlucky").await;
    assert_eq!(rig.reloader.settings().pools["p"].config.workers, 0);
    by_rename(&rig.path, &text(1));
    rig.runs(1).await;
    assert_eq!(rig.reloader.status().refused, 1);
}

#[tokio::test]
async fn a_bad_restart_is_no_verdict_on_the_file() {
    let rig = Rig::new(Evidence::Lease, plain).await;
    plain(&rig.path, &text(1));
    let error = rig.reloader.reload(vec!["q".into()]).await.unwrap_err();
    assert_eq!(error.cause, r#"has no pool "q" to restart"#);
    assert_eq!(rig.reloader.status().error, None);
    rig.runs(1).await;
}

#[tokio::test]
async fn the_history_is_bounded_and_a_stopped_loop_refuses() {
    let rig = Rig::new(Evidence::LeaseAndEvents, plain).await;
    for workers in 1..=60 {
        by_rename(&rig.path, &text(workers));
        rig.reloader.reload(Vec::new()).await.unwrap();
    }
    let history = &rig.reloader.status().history;
    assert_eq!(history.len(), 50);
    assert_eq!(history[49].result.as_ref().unwrap().hash, hash(&text(60)));
    rig.reloader.stop();
    assert!(rig.reloader.reload(Vec::new()).await.unwrap_err().cause.contains("stopping"));
}

#[tokio::test]
async fn a_panic_in_a_reload_is_named_in_the_answers_and_the_status() {
    let rig = Rig::new(Evidence::LeaseAndEvents, plain).await;
    by_rename(&rig.path, &text(667));
    for _ in 0..2 {
        assert!(rig.reloader.reload(Vec::new()).await.unwrap_err().cause.contains("panicked"));
    }
    assert!(rig.reloader.status().error.as_ref().unwrap().cause.contains("panicked"));
}
