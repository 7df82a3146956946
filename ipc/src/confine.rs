//! How a worker gives up its privileges. Every drop is checked after it is made.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use caps::{CapSet, Capability, CapsHashSet};
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope, path_beneath_rules,
};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{self, Gid, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet};
use serde::{Deserialize, Serialize};

use crate::Fd;
use crate::config::User;
use crate::role::Role;

/// What mountd keeps where commands are root: enough to do to a file what they can.
const ROOT_MOUNTD_CAPABILITIES: [Capability; 4] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
];
const LANDLOCK_ABI: ABI = ABI::V6;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Confinement {
    /// `None` stays the user that started the daemon.
    pub identity: Option<Identity>,
    /// All of the filesystem that Landlock leaves to mountd or rpcd. Missing paths are skipped.
    pub readable: Vec<PathBuf>,
    pub writable: Vec<Fd>,
    /// Joined first: cgroup v1 lets no process move whose effective uid is not its real or saved one.
    pub cgroups: Vec<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// The real and saved uid, which decide who may signal the worker.
    pub own_uid: u32,
    /// A worker may swap its effective gid for this one, and back.
    pub real_gid: u32,
    /// The effective uid and all groups, which decide what the worker may open.
    pub acts_as: User,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protection {
    NotDumpable,
    OwnUid,
    EmptyBoundingSet,
    NoNewPrivs,
    Landlock,
    Seccomp,
}

impl Protection {
    pub fn name(self) -> &'static str {
        match self {
            Self::NotDumpable => "not-dumpable",
            Self::OwnUid => "own-uid",
            Self::EmptyBoundingSet => "empty-bounding-set",
            Self::NoNewPrivs => "no-new-privs",
            Self::Landlock => "landlock",
            Self::Seccomp => "seccomp",
        }
    }
}

/// Must be called while the process has one thread.
pub fn apply(role: Role, confinement: Confinement) -> anyhow::Result<Vec<Protection>> {
    let mut active = vec![Protection::NotDumpable];
    for cgroup in &confinement.cgroups {
        std::fs::write(cgroup.join("cgroup.procs"), "0")
            .with_context(|| format!("cannot join the cgroup {cgroup:?}"))?;
    }
    // Commands inherit from execd. Where they are root or the starting user, `sudo` must work.
    if role == Role::Execd && confinement.identity.is_none() {
        return Ok(active);
    }
    if limit_bounding_set(&[])? {
        active.push(Protection::EmptyBoundingSet);
    }
    prctl::set_no_new_privs()?;
    ensure!(prctl::get_no_new_privs()?, "no_new_privs did not take effect");
    active.push(Protection::NoNewPrivs);
    if role != Role::Execd {
        setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
        match restrict_paths(role, &confinement) {
            Ok(RulesetStatus::NotEnforced) => {}
            Ok(_) => active.push(Protection::Landlock),
            Err(error) => tracing::warn!("running without Landlock: {error}"),
        }
    }
    if let Some(identity) = &confinement.identity {
        change_ids(identity).with_context(|| format!("cannot become uid {}", identity.own_uid))?;
        active.push(Protection::OwnUid);
    }
    let is_root_mountd = role == Role::Mountd && unistd::geteuid().is_root();
    keep_capabilities(if is_root_mountd { &ROOT_MOUNTD_CAPABILITIES } else { &[] })?;
    if confinement.identity.as_ref().is_some_and(|identity| identity.acts_as.uid != 0) {
        ensure!(unistd::seteuid(Uid::from_raw(0)).is_err(), "root could be regained");
    }
    // A change of ids resets this to the system's `suid_dumpable`.
    prctl::set_dumpable(false)?;
    ensure!(!prctl::get_dumpable()?, "the process is still dumpable");
    Ok(active)
}

/// Leaves the calling thread, and whatever it starts from now on, at most the `kept` capabilities.
pub fn limit_capabilities(kept: &[Capability]) -> anyhow::Result<()> {
    limit_bounding_set(kept)?;
    // Otherwise root regains its whole bounding set by starting a program.
    prctl::set_no_new_privs()?;
    keep_capabilities(kept)
}

/// Returns whether the set is now within `kept`, which takes `CAP_SETPCAP` unless it already was.
fn limit_bounding_set(kept: &[Capability]) -> anyhow::Result<bool> {
    let mut is_within = true;
    for index in (0..64).filter(|&index| kept.iter().all(|kept| kept.index() != index)) {
        let capability = CapabilitySet::from_bits_retain(1 << index);
        match thread::remove_capability_from_bounding_set(capability) {
            Ok(()) => {}
            // Without the right to drop any, or past the last that this kernel knows.
            Err(_) => match thread::capability_is_in_bounding_set(capability) {
                Err(Errno::INVAL) => break,
                is_in_set => is_within &= !is_in_set?,
            },
        }
    }
    Ok(is_within)
}

