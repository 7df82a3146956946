//! Reads a fetch from mountd, and carries on from the same place if mountd dies under it.

use ipc::call::Calling;
use ipc::workspace::{Cursor, Delivered, Download, Fetch, FetchObjects, Hash, Reply, Window};

use crate::rpc::Peer;
use crate::workspace::{Attempts, MountdCall, Workspace};

/// A call whose items are [`Download`]s.
pub trait Resumable:
    MountdCall<Item = Download, Reply: Send, Input: Send + Sync> + Send + Sync
{
    /// What tells mountd that the host has taken everything.
    const RECEIPT: Option<Self::Input>;

    /// Asks for what follows, given how many objects have come, and the last entry.
    fn rest(&self, objects: usize, last: Option<&Cursor>) -> Self;
}

impl Resumable for Fetch {
    const RECEIPT: Option<Delivered> = Some(Delivered);

    fn rest(&self, _: usize, last: Option<&Cursor>) -> Self {
        Self { after: last.unwrap_or(&self.after).clone(), ..self.clone() }
    }
}

impl Resumable for FetchObjects {
    const RECEIPT: Option<Self::Input> = None;

    fn rest(&self, objects: usize, _: Option<&Cursor>) -> Self {
        Self { session: self.session, hashes: self.hashes.iter().skip(objects).copied().collect() }
    }
}

pub struct Downloader<C> {
    workspace: Workspace,
    call: C,
    objects: usize,
    last: Option<Cursor>,
    calling: Option<Calling<C>>,
}

impl Downloader<FetchObjects> {
    pub fn objects(peer: &Peer, hashes: Vec<Hash>) -> Self {
        Self::new(peer, FetchObjects { session: peer.sync_id(), hashes }, None)
    }
}

impl Downloader<Fetch> {
    pub async fn changes(peer: &Peer, mut fetch: Fetch) -> Reply<(Window, Self)> {
        // One that starts from nothing is a new host in any case.
        if fetch.after.rev > 0 {
            peer.outlast_dead_sessions().await;
        }
        let (window, calling) = peer.daemon().workspace.open(fetch.clone()).await?;
        fetch.through = Some(window.block_cursor.clone());
        Ok((window, Self::new(peer, fetch, Some(calling))))
    }
}

impl<C: Resumable> Downloader<C> {
    fn new(peer: &Peer, call: C, calling: Option<Calling<C>>) -> Self {
        Self { workspace: peer.daemon().workspace.clone(), call, objects: 0, last: None, calling }
    }

    pub async fn next(&mut self) -> Reply<Download> {
        let item = self.receive().await?;
        match &item {
            Download::Object(_) => self.objects += 1,
            Download::Entries(entries) => {
                if let Some(last) = entries.last() {
                    self.last = Some(Cursor { rev: last.rev, path: Some(last.path.clone()) });
                }
            }
            Download::End => {}
        }
        Ok(item)
    }

    /// The host has taken everything.
    pub async fn delivered(self) {
        if let (Some(receipt), Some(calling)) = (C::RECEIPT, self.calling) {
            // A mountd that misses this only assumes that the host knows less.
            calling.send(&receipt).await.ok();
        }
    }

    async fn receive(&mut self) -> Reply<Download> {
        let mut attempts = Attempts::default();
        loop {
            if let Some(calling) = &mut self.calling {
                match calling.item().await {
                    Ok(item) => return item,
                    Err(error) => attempts.again_after(error)?,
                }
            }
            self.calling = None;
            let rest = self.call.rest(self.objects, self.last.as_ref());
            self.calling = Some(self.workspace.open(rest).await?.1);
        }
    }
}
