//! Hands out runs of consecutive units, first fit.

/// A byte for each unit, which says whether it is taken.
pub(crate) struct Runs<'a>(pub(crate) &'a mut [u8]);

impl Runs<'_> {
    pub(crate) fn take(&mut self, floor: u32, len: u32) -> Option<u32> {
        let mut start = floor;
        for (index, &is_taken) in self.0.iter().enumerate().skip(floor as usize) {
            let end = (index as u32).wrapping_add(1);
            if is_taken != 0 {
                start = end;
            } else if end.wrapping_sub(start) == len {
                self.mark(start, len, 1);
                return Some(start);
            }
        }
        None
    }

    pub(crate) fn give_back(&mut self, start: u32, len: u32) {
        self.mark(start, len, 0);
    }

    fn mark(&mut self, start: u32, len: u32, value: u8) {
        self.0.iter_mut().skip(start as usize).take(len as usize).for_each(|unit| *unit = value);
    }
}
