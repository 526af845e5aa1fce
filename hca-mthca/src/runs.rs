//! Hands out runs of consecutive entries of a table, first fit.

use core::ops::Range;

/// The right to some entries. The default is to none.
#[derive(Default)]
pub(crate) struct Run(Range<u32>);

impl Run {
    pub(crate) fn start(&self) -> u32 {
        self.0.start
    }

    /// Its part of the table, so that no index can reach another run's.
    pub(crate) fn of<'a, T>(&self, table: &'a mut [T]) -> &'a mut [T] {
        table.get_mut(self.0.start as usize..self.0.end as usize).unwrap_or_default()
    }
}

/// Whether each entry is taken.
pub(crate) struct Runs<'a>(pub &'a mut [bool]);

impl Runs<'_> {
    pub(crate) fn take(&mut self, among: Range<u32>, len: u32) -> Option<Run> {
        let mut start = among.start;
        for index in among {
            let end = index.wrapping_add(1);
            if *self.0.get(index as usize)? {
                start = end;
            } else if end.wrapping_sub(start) == len {
                let run = Run(start..end);
                run.of(self.0).fill(true);
                return Some(run);
            }
        }
        None
    }

    #[expect(clippy::needless_pass_by_value, reason = "the right ends here")]
    pub(crate) fn give_back(&mut self, run: Run) {
        run.of(self.0).fill(false);
    }

    pub(crate) fn clear(&mut self) {
        self.0.fill(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_stays_among_its_entries_and_fills_the_first_gap_that_fits() {
        let mut runs = Runs(&mut [false; 8]);
        let [a, b, c] = [2, 1, 2].map(|len| runs.take(1..7, len).unwrap());
        assert_eq!([&a.0, &b.0, &c.0], [&(1..3), &(3..4), &(4..6)]);
        assert!(runs.take(1..7, 2).is_none() && runs.take(7..u32::MAX, 2).is_none());
        runs.give_back(a);
        assert_eq!(runs.take(0..8, 3).unwrap().0, 0..3);
        assert_eq!(c.of(&mut [0; 5]), [0; 0]);
    }
}
