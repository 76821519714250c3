//! Fair division.

use super::messages::{PER_SECOND, WORKERS};

/// The most parts that a rate is cut into.
const MOST_PARTS: u64 = 100_000;

/// How many parts a total has, and the size of each. A part of a rate is at least a start a second,
/// since each machine with a share may save up one start.
pub fn parts(kind: usize, total: u64) -> (u64, u64) {
    if kind == WORKERS {
        return (total, 1);
    }
    let count = (total / PER_SECOND).clamp(1, MOST_PARTS);
    (count, (total / count).max(1))
}

/// Divides `total` among machines that each want `.0` and can use at most `.1`. Each gets one part,
/// then an equal number up to what it wants. What nobody wants is spread too, so that a task that
/// comes later need not wait for it. There must be a part for each.
pub fn divide(total: u64, machines: &[(u64, u64)]) -> Vec<u64> {
    let mut shares = vec![1; machines.len()];
    let left = total - machines.len() as u64;
    let left = raise(&mut shares, left, machines.iter().map(|(wants, most)| *wants.min(most)));
    raise(&mut shares, left, machines.iter().map(|(_, most)| *most));
    shares
}

/// Adds the same to each share, as far as its ceiling allows, and returns what is left. The first
/// get what does not divide evenly.
fn raise(shares: &mut [u64], mut left: u64, ceilings: impl Iterator<Item = u64>) -> u64 {
    let room = ceilings.zip(&*shares).map(|(ceiling, share)| ceiling.saturating_sub(*share));
    let room = Vec::from_iter(room.map(|room| room.min(left)));
    let (mut level, mut above) = (0, left + 1);
    while level + 1 < above {
        let middle = level.midpoint(above);
        let fits = room.iter().map(|room| middle.min(*room)).sum::<u64>() <= left;
        *(if fits { &mut level } else { &mut above }) = middle;
    }
    left -= room.iter().map(|room| level.min(*room)).sum::<u64>();
    for (share, room) in shares.iter_mut().zip(room) {
        let extra = u64::from(room > level && left > 0);
        *share += level.min(room) + extra;
        left -= extra;
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_demand_and_nothing_is_left_that_could_be_used() {
        assert_eq!(divide(20, &[(16, 16); 3]), [7, 7, 6]);
        assert_eq!(divide(20, &[(2, 16), (99, 16), (99, 4)]), [2, 14, 4]);
        assert_eq!(divide(20, &[(8, 16), (0, 16)]), [14, 6]);
        assert_eq!(divide(20, &[(0, 3), (9, 5)]), [3, 5]);
    }
}
