//! Lets a bounded number of calls run, in the order asked, and takes room back from stalled clients.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

/// How long a ticket's holder may wait for its client.
#[derive(Clone, Copy)]
pub struct Patience {
    pub alone: Duration,
    /// While someone waits to enter. The holder that has waited longest gives way first.
    pub crowded: Duration,
}

pub struct Lane(Arc<LaneState>);

struct LaneState {
    room: Arc<Semaphore>,
    patience: Patience,
    capacity: usize,
    /// The calls of those inside and of those who wait. Past the capacity, the lane is crowded.
    demand: watch::Sender<usize>,
    /// Stalled holders line up for this. The one that has it is the next to give way.
    next_out: Arc<Mutex<()>>,
}

/// The right to have calls open, until it is dropped.
pub struct Ticket {
    claim: Claim,
    _room: OwnedSemaphorePermit,
    /// Dropped after the claim, so that no more give way than are needed.
    giving_way: Option<OwnedMutexGuard<()>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the transfer was dropped, since the client let it stall for {} s", .0.as_secs())]
pub struct Stalled(Duration);

impl Lane {
    pub fn new(capacity: usize, patience: Patience) -> Self {
        let (room, (demand, next_out)) = (Arc::new(Semaphore::new(capacity)), Default::default());
        Self(Arc::new(LaneState { room, patience, capacity, demand, next_out }))
    }

    /// Take room for all of a task's calls at once: tasks that each held a part would deadlock.
    pub async fn enter(&self, calls: u32) -> Ticket {
        let claim = Claim::new(&self.0, calls);
        let room = self.0.room.clone().acquire_many_owned(calls).await.expect("it is never closed");
        Ticket { claim, _room: room, giving_way: None }
    }

    pub fn try_enter(&self, calls: u32) -> Option<Ticket> {
        let room = self.0.room.clone().try_acquire_many_owned(calls).ok()?;
        Some(Ticket { claim: Claim::new(&self.0, calls), _room: room, giving_way: None })
    }
}

/// A part of the demand.
struct Claim {
    lane: Arc<LaneState>,
    calls: usize,
}

impl Claim {
    fn new(lane: &Arc<LaneState>, calls: u32) -> Self {
        lane.demand.send_modify(|demand| *demand += calls as usize);
        Self { lane: lane.clone(), calls: calls as usize }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.lane.demand.send_modify(|demand| *demand -= self.calls);
    }
}

impl Ticket {
    /// After an error, close the calls and drop the ticket.
    pub async fn wait_for_client<T>(
        &mut self,
        step: impl Future<Output = T>,
    ) -> Result<T, Stalled> {
        let Patience { alone, crowded } = self.claim.lane.patience;
        let lane = &self.claim.lane;
        let wanted = async {
            sleep(crowded).await;
            let next_out = lane.next_out.clone().lock_owned().await;
            lane.demand.subscribe().wait_for(|demand| *demand > lane.capacity).await.ok();
            next_out
        };
        tokio::select! {
            biased;
            done = timeout(alone, step) => done.map_err(|_| Stalled(alone)),
            next_out = wanted => {
                self.giving_way = Some(next_out);
                Err(Stalled(crowded))
            }
        }
    }

    /// Keeps `items` in a task of its own, so that they can be dropped while nobody polls them.
    /// `on_abandoned` runs if the reader then stays away, for five times the patience in all.
    pub fn relay<T: Send + 'static>(
        mut self,
        items: impl Stream<Item = T> + Send + 'static,
        on_abandoned: impl FnOnce() + Send + 'static,
    ) -> Relay<T> {
        let (asks, mut asked) = mpsc::channel::<Ask<T>>(1);
        tokio::spawn(async move {
            let longest = self.claim.lane.patience.alone.saturating_mul(5);
            let stalled = {
                let mut items = pin!(items);
                loop {
                    let mut ask = match self.wait_for_client(asked.recv()).await {
                        Ok(Some(ask)) => ask,
                        Ok(None) => return,
                        Err(stalled) => break stalled,
                    };
                    tokio::select! {
                        biased;
                        item = items.next() => match item {
                            Some(item) => drop(ask.send(Ok(item))),
                            None => return,
                        },
                        () = ask.closed() => return,
                    }
                }
            };
            drop(self);
            match timeout(longest.saturating_sub(stalled.0), asked.recv()).await {
                Ok(ask) => drop(ask.map(|ask| ask.send(Err(stalled)))),
                Err(_) => on_abandoned(),
            }
        });
        Relay(asks)
    }
}

type Ask<T> = oneshot::Sender<Result<T, Stalled>>;

/// Dropping it drops the items and the ticket.
pub struct Relay<T>(mpsc::Sender<Ask<T>>);

impl<T> Relay<T> {
    pub async fn next(&mut self) -> Result<Option<T>, Stalled> {
        let (ask, answer) = oneshot::channel();
        self.0.send(ask).await.ok();
        answer.await.ok().transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::stream;

    use super::*;

    const AT_ONCE: Duration = Duration::from_millis(1);

    #[tokio::test]
    async fn only_the_longest_stalled_gives_way_and_only_when_needed() {
        let lane = Lane::new(3, Patience { alone: Duration::MAX, crowded: AT_ONCE });
        let mut relays = Vec::new();
        for _ in 0..3 {
            relays.push(lane.enter(1).await.relay(stream::iter([1, 2]), || {}));
            // Until it has lined up, however late its task first runs.
            for _ in 0..3 {
                sleep(2 * AT_ONCE).await;
            }
        }
        assert!(lane.try_enter(1).is_none());
        let _ticket = lane.enter(1).await;
        sleep(5 * AT_ONCE).await;
        assert_eq!(relays[0].next().await, Err(Stalled(AT_ONCE)));
        for relay in &mut relays[1..] {
            for expected in [Some(1), Some(2), None] {
                assert_eq!(relay.next().await, Ok(expected));
            }
        }
        assert!(lane.try_enter(2).is_some());
    }

    #[tokio::test]
    async fn a_client_times_out_with_nobody_waiting() {
        let lane = Lane::new(1, Patience { alone: AT_ONCE, crowded: Duration::MAX });
        assert_eq!(
            lane.enter(1).await.wait_for_client(pending::<()>()).await,
            Err(Stalled(AT_ONCE))
        );
        let (tell, told) = oneshot::channel();
        let _unread = lane.enter(1).await.relay(stream::iter([1]), || tell.send(()).unwrap());
        told.await.unwrap();
        assert!(lane.try_enter(1).is_some());
    }

    #[tokio::test]
    async fn a_slow_source_is_no_stall_and_ends_with_its_reader() {
        let lane = Lane::new(1, Patience { alone: Duration::MAX, crowded: AT_ONCE });
        let mut relay = lane.enter(1).await.relay(stream::pending::<()>(), || {});
        tokio::select! {
            _ = relay.next() => panic!("it gave way"),
            _ = lane.enter(1) => panic!("there was no room"),
            () = sleep(20 * AT_ONCE) => {}
        }
        drop(relay);
        lane.enter(1).await;
    }
}
