//! Reads a fetch from mountd, and carries on from the same place if mountd dies under it.

use ipc::AsyncChannel;
use ipc::workspace::{Cursor, Delivered, Download, Fetch, Hash, Reply, Request, Window};

use crate::rpc::Peer;
use crate::workspace::{Attempts, Workspace};

pub struct Downloader {
    workspace: Workspace,
    /// Asks for what is still to come, once `objects_read` hashes are dropped from it.
    request: Request,
    objects_read: usize,
    channel: Option<AsyncChannel>,
}

impl Downloader {
    pub fn objects(peer: &Peer, hashes: Vec<Hash>) -> Self {
        let request = Request::FetchObjects { session: peer.sync_id(), hashes };
        Self { workspace: peer.daemon().workspace.clone(), request, objects_read: 0, channel: None }
    }

    pub async fn changes(peer: &Peer, fetch: Fetch) -> Reply<(Window, Self)> {
        // One that starts from nothing is a new host in any case.
        if fetch.after.rev > 0 {
            peer.outlast_dead_sessions().await;
        }
        let workspace = peer.daemon().workspace.clone();
        let mut request = Request::Fetch(fetch);
        let (window, channel): (Window, _) = workspace.open(&request).await?;
        if let Request::Fetch(fetch) = &mut request {
            fetch.through = Some(window.block_cursor.clone());
        }
        Ok((window, Self { workspace, request, objects_read: 0, channel: Some(channel) }))
    }

    pub async fn next(&mut self) -> Reply<Download> {
        let item = self.receive().await?;
        match (&item, &mut self.request) {
            (Download::Object(_), _) => self.objects_read += 1,
            (Download::Entries(entries), Request::Fetch(fetch)) => {
                if let Some(last) = entries.last() {
                    fetch.after = Cursor { rev: last.rev, path: Some(last.path.clone()) };
                }
            }
            _ => {}
        }
        Ok(item)
    }

    /// The host has taken everything.
    pub async fn delivered(self) {
        if let (Request::Fetch(_), Some(channel)) = (self.request, self.channel) {
            // A mountd that misses this only assumes that the host knows less.
            channel.send(&Delivered).await.ok();
        }
    }

    async fn receive(&mut self) -> Reply<Download> {
        let mut attempts = Attempts::default();
        loop {
            if let Some(channel) = &mut self.channel {
                match channel.recv().await {
                    Ok(item) => return item,
                    Err(error) => attempts.again_after(error)?,
                }
            }
            if let Request::FetchObjects { hashes, .. } = &mut self.request {
                hashes.drain(..std::mem::take(&mut self.objects_read).min(hashes.len()));
                let (item, channel) = self.workspace.open(&self.request).await?;
                self.channel = Some(channel);
                return Ok(item);
            }
            self.channel = Some(self.workspace.open::<Window>(&self.request).await?.1);
        }
    }
}
