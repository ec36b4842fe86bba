//! The order in which one of nccl-tests' threads launches for its GPUs, kept by ranks that have a thread each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use collbench_core::{Error, Result};

/// A rank's place in a circle of ranks that act one after another.
pub struct LaunchOrder {
    current: Arc<AtomicU32>,
    own: u32,
    next: u32,
}

impl LaunchOrder {
    pub fn of_ranks(ranks: u32) -> impl Iterator<Item = Self> {
        let current = Arc::new(AtomicU32::new(0));
        (0..ranks).map(move |own| Self { current: current.clone(), own, next: (own + 1) % ranks })
    }

    /// Acts once the rank before has. It spins, since waking a thread takes longer than a launch.
    pub fn in_turn(&self, timeout: Duration, act: impl FnOnce() -> Result<()>) -> Result<()> {
        let began = Instant::now();
        while self.current.load(Ordering::Acquire) != self.own {
            if began.elapsed() > timeout {
                return Err(Error::Timeout("another rank of this thread has not launched".into()));
            }
            std::thread::yield_now();
        }
        let outcome = act();
        self.current.store(self.next, Ordering::Release);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn ranks_act_in_order_and_round_after_round() {
        let order = &Mutex::new(Vec::new());
        let launch_orders: Vec<_> = LaunchOrder::of_ranks(3).collect();
        std::thread::scope(|scope| {
            for launch_order in launch_orders.iter().rev() {
                let act = || {
                    order.lock().unwrap().push(launch_order.own);
                    Ok(())
                };
                scope.spawn(move || {
                    (0..2).try_for_each(|_| launch_order.in_turn(Duration::from_secs(60), act)).unwrap()
                });
            }
        });
        assert_eq!(*order.lock().unwrap(), [0, 1, 2, 0, 1, 2]);
    }

    #[test]
    fn a_turn_that_never_comes_times_out() {
        let second = LaunchOrder::of_ranks(2).nth(1).unwrap();
        assert!(matches!(second.in_turn(Duration::from_millis(1), || Ok(())), Err(Error::Timeout(_))));
    }
}
