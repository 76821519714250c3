//! The machines of a pool as status shows them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::share::{Share, now, per_second_of, workers_of};
use super::shares::{Table, UNLIMITED, WORKERS};
use crate::daemon::backend::interface::{Machine, MachineList};

/// The most machines that are named for one value.
const MOST_NAMED: usize = 3;

pub fn machines(share: &Share) -> MachineList {
    let (own, has_lease) =
        share.member(|member| (member.share, member.has_joined() && member.until > now()));
    let table = &share.coordinator.lock().table;
    let each = table.machines.iter().map(|(id, entry)| {
        let is_this = *id == share.id;
        let held = if is_this { own } else { entry.share };
        Machine {
            name: entry.name.clone(),
            is_this,
            workers: entry.load.most[WORKERS] as usize,
            share: workers_of(held),
            rate_share: per_second_of(held),
            running: entry.load.running as usize,
            silent: entry.is_quiet().then(|| Duration::from_millis(entry.silent)),
        }
    });
    let mut each = Vec::from_iter(each);
    each.sort_by(|a, b| a.name.cmp(&b.name));
    MachineList {
        total_workers: workers_of(table.totals),
        total_rate: per_second_of(table.totals),
        lacks_lease: own != [UNLIMITED; 2] && !has_lease,
        each,
        differences: differences(table),
    }
}

/// A sentence for each key that is not the same in all files, or is not what is in force.
fn differences(table: &Table) -> Vec<String> {
    let totals = [
        ("total_workers", workers_of(table.totals).map(|workers| workers.to_string())),
        ("total_rate", per_second_of(table.totals).map(|rate| format!("{rate}/s"))),
    ];
    let Some(first) = table.files().next() else { return Vec::new() };
    let describe = |(key, value): (&String, &String)| {
        let total = totals.iter().position(|(name, _)| name == key);
        let differs = match total {
            Some(kind) => table.files().any(|file| file.totals[kind] != table.totals[kind]),
            None => table.files().any(|file| file.shown.get(key) != Some(value)),
        };
        if !differs {
            return None;
        }
        let mut names = BTreeMap::<&str, Vec<&str>>::new();
        for entry in table.machines.values().filter(|entry| table.file_of(entry).shared) {
            let value = table.file_of(entry).shown.get(key).map_or("none", String::as_str);
            names.entry(value).or_default().push(&entry.name);
        }
        let values = names.into_iter().map(|(value, mut names)| {
            names.sort_unstable();
            match names.len().saturating_sub(MOST_NAMED) {
                0 => format!("{value} on {}", names.join(", ")),
                more => format!("{value} on {} and {more} more", names[..MOST_NAMED].join(", ")),
            }
        });
        let rule = match (total, key.as_str()) {
            (Some(kind), _) => {
                format!("{} is in force", totals[kind].1.as_deref().unwrap_or("none"))
            }
            (_, "retain_size" | "replicas") => "the highest is in force".into(),
            _ => "each machine follows its own".into(),
        };
        Some(format!("{key} is {}; {rule}", Vec::from_iter(values).join(", but ")))
    };
    first.shown.iter().filter_map(describe).collect()
}
