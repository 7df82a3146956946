//! What a method sees of its session: async ends for streams.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use futures_util::future::BoxFuture;
use ipc::workspace::{EndSession, SessionId};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::defuse::defuse;
use crate::caller::Caller;
use crate::capnweb::{Call, Error, Id, Session, Source, Value};
use crate::daemon::Daemon;

pub type Method = fn(&Peer, Value) -> BoxFuture<'_, Result<Value, Error>>;

/// What a session serves, by paths from its root object.
#[derive(Clone, Copy)]
pub struct Root {
    /// Whether a path leads to an object or a method.
    pub exists: fn(&[String]) -> bool,
    pub method: fn(&[String]) -> Option<Method>,
}

#[derive(Clone)]
pub struct Peer(Arc<PeerState>);

struct PeerState {
    daemon: Arc<Daemon>,
    root: Root,
    caller: Caller,
    session: Mutex<Session>,
    /// Streams take turns at the socket, in the order they asked.
    turn: tokio::sync::Mutex<()>,
    sync_id: OnceLock<SessionId>,
    /// By exec id, what closes when the latest call on it has its answer.
    latest_calls: Mutex<FxHashMap<String, oneshot::Receiver<()>>>,
}

impl Peer {
    pub(super) fn new(daemon: Arc<Daemon>, root: Root, caller: Caller) -> Self {
        let session = Mutex::new(Session::new(root.exists));
        Self(Arc::new(PeerState {
            daemon,
            root,
            caller,
            session,
            turn: <_>::default(),
            sync_id: OnceLock::new(),
            latest_calls: Mutex::default(),
        }))
    }

    pub fn daemon(&self) -> &Daemon {
        &self.0.daemon
    }

    pub fn caller(&self) -> &Caller {
        &self.0.caller
    }

    pub fn sync_id(&self) -> SessionId {
        let random = || SessionId((uuid::Uuid::new_v4().as_u64_pair().0 >> 1) | 1);
        *self.0.sync_id.get_or_init(random)
    }

    /// For a method that returns a stream, before it does anything.
    pub fn check_streams(&self) -> Result<(), Error> {
        self.session().check_streams()
    }

    /// `name` is what an error calls `value`.
    pub fn reader(&self, name: &str, value: Value) -> Result<Reader, Error> {
        match value {
            Value::Readable(pipe) => Ok(Reader { peer: self.clone(), pipe }),
            _ => Err(Error::coded("EINVAL", format_args!("'{name}' must be a stream"))),
        }
    }

    /// A stream for a result. `produce` runs once it is sent, and is dropped if it is cancelled.
    pub fn stream<F>(&self, produce: impl FnOnce(Writer) -> F + Send + 'static) -> Value
    where
        F: Future<Output = Result<(), Error>> + Send,
    {
        let peer = self.clone();
        Value::Source(Source::new(move |pipe| {
            tokio::spawn(async move {
                let writer = Writer { peer, pipe };
                tokio::select! {
                    biased;
                    () = writer.wait(Session::poll_cancelled) => {}
                    () = async { writer.end(produce(writer.clone()).await.err()).await } => {}
                }
                writer.peer.session().forget(pipe);
            });
        }))
    }

    pub(super) fn session(&self) -> MutexGuard<'_, Session> {
        self.0.session.lock()
    }

    pub(super) fn spawn(&self, call: Call) {
        let peer = self.clone();
        let argument = call.args.into_iter().next().unwrap_or_default();
        // Calls on one exec take effect in the order they came.
        let mut turn = exec_id(&call.path, &argument).map(|id| {
            let (running, answered) = oneshot::channel();
            (running, self.0.latest_calls.lock().insert(id, answered))
        });
        tokio::spawn(async move {
            if let Some((_, Some(earlier))) = &mut turn {
                earlier.await.ok();
            }
            let outcome = match (peer.0.root.method)(&call.path) {
                Some(method) => method(&peer, argument).await,
                None => Err(Error::not_a_function(&call.path)),
            };
            if turn.take().is_some() {
                peer.0
                    .latest_calls
                    .lock()
                    .retain(|_, call| call.try_recv() == Err(TryRecvError::Empty));
            }
            peer.daemon().counters.calls.add(1);
            peer.daemon().counters.failed_calls.add(outcome.is_err().into());
            tracing::debug!(
                caller = %peer.caller(),
                method = format!("{:.100}", call.path.join(".")),
                // Its message may quote an argument.
                error = outcome.as_ref().err().map(|error| error.code.unwrap_or(error.name)),
                "call"
            );
            peer.session().finish(call.id, outcome.map_err(defuse));
        });
    }
}

/// The exec that a call is about, if it names one.
fn exec_id(path: &[String], argument: &Value) -> Option<String> {
    let Value::Object(members) = argument else { return None };
    match members.iter().rfind(|(key, _)| key == "id") {
        Some((_, Value::String(id))) if path.first()? == "shell" => Some(id.clone()),
        _ => None,
    }
}

/// After the socket has closed and the last call has ended, so that mountd hears of it last.
impl Drop for PeerState {
    fn drop(&mut self) {
        if let Some(&session) = self.sync_id.get() {
            let daemon = self.daemon.clone();
            tokio::spawn(async move {
                daemon.mountd.ask(EndSession { session }).await.ok();
            });
        }
    }
}

pub struct Reader {
    peer: Peer,
    pipe: Id,
}

impl Reader {
    pub async fn next(&self) -> Result<Option<Value>, Error> {
        poll_fn(|context| self.peer.session().poll_read(self.pipe, context.waker())).await
    }
}

#[derive(Clone)]
pub struct Writer {
    peer: Peer,
    pipe: Id,
}

impl Writer {
    /// Returns when there is room for another item, so that none is made before it can go.
    pub async fn write(&self, item: Value) {
        {
            let _turn = self.peer.0.turn.lock().await;
            poll_fn(|context| self.peer.session().poll_backlog(context.waker())).await;
            self.peer.session().write(self.pipe, &item);
        }
        drop(item);
        self.wait(Session::poll_window).await;
    }

    /// Returns when the peer has read all that was written.
    pub async fn answered(&self) {
        self.wait(Session::poll_answered).await;
    }

    /// Returns when the peer has taken the whole stream.
    pub async fn close(&self) {
        self.end(None).await;
    }

    async fn end(&self, failure: Option<Error>) {
        if failure.is_some() {
            // An abort overtakes writes that the peer has not read yet.
            self.answered().await;
        }
        self.peer.session().end(self.pipe, failure.map(defuse));
        self.answered().await;
    }

    async fn wait(&self, poll: fn(&mut Session, Id, &Waker) -> Poll<()>) {
        poll_fn(|context| poll(&mut self.peer.session(), self.pipe, context.waker())).await;
    }
}