fn change_ids(identity: &Identity) -> anyhow::Result<()> {
    let (own, effective) = (Uid::from_raw(identity.own_uid), Uid::from_raw(identity.acts_as.uid));
    let (real_gid, gid) = (Gid::from_raw(identity.real_gid), Gid::from_raw(identity.acts_as.gid));
    let groups: Vec<_> = identity.acts_as.groups.iter().copied().map(Gid::from_raw).collect();
    prctl::set_keepcaps(true)?;
    unistd::setgroups(&groups)?;
    unistd::setresgid(real_gid, gid, gid)?;
    unistd::setresuid(own, effective, own)?;
    prctl::set_keepcaps(false)?;

    let (uids, gids) = (unistd::getresuid()?, unistd::getresgid()?);
    ensure!([uids.real, uids.effective, uids.saved] == [own, effective, own], "wrong uids");
    ensure!([gids.real, gids.effective, gids.saved] == [real_gid, gid, gid], "wrong gids");
    ensure!(unistd::getgroups()?.iter().all(|group| groups.contains(group)), "wrong groups");
    Ok(())
}

/// Keeps those of `wanted` that the process has. The ambient set empties with the inheritable one.
fn keep_capabilities(wanted: &[Capability]) -> anyhow::Result<()> {
    let mut kept = caps::read(None, CapSet::Permitted)?;
    kept.retain(|capability| wanted.contains(capability));
    let none = CapsHashSet::new();
    for (set, value) in
        [(CapSet::Inheritable, &none), (CapSet::Effective, &kept), (CapSet::Permitted, &kept)]
    {
        caps::set(None, set, value)?;
        ensure!(caps::read(None, set)? == *value, "the {set:?} capabilities were not dropped");
    }
    Ok(())
}

fn restrict_paths(role: Role, confinement: &Confinement) -> anyhow::Result<RulesetStatus> {
    let mut ruleset = Ruleset::default();
    if role == Role::Mountd {
        // Without this right, which came in Linux 5.19, Landlock refuses every move of a file.
        ruleset = ruleset
            .set_compatibility(CompatLevel::SoftRequirement)
            .handle_access(AccessFs::Refer)?
            .set_compatibility(CompatLevel::BestEffort);
    }
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let write = AccessFs::from_all(LANDLOCK_ABI) & !(AccessFs::Execute | AccessFs::IoctlDev);
    let mut ruleset = ruleset
        .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(LANDLOCK_ABI))?
        .create()?
        .add_rules(path_beneath_rules(&confinement.readable, read))?;
    for directory in &confinement.writable {
        ruleset = ruleset.add_rule(PathBeneath::new(directory, write))?;
    }
    Ok(ruleset.restrict_self()?.ruleset)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::ErrorKind::PermissionDenied;

    use super::*;

    #[test]
    fn landlock_leaves_only_the_named_directories() {
        let root = tempfile::tempdir().unwrap();
        let [tree, state, readable, outside] =
            ["tree", "state", "readable", "outside"].map(|name| {
                let directory = root.path().join(name);
                fs::create_dir(&directory).unwrap();
                fs::write(directory.join("file"), name).unwrap();
                directory
            });
        std::os::unix::fs::symlink(&outside, tree.join("link")).unwrap();
        let confinement = Confinement {
            readable: vec![readable.clone(), root.path().join("missing")],
            writable: [&tree, &state].map(|path| Fd::new(File::open(path).unwrap())).into(),
            ..Default::default()
        };
        // Landlock binds only the thread that asks for it.
        let confined = move || {
            if restrict_paths(Role::Mountd, &confinement).unwrap() == RulesetStatus::NotEnforced {
                assert!(std::env::var_os("CI").is_none(), "this kernel has no Landlock");
                return eprintln!("skipped: this kernel has no Landlock");
            }
            fs::rename(state.join("file"), tree.join("moved")).unwrap();
            assert_eq!(fs::read(readable.join("file")).unwrap(), b"readable");
            assert_eq!(fs::write(readable.join("file"), "").unwrap_err().kind(), PermissionDenied);
            assert_eq!(fs::read(tree.join("link/file")).unwrap_err().kind(), PermissionDenied);
            assert_eq!(fs::write(outside.join("new"), "").unwrap_err().kind(), PermissionDenied);
        };
        std::thread::spawn(confined).join().unwrap();
    }
}
