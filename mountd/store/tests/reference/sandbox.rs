//! A store in a directory of its own, and the checks that hold it to the reference.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use ipc::ignore::Matcher;
use ipc::workspace::{CHUNK_BYTES, FileKind, SessionId};
use serde_json::json;
use store::apply::{Plan, apply};
use store::chunks::{self, Finder, Read};
use store::snapshots::Snapshots;
use store::version::{Version, hash};
use store::{Files, Follower, Keep, Options, Origin, Rev, Row, Step, Store, Table, scan};
use tempfile::TempDir;

use crate::faults::{Fault, Faulty};
use crate::tree::{self, Node, Tree};

const SESSION: SessionId = SessionId(1);
/// Room for a few whole chunks, so that snapshots are dropped and refused.
const SNAPSHOT_BYTES: u64 = 2 << 20;

pub struct Sandbox {
    pub store: Store,
    pub snapshots: Snapshots,
    pub backend: Arc<Faulty>,
    follower: Follower,
    /// What the follower has been told.
    followed: BTreeMap<String, FileKind>,
    fault: Fault,
    pub root: PathBuf,
    dir: TempDir,
}

impl Sandbox {
    pub fn new(fault: Fault) -> Self {
        // In memory, where flushing costs nothing.
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        for name in ["tree", "state"] {
            fs::create_dir(dir.path().join(name)).unwrap();
        }
        Self::open(dir, fault, true)
    }

    fn open(dir: TempDir, fault: Fault, first_start: bool) -> Self {
        let (root, state_dir) = (dir.path().join("tree"), dir.path().join("state"));
        let (tree, ignore) = (File::open(&root).unwrap(), Matcher::new(&[]).unwrap());
        let files = Arc::new(Files::open(tree.into(), &state_dir, ignore).unwrap());
        let (backend, index_path) = (Arc::new(Faulty::new(fault)), state_dir.join("index.db"));
        let options = Options {
            state_dir,
            index_path,
            discard_index: false,
            first_start,
            ignore: Vec::new(),
        };
        let store = Store::open(files, backend.clone(), options).unwrap();
        let follower = store.follow(Some(Rev::START)).unwrap();
        let snapshots =
            Snapshots::new(&store, &dir.path().join("state"), Some(SNAPSHOT_BYTES), first_start)
                .unwrap();
        Self { store, snapshots, backend, follower, followed: BTreeMap::new(), fault, root, dir }
    }

    /// Drops the store without closing it, which loses its marks and its open transaction.
    pub fn restart(self, first_start: bool, meanwhile: impl FnOnce(&std::path::Path)) -> Self {
        let Self { store, snapshots, fault, dir, .. } = self;
        drop((store, snapshots));
        meanwhile(dir.path());
        Self::open(dir, fault, first_start)
    }

    pub fn rows(&self) -> Vec<Row> {
        let all = |txn: &mut store::Txn| {
            scan::settle(txn)?;
            let paths = txn.index.live_below("")?;
            Ok(paths.iter().map(|path| txn.index.get(path).unwrap().unwrap()).collect())
        };
        self.store.transact(all).unwrap()
    }

    /// Returns the tree, once the index has been found to describe it.
    pub fn check_index(&self) -> Tree {
        let (tree, rows) = (tree::read(&self.root), self.rows());
        let indexed: BTreeMap<_, _> = rows.into_iter().map(|row| (row.path, row.version)).collect();
        assert_eq!(
            indexed,
            tree.iter().map(|(path, node)| (path.clone(), node.version())).collect()
        );
        tree
    }

    pub fn check_follower(&mut self) {
        let changes = self.store.transact(|txn| self.follower.next(txn)).unwrap();
        for changed in changes.paths {
            match changed.kind {
                Some(kind) => self.followed.insert(changed.path, kind),
                None => self.followed.remove(&changed.path),
            };
        }
        let kinds =
            tree::read(&self.root).into_iter().map(|(path, node)| (path, node.version().kind()));
        assert_eq!(self.followed, kinds.map(|(path, kind)| (path, kind.unwrap())).collect());
    }

    pub fn check_nothing_is_held(&self) {
        let objects = &self.store.files.objects;
        objects.release_all();
        assert_eq!((objects.count(), objects.stored_bytes()), (0, 0));
        let staged = fs::read_dir(self.dir.path().join("state/staging")).into_iter().flatten();
        assert_eq!(staged.count(), 0, "files are left in staging");
    }

    /// Holds every file's chunks, as an offer does, and returns those.
    pub fn offer(&self) -> Vec<Vec<u8>> {
        let tree = self.check_index();
        for row in self.rows() {
            let read = self.store.transact(|txn| chunks::hold_file(txn, SESSION, &row)).unwrap();
            assert!(matches!(read, Read::Same));
        }
        chunks_of(tree.values()).map(Vec::from).collect()
    }

    pub fn check_held(&self, offered: &[Vec<u8>]) {
        let mut bytes = Vec::new();
        for chunk in offered {
            let is_held =
                Finder::new(SESSION).read_held(&self.store.files, &hash(chunk), &mut bytes);
            assert!(is_held.unwrap() && bytes == *chunk, "an offered chunk is lost");
        }
    }

    /// The versions in `recovery/`, by path.
    pub fn recovered(&self) -> Vec<(String, Node)> {
        let dirs = fs::read_dir(self.dir.path().join("state/recovery")).into_iter().flatten();
        dirs.flat_map(|dir| tree::read(&dir.unwrap().path())).collect()
    }

    pub fn cursor(&self) -> serde_json::Value {
        self.store.transact(|txn| Ok(txn.index.ledger.host.clone())).unwrap()
    }

    /// Turns `from` into `to` as a host's push would, and keeps a copy of all that it displaces.
    pub fn push(&self, from: &Tree, to: &Tree, cursor: u64) -> store::Result<()> {
        let step = |path: &String, version| Step {
            path: path.clone(),
            version,
            origin: Origin::Host,
            mtime_ms: 1,
            keep: Keep::Copy,
        };
        let gone = from.keys().rev().filter(|path| !to.contains_key(*path));
        let changed = || to.iter().filter(|(path, node)| from.get(*path) != Some(node));
        let steps = gone.map(|path| step(path, Version::Deleted));
        let steps = steps.chain(changed().map(|(path, node)| step(path, node.version()))).collect();

        let mut uploader = self.store.files.objects.uploader(SESSION);
        for chunk in chunks_of(changed().map(|(_, node)| node)) {
            if self.store.transact(|txn| Finder::new(SESSION).promise(txn, &[hash(chunk)]))?
                == [false]
            {
                uploader.store(hash(chunk), chunk)?;
            }
        }
        drop(uploader);
        let plan = Plan { steps, session: SESSION, doubts: "doubts".into(), host: json!(cursor) };
        self.store.transact(|txn| apply(txn, plan, &str::to_owned))
    }
}

fn chunks_of<'a>(nodes: impl Iterator<Item = &'a Node>) -> impl Iterator<Item = &'a [u8]> {
    let files =
        nodes.filter_map(|node| if let Node::File(_, bytes) = node { Some(bytes) } else { None });
    files.flat_map(|bytes| bytes.chunks(CHUNK_BYTES))
}
