//! The machines of a pool as status shows them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::share::{Share, now, per_second_of, workers_of};
use super::shares::{BOTH, Table, UNLIMITED, WORKERS};
use super::totals::{KEYS, describe};
use crate::daemon::backend::interface::{Machine, MachineList};

/// The most machines that are named for one value.
const MOST_NAMED: usize = 3;

/// A save is usually confirmed well within this many milliseconds.
const CONFIRMED_WITHIN: u64 = 3000;

pub fn machines(pool: &str, share: &Share) -> MachineList {
    let now = now();
    let (own, has_lease) =
        share.member(|member| (member.share, member.has_joined() && member.until > now));
    // An answer brings a new total sooner than the next look at the table does.
    let heard = share.member(|it| Some(it.totals.as_ref()?.each_ref().map(|total| total.value)));
    let saves = share.member(|member| BOTH.map(|kind| member.unconfirmed_save(kind)));
    let is_on_its_own = share.member(|member| member.is_on_its_own());
    let coordinator = share.coordinator.lock();
    let (table, staleness) = (&coordinator.table, coordinator.staleness(now));
    let each = table.machines.iter().map(|(id, entry)| {
        let is_this = *id == share.id;
        let is_silent = !is_this && (entry.is_quiet() || staleness.is_some());
        // What is booked for a silent machine is kept from the others until its lease ends.
        let held = match () {
            () if is_this => own,
            () if is_silent => entry.booked,
            () => entry.share,
        };
        Machine {
            name: entry.name.clone(),
            is_this,
            workers: entry.load.most[WORKERS] as usize,
            rate: per_second_of(entry.load.most),
            wants: entry.load.wants[WORKERS] as usize,
            arrivals: entry.arrivals.into(),
            is_held: entry.load.is_held,
            share: workers_of(held),
            rate_share: per_second_of(held),
            running: entry.load.running as usize,
            silent: is_silent.then(|| Duration::from_millis(entry.silent + staleness.unwrap_or(0))),
            reserved_for: (is_silent && staleness.is_none() && held != [UNLIMITED; 2])
                .then(|| Duration::from_millis(entry.lease.saturating_sub(entry.silent))),
        }
    });
    let mut each = Vec::from_iter(each);
    each.sort_by(|a, b| a.name.cmp(&b.name));
    let late = saves.into_iter().zip(KEYS);
    let late = late.filter(|(at, _)| at.is_some_and(|at| now.abs_diff(at) >= CONFIRMED_WITHIN));
    let late = late.map(|(_, key)| {
        format!("{key} was changed here, and that is not known to have reached any other machine")
    });
    let totals = heard.unwrap_or(table.totals());
    MachineList {
        total_workers: workers_of(totals),
        total_rate: per_second_of(totals),
        lacks_lease: own != [UNLIMITED; 2] && !has_lease,
        is_on_its_own,
        is_stale: staleness.is_some(),
        each,
        differences: late.chain(differences(pool, table)).collect(),
    }
}

/// A sentence for each key that is not the same in all files, or is not what is in force.
fn differences(pool: &str, table: &Table) -> Vec<String> {
    let Some(first) = table.files().next() else { return Vec::new() };
    let sentence = |(key, value): (&String, &String)| {
        let total = KEYS.iter().position(|name| name == key);
        let differs = match total {
            Some(kind) => table.files().any(|file| file.totals[kind] != table.total(kind).value),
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
            (Some(kind), _) => format!(
                "{} is in force, until `hotpool set {pool}.{key}` gives another",
                describe(kind, table.total(kind))
            ),
            (_, "retain_size" | "replicas") => "the highest is in force".into(),
            _ => "each machine follows its own".into(),
        };
        Some(format!("{key} is {}; {rule}", Vec::from_iter(values).join(", but ")))
    };
    first.shown.iter().filter_map(sentence).collect()
}
