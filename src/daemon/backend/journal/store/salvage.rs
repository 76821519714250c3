//! Copies all that can be read of a journal into an empty one, whose indexes are thus made afresh.

use rusqlite::{Result, Row, params_from_iter};

use super::rows::{self, DELIVERIES, FINISHED, KEYS, LIVE, Table, is_corruption};
use super::tables::{Store, Tally, each};

/// What could not be read.
#[derive(Default)]
pub struct Losses {
    /// Single rows.
    pub rows: u64,
    /// The tables that have lost a page or more, with an unknown number of rows.
    pub tables: Vec<&'static str>,
}

/// It fails if none of the unfinished tasks can be read, since a backup would then serve better.
pub fn salvage(old: &Store, new: &mut Store) -> Result<Losses> {
    let mut losses = Losses::default();
    let tables: [(_, Option<&Table>); 6] = [
        ("live", Some(&LIVE)),
        ("finished", Some(&FINISHED)),
        ("keys", Some(&KEYS)),
        ("deliveries", Some(&DELIVERIES)),
        ("payloads", None),
        ("outputs", None),
    ];
    for (name, table) in tables {
        copy_table(old, new, name, table, &mut losses)?;
        if losses.tables == ["live"] && new.number("SELECT max(seq) FROM live")? == 0 {
            return Err(rows::corruption("no unfinished task can be read"));
        }
    }
    new.db.execute_batch(
        "DELETE FROM payloads WHERE seq NOT IN (SELECT seq FROM live)
            AND seq NOT IN (SELECT seq FROM finished);
        DELETE FROM outputs WHERE turn NOT IN (SELECT turn FROM deliveries)
            AND turn NOT IN (SELECT turn FROM finished WHERE output IS NULL AND output_size > 0)",
    )?;
    let mut bytes = [0; 2];
    each(&new.db, "SELECT * FROM finished", |row| {
        let (seq, row) = (row.get(0)?, new.read_finished(row)?);
        new.add_terms(seq, row.turn, &row.task)?;
        bytes[usize::from(row.task.can_be_retried())] += row.size() as i64;
        Ok(())
    })?;
    let given_up_bytes = new.number("SELECT sum(size) FROM deliveries WHERE given_up NOT NULL")?;
    // The numbers of tasks that were lost must not be given out again.
    let last_seq = old.tally.last_seq + if losses.tables.contains(&"live") { 1 << 32 } else { 0 };
    new.tally = Tally { bytes, given_up_bytes, last_seq, ..old.tally };
    (new.prefix, new.clock) = (old.prefix.clone(), old.clock);
    new.save_meta().map(|()| losses)
}

fn copy_table(
    old: &Store,
    new: &Store,
    name: &'static str,
    table: Option<&Table>,
    losses: &mut Losses,
) -> Result<()> {
    // With `>`, the search would start on the page of the row before, which may be the lost one.
    let mut scan = old.db.prepare(&format!("SELECT * FROM {name} WHERE rowid >= ? + 1"))?;
    let columns = scan.column_count();
    let [replace, ignore] = ["REPLACE", "IGNORE"].map(|how| rows::insert_sql(how, name, columns));
    let (mut after, mut skipped) = (0_i64, 0_i64);
    let copy = |row: &Row, losses: &mut Losses| {
        let values = params_from_iter((0..columns).map(|column| row.get_ref_unwrap(column)));
        match table.map(|table| table.is_sound(row)) {
            Some(true) => new.run(&replace, values).map(drop),
            Some(false) if name == "finished" => {
                losses.rows += 1;
                Ok(())
            }
            // It may have taken the number of a sound row. If not, it is dealt with as it is read.
            Some(false) | None => new.run(&ignore, values).map(drop),
        }
    };
    loop {
        let mut rows = scan.query([after])?;
        loop {
            match rows.next() {
                Ok(Some(row)) => {
                    (after, skipped) = (after.max(row.get(0)?), 0);
                    copy(row, losses)?;
                }
                Ok(None) => return Ok(()),
                Err(error) if is_corruption(&error) => break,
                Err(error) => return Err(error),
            }
        }
        let next = format!("SELECT rowid FROM {name} WHERE rowid >= ? + 1 LIMIT 1");
        match old.first(&next, [after], |row| row.get::<_, i64>(0)) {
            Ok(Some(key)) if key > after => {
                (after, losses.rows) = (key, losses.rows + 1);
                // A row with no checksum has the task fail as damaged, so that it has an outcome.
                if name == "live" {
                    let pool = "SELECT pool FROM live WHERE seq = ?";
                    let pool = old.first(pool, [key], |row| row.get::<_, String>(0)).ok().flatten();
                    new.run("INSERT OR IGNORE INTO live (seq, pool) VALUES (?, ?)", (key, pool))?;
                }
            }
            Err(error) if !is_corruption(&error) => return Err(error),
            // A page is lost. Strides that grow slowly find the next, and skip little of it.
            _ => {
                if losses.tables.last() != Some(&name) {
                    losses.tables.push(name);
                }
                let stride = 1 + skipped / 64;
                let Some(next) = after.checked_add(stride) else { return Ok(()) };
                (after, skipped) = (next, skipped + stride);
            }
        }
    }
}
