//! Who each process runs as.
//!
//! Accounts come straight from `/etc/passwd` and `/etc/group`: a static binary cannot load NSS.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use caps::{CapSet, Capability};
use ipc::config::User;
use ipc::confine::Identity;
use ipc::worker::Role;
use rustix::fs::Access;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread;

/// For a system without our accounts. The workers' ids follow it. systemd leaves this range unused,
/// and it fits in a user namespace of the usual size.
const FIXED_WORKSPACE_ID: u32 = 60900;
const NEEDED_FOR_PRIVSEP: [Capability; 6] = [
    Capability::CAP_SETUID,
    Capability::CAP_SETGID,
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_KILL,
];

#[derive(Clone, Debug)]
pub struct Account {
    pub user: User,
    pub name: String,
    /// `None` if the account has no home that exists.
    pub home: Option<PathBuf>,
}

pub struct Users {
    pub workspace: Account,
    /// Each worker's own ids, in the order of [`Role::ALL`], or why there is no privilege separation.
    pub workers: Result<[User; 3], String>,
}

impl Users {
    /// `tree` decides the default workspace user.
    pub fn choose(wanted: Option<&str>, tree: Option<&Path>) -> anyhow::Result<Self> {
        let accounts = Accounts::read();
        let wanted = wanted.map(|spec| accounts.find(spec.trim())).transpose()?;
        let workers = Role::ALL.map(|role| accounts.of_worker(role));
        if let Some(obstacle) = privsep_obstacle(&workers)? {
            let caller = Self::caller(&accounts, &obstacle)?;
            if let Some(other) = wanted.filter(|other| other.user.uid != geteuid().as_raw()) {
                bail!("EXEC_USER={:?}: cannot change user, because {obstacle}", other.name);
            }
            return Ok(caller);
        }
        let workspace = wanted.unwrap_or_else(|| accounts.default_for(tree));
        let mut uids: Vec<_> = workers.iter().map(|worker| worker.uid).collect();
        uids.extend([0].into_iter().chain(Some(workspace.user.uid).filter(|&uid| uid != 0)));
        uids.sort_unstable();
        if let Some(pair) = uids.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!(
                "uid {} belongs to a worker, which shares it with no one; set EXEC_USER",
                pair[0]
            );
        }
        Ok(Self { workspace, workers: Ok(workers) })
    }

    /// Every process runs as the user that started the daemon.
    pub fn only_caller(reason: &str) -> anyhow::Result<Self> {
        Self::caller(&Accounts::read(), reason)
    }

    fn caller(accounts: &Accounts, reason: &str) -> anyhow::Result<Self> {
        let mut workspace = accounts.of_id(geteuid().as_raw(), Some(getegid().as_raw()));
        workspace.user.groups = getgroups()?.into_iter().map(Gid::as_raw).collect();
        // Container engines give a uid without an account `HOME=/`.
        let home = std::env::var_os("HOME").map(PathBuf::from).filter(|h| h.parent().is_some());
        workspace.home = home.or(workspace.home);
        Ok(Self { workspace, workers: Err(reason.to_owned()) })
    }

    pub fn privsep(&self) -> bool {
        self.workers.is_ok()
    }

    /// Whether commands are kept from the daemon's processes and its secret.
    pub fn commands_confined(&self) -> bool {
        self.privsep() && self.workspace.user.uid != 0
    }

    /// `None` for a worker that stays the user that started the daemon.
    pub fn identity(&self, role: Role) -> Option<Identity> {
        let own = self.own(role)?;
        let acts_as = if role == Role::Execd { &self.workspace.user } else { own };
        Some(Identity { own_uid: own.uid, acts_as: acts_as.clone() })
    }

    /// The worker's own ids, if it has any.
    pub fn own(&self, role: Role) -> Option<&User> {
        let own = &self.workers.as_ref().ok()?[role as usize];
        (role != Role::Execd || self.commands_confined()).then_some(own)
    }

    /// The ids of commands, if they are not the daemon's.
    pub fn of_commands(&self) -> Option<&User> {
        self.commands_confined().then_some(&self.workspace.user)
    }

    pub fn workspace_access(&self, path: &Path, access: Access) -> rustix::io::Result<()> {
        access_as(self.of_commands(), path, access)
    }

    /// What every command gets: a few of the daemon's variables, the user's, then `COMPUTER_VAR_*`.
    pub fn command_environment(&self, home: &Path) -> Vec<(OsString, OsString)> {
        const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        let mut env = std::collections::BTreeMap::<OsString, OsString>::from([
            ("PATH".into(), DEFAULT_PATH.into()),
            ("HOME".into(), home.into()),
            ("USER".into(), (&self.workspace.name).into()),
            ("LOGNAME".into(), (&self.workspace.name).into()),
        ]);
        let mut given = Vec::new();
        for (name, value) in std::env::vars_os() {
            let Some(name) = name.to_str() else { continue };
            let passed = matches!(name, "PATH" | "TMPDIR" | "TZ" | "LANG" | "TERM");
            if (passed || name.starts_with("LC_")) && !value.is_empty() {
                env.insert(name.into(), value);
            } else if let Some(name) = name.strip_prefix("COMPUTER_VAR_").filter(|n| !n.is_empty())
            {
                given.push((name.into(), value));
            }
        }
        env.extend(given);
        env.into_iter().collect()
    }
}

