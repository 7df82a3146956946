//! Writes a client's stream to a job's stdin.
//!
//! A call for each piece would cost several times what the copying does. So while pieces keep coming
//! and nobody else writes, the job's pipe is borrowed from its keeper.

use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use ipc::call::Calling;
use ipc::jobs::{BorrowStdin, Error, Recall, Reply, Write};
use nix::fcntl::{FcntlArg, fcntl};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::jobs::{Jobs, lost};

/// The most that is written in one turn, if others are waiting for theirs.
const PIECE_BYTES: usize = 256 << 10;
const USUAL_PIPE_BYTES: usize = 64 << 10;
const IDLE_PATIENCE: Duration = Duration::from_millis(100);
/// Each takes two descriptors beyond its connection's share. Other streams make a call for each piece.
static LOANS: Semaphore = Semaphore::const_new(8);

pub struct Feeder<'a> {
    jobs: &'a Jobs,
    id: &'a str,
    loan: Option<Loan>,
    is_lendable: bool,
}

struct Loan {
    pipe: pipe::Sender,
    call: Calling<BorrowStdin>,
    is_widened: bool,
    _permit: SemaphorePermit<'static>,
}

impl<'a> Feeder<'a> {
    pub fn new(jobs: &'a Jobs, id: &'a str) -> Self {
        Self { jobs, id, loan: None, is_lendable: true }
    }

    /// All waiting between pieces has to go through this, or other writers would wait too.
    pub async fn idle_until<T>(&mut self, next: impl Future<Output = T>) -> T {
        let mut next = pin!(next);
        if let Some(loan) = &mut self.loan {
            tokio::select! {
                biased;
                _ = loan.call.item() => {}
                next = &mut next => return next,
                () = tokio::time::sleep(IDLE_PATIENCE) => {}
            }
            self.loan = None;
        }
        next.await
    }

    /// Returns when the job's input has taken all of `data`.
    pub async fn feed(&mut self, mut data: Bytes) -> Reply<()> {
        while !data.is_empty() {
            let piece = data.split_to(data.len().min(PIECE_BYTES));
            match self.borrow().await? {
                Some(loan) => {
                    // A task, so that a piece is finished although its client leaves, as in a call.
                    let written = tokio::spawn(loan.write(piece)).await;
                    self.loan = written.map_err(|error| lost(error.into()))??;
                }
                None => self.jobs.ask(Write { id: self.id.to_owned(), data: piece }).await?,
            }
        }
        Ok(())
    }

    async fn borrow(&mut self) -> Reply<Option<Loan>> {
        if self.loan.is_none()
            && self.is_lendable
            && let Ok(_permit) = LOANS.try_acquire()
        {
            let (pipe, call) = self.jobs.open(BorrowStdin { id: self.id.to_owned() }).await?;
            let pipe =
                pipe.and_then(|fd| fd.into_owned().and_then(pipe::Sender::from_owned_fd).ok());
            self.is_lendable = pipe.is_some();
            return Ok(pipe.map(|pipe| Loan { pipe, call, is_widened: false, _permit }));
        }
        Ok(self.loan.take())
    }
}

impl Loan {
    /// Gives the loan, unless it was recalled.
    async fn write(mut self, mut piece: Bytes) -> Reply<Option<Self>> {
        if piece.len() > USUAL_PIPE_BYTES && !std::mem::replace(&mut self.is_widened, true) {
            // The user's quota for pipes may be used up, and a small one works too.
            fcntl(&self.pipe, FcntlArg::F_SETPIPE_SZ(PIECE_BYTES as i32)).ok();
        }
        let mut is_recalled = false;
        while !piece.is_empty() {
            tokio::select! {
                biased;
                item = self.call.item() => {
                    let Recall = item.map_err(lost)??;
                    is_recalled = true;
                }
                written = self.pipe.write(&piece) => piece.advance(written.or(Err(Error::BrokenPipe))?),
            }
        }
        Ok((!is_recalled).then_some(self))
    }
}
