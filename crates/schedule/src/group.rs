//! Joins the schedules of a group's calls into one, whose lanes run the calls one after another.

use std::collections::{BTreeSet, HashMap};

use super::{Lane, Loop, Schedule};

impl Schedule {
    /// Makes every loop use the buffers of `call`.
    pub fn for_call(mut self, call: usize) -> Self {
        self.lanes.iter_mut().flat_map(|lane| &mut lane.loops).for_each(|each| each.call = call);
        self
    }

    /// Adds another call's loops to the lanes with the same copy and role, and gives it scratch of its own.
    pub fn append(&mut self, other: Self) {
        let scratch_base = self.scratch_bytes.next_multiple_of(256);
        self.scratch_bytes = scratch_base + other.scratch_bytes;
        self.block_per_lane |= other.block_per_lane;
        self.note = self.note.take().or(other.note);

        // Lanes that wait for each other name loops by index, so a copy's lanes must start the call level.
        let mut loops_so_far: HashMap<u32, usize> = HashMap::new();
        for lane in self.lanes.iter().filter(|_| self.block_per_lane) {
            let most = loops_so_far.entry(lane.copy).or_default();
            *most = lane.loops.len().max(*most);
        }
        for mut lane in other.lanes {
            lane.loops.iter_mut().for_each(|each| each.layout.scratch.base += scratch_base);
            let known =
                self.lanes.iter().position(|known| (known.copy, known.role) == (lane.copy, lane.role));
            let at = known.unwrap_or_else(|| {
                self.lanes.push(Lane { loops: Vec::new(), ..lane });
                self.lanes.len() - 1
            });
            let loops = &mut self.lanes[at].loops;
            if let (Some(&level), Some(first)) = (loops_so_far.get(&lane.copy), lane.loops.first()) {
                loops.resize(level, Loop { passes: 0, steps: [].into(), ..first.clone() });
            }
            loops.append(&mut lane.loops);
        }
        let in_use: BTreeSet<u32> = self.lanes.iter().map(|lane| lane.channel).collect();
        self.channels = self.channels.max(other.channels).max(in_use.len() as u32);
    }
}