/// Asks the kernel whether `user` may use `path`, from a thread with that user's ids.
fn access_as(user: Option<&User>, path: &Path, access: Access) -> rustix::io::Result<()> {
    let Some(user) = user else { return rustix::fs::access(path, access) };
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let ask = || {
        thread::set_thread_groups(&groups)?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, Uid::ROOT)?;
        rustix::fs::access(path, access)
    };
    std::thread::scope(|scope| scope.spawn(ask).join().expect("the thread does not panic"))
}

/// The first directory above `path` that `user` cannot pass through.
pub fn closed_ancestor<'a>(user: Option<&User>, path: &'a Path) -> Option<&'a Path> {
    let closed = |directory: &&Path| access_as(user, directory, Access::EXEC_OK).is_err();
    crate::paths::nearest_existing(path.parent()?).ancestors().take_while(closed).last()
}

/// The user who ran `sudo`.
pub fn sudo_uid() -> Option<u32> {
    std::env::var("SUDO_UID").ok()?.parse().ok()
}

fn privsep_obstacle(workers: &[User; 3]) -> anyhow::Result<Option<String>> {
    if !geteuid().is_root() {
        return Ok(Some("the daemon was not started as root".to_owned()));
    }
    let held = caps::read(None, CapSet::Effective)?;
    let missing = NEEDED_FOR_PRIVSEP.iter().filter(|capability| !held.contains(capability));
    let missing: Vec<_> = missing.map(ToString::to_string).collect();
    if !missing.is_empty() {
        return Ok(Some(format!("the daemon lacks {}", missing.join(", "))));
    }
    // A kernel without user namespaces has no such file.
    let Ok(map) = fs::read_to_string("/proc/self/uid_map") else { return Ok(None) };
    let numbers = map.split_whitespace().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let mapped = |uid| numbers.chunks_exact(3).any(|r| (r[0]..r[0] + r[2]).contains(&uid));
    let unmapped = workers.iter().find(|worker| !mapped(worker.uid.into()));
    Ok(unmapped.map(|worker| format!("this user namespace has no uid {}", worker.uid)))
}

struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    fn entry(&self, matches: impl Fn(&str, u32) -> bool) -> Option<Account> {
        self.passwd.lines().find_map(|line| {
            let fields: Vec<_> = line.split(':').collect();
            let &[name, _, uid, gid, _, home, ..] = fields.as_slice() else { return None };
            let (uid, gid) = (uid.parse().ok()?, gid.parse().ok()?);
            matches(name, uid).then(|| Account {
                user: User { uid, gid, groups: self.groups_of(name).collect() },
                name: name.to_owned(),
                home: Some(PathBuf::from(home)).filter(|h| h.parent().is_some() && h.is_dir()),
            })
        })
    }

    fn groups_of(&self, name: &str) -> impl Iterator<Item = u32> {
        self.group.lines().filter_map(move |line| {
            let mut fields = line.split(':').skip(2);
            let gid = fields.next()?.parse().ok()?;
            fields.next()?.split(',').any(|member| member == name).then_some(gid)
        })
    }

    fn named(&self, wanted: &str) -> Option<Account> {
        self.entry(|name, _| name == wanted)
    }

    fn of_id(&self, uid: u32, gid: Option<u32>) -> Account {
        let mut account = self.entry(|_, id| id == uid).unwrap_or_else(|| Account {
            user: User { uid, gid: uid, groups: Vec::new() },
            name: if uid == 0 { "root" } else { "workspace" }.to_owned(),
            home: None,
        });
        account.user.gid = gid.unwrap_or(account.user.gid);
        account
    }

    /// `spec` is `USER[:GROUP]`, each a name or a number.
    fn find(&self, spec: &str) -> anyhow::Result<Account> {
        let number = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
        let id = |text: &str| if text == "root" { Some(0) } else { number(text) };
        let (user, group) = spec.split_once(':').map_or((spec, None), |(u, g)| (u, Some(g)));
        let find = || {
            let mut account =
                id(user).map(|uid| self.of_id(uid, None)).or_else(|| self.named(user))?;
            if let Some(group) = group {
                let listed = |line: &str| {
                    line.strip_prefix(group)?.strip_prefix(':')?.split(':').nth(1).and_then(number)
                };
                account.user.gid = id(group).or_else(|| self.group.lines().find_map(listed))?;
            }
            Some(account)
        };
        find().with_context(|| {
            format!(
                "EXEC_USER={spec:?}: must be USER[:GROUP], each a number or a name \
                 in /etc/passwd or /etc/group"
            )
        })
    }

    fn default_for(&self, tree: Option<&Path>) -> Account {
        match tree.and_then(|tree| fs::metadata(tree).ok()).filter(|root| root.uid() != 0) {
            Some(root) => self.entry(|_, uid| uid == root.uid()).unwrap_or_else(|| {
                self.of_id(root.uid(), Some(root.gid()).filter(|&gid| gid != 0))
            }),
            None => self.named("workspace").unwrap_or_else(|| self.of_id(FIXED_WORKSPACE_ID, None)),
        }
    }

    fn of_worker(&self, role: Role) -> User {
        let fixed = FIXED_WORKSPACE_ID + 1 + role as u32;
        let account = self.named(&format!("computerd-{}", role.name()));
        let (uid, gid) = account.map_or((fixed, fixed), |found| (found.user.uid, found.user.gid));
        User { uid, gid, groups: Vec::new() }
    }
}
