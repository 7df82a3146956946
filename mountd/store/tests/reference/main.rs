//! Random operations on a real store, checked against a plain tree. `SEED` and `STORE_CASES` vary it.

mod commands;
mod faults;
mod history;
mod sandbox;
mod tree;

use std::panic::{AssertUnwindSafe, catch_unwind};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::commands::{Command, any_command};
use crate::faults::Fault;
use crate::history::{Act, History, any_act};
use crate::sandbox::Sandbox;
use crate::tree::{Node, Tree, any_node, any_path};

type Entries = Vec<(&'static str, Option<Node>)>;

#[derive(Clone, Debug)]
enum Operation {
    Command(&'static str, Command),
    Settle,
    Follow,
    Offer,
    Push(Entries),
    Snapshots(Act),
    Restart { first_start: bool, loses_index: bool },
}

fn any_entries() -> impl Strategy<Value = Entries> {
    prop::collection::vec((any_path(), any_node()), 1..5)
}

fn any_operations(most: usize) -> impl Strategy<Value = Vec<Operation>> {
    let restart = |(first_start, loses_index)| Operation::Restart { first_start, loses_index };
    let operation = prop_oneof![
        20 => any_command().prop_map(|(path, command)| Operation::Command(path, command)),
        3 => Just(Operation::Settle),
        4 => Just(Operation::Follow),
        2 => Just(Operation::Offer),
        3 => any_entries().prop_map(Operation::Push),
        8 => any_act().prop_map(Operation::Snapshots),
        1 => any::<(bool, bool)>().prop_map(restart),
    ];
    prop::collection::vec(operation, 0..most)
}

fn config(share: u32) -> Config {
    let read = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (cases, rng_seed) =
        (read("STORE_CASES", 200) as u32 / share, RngSeed::Fixed(read("SEED", 1)));
    Config { cases, rng_seed, failure_persistence: None, ..Config::default() }
}

fn after(tree: &Tree, entries: &Entries) -> Tree {
    let mut tree = tree.clone();
    entries.iter().for_each(|(path, node)| tree::set(&mut tree, path, node.clone()));
    tree
}

fn play(operations: &[Operation], fault: Fault) -> Sandbox {
    let (mut sandbox, mut offered) = (Sandbox::new(fault), Vec::new());
    let mut history = History::default();
    for operation in operations {
        match operation {
            Operation::Command(path, command) => {
                drop(commands::run(&sandbox.store.files, &sandbox.root, path, command));
            }
            Operation::Snapshots(act) => history.act(&sandbox, act),
            Operation::Settle => drop(sandbox.check_index()),
            Operation::Follow => sandbox.check_follower(),
            Operation::Offer => offered = sandbox.offer(),
            Operation::Push(entries) => {
                let before = sandbox.check_index();
                let expected = after(&before, entries);
                sandbox.push(&before, &expected, 0).unwrap();
                assert_eq!(tree::read(&sandbox.root), expected);
                check_kept(&sandbox, &before, &expected);
            }
            &Operation::Restart { first_start, loses_index } => {
                sandbox.check_held(&std::mem::take(&mut offered));
                sandbox = sandbox.restart(first_start, |dir| {
                    for name in ["index.db", "index.db-wal"].iter().filter(|_| loses_index) {
                        let _ = std::fs::remove_file(dir.join("state").join(name));
                    }
                });
            }
        }
    }
    sandbox.check_held(&offered);
    history.finish(&sandbox);
    sandbox
}

/// The bytes of every file and symlink that `before` had are still at its path, or in `recovery/`.
fn check_kept(sandbox: &Sandbox, before: &Tree, now: &Tree) {
    let recovered = sandbox.recovered();
    for (path, node) in before.iter().filter(|(_, node)| !matches!(node, Node::Dir(_))) {
        let is_same = |other: &Node| match (node, other) {
            (Node::File(_, bytes), Node::File(_, other)) => bytes == other,
            _ => node == other,
        };
        let is_kept = recovered.iter().any(|(at, other)| at == path && is_same(other));
        assert!(is_kept || now.get(path).is_some_and(is_same), "{path} is lost");
    }
}

/// Replays the operations for each point of the last push at which the fault can strike.
fn at_every_point(operations: &[Operation], entries: &Entries, fault: Fault) {
    for point in 0.. {
        let mut sandbox = play(operations, fault);
        let before = sandbox.check_index();
        let (expected, old_cursor) = (after(&before, entries), sandbox.cursor());
        sandbox.backend.arm(point);
        let pushed = catch_unwind(AssertUnwindSafe(|| sandbox.push(&before, &expected, 7)));
        let has_struck = sandbox.backend.disarm();
        match pushed {
            Ok(Ok(())) if has_struck => {
                // A directory that could not be cleared is set aside instead.
                let mut tree = sandbox.check_index();
                assert!(tree.extract_if(.., |path, _| path.starts_with("displaced-")).count() > 0);
                assert_eq!(tree, expected);
                continue;
            }
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                assert!(has_struck, "{error}");
                assert_eq!(sandbox.cursor(), old_cursor);
                let reached = sandbox.check_index();
                check_kept(&sandbox, &before, &reached);
                sandbox.check_nothing_is_held();
                sandbox.push(&reached, &expected, 7).unwrap();
            }
            Err(panic) if !has_struck => std::panic::resume_unwind(panic),
            Err(_) => sandbox = sandbox.restart(false, |_| ()),
        }
        assert_eq!(sandbox.check_index(), expected, "after a {fault:?} at point {point}");
        assert_eq!(sandbox.cursor(), 7);
        check_kept(&sandbox, &before, &expected);
        sandbox.check_follower();
        sandbox.check_nothing_is_held();
        if !has_struck {
            return;
        }
    }
}

/// Restores the tree as it was before the commands, with a crash at each point in turn.
fn restore_at_every_point(operations: &[Operation], commands: &[(&str, Command)]) {
    for point in 0.. {
        let mut sandbox = play(operations, Fault::Crash);
        let (expected, Sandbox { store, snapshots, root, .. }) = (sandbox.check_index(), &sandbox);
        let Ok(taken) = snapshots.take(store, None) else { return };
        commands.iter().for_each(|(path, it)| drop(commands::run(&store.files, root, path, it)));
        let before = sandbox.check_index();
        sandbox.backend.arm(point);
        let restore = || snapshots.restore(store, &history::whole(&taken.id), false);
        let restored = catch_unwind(AssertUnwindSafe(restore));
        let has_struck = sandbox.backend.disarm();
        match restored {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => {
                assert!(error.to_string().contains("no room"), "{error}");
                return assert_eq!(sandbox.check_index(), before);
            }
            Err(panic) if !has_struck => std::panic::resume_unwind(panic),
            Err(_) => sandbox = sandbox.restart(false, |_| ()),
        }
        assert_eq!(sandbox.check_index(), expected, "after a crash at point {point}");
        if !has_struck {
            return;
        }
    }
}

#[test]
fn a_push_whose_staged_files_are_lost_in_a_crash_does_not_count() {
    let file = |text: &str| Tree::from([("a".into(), Node::File(0o700, text.into()))]);
    let sandbox = Sandbox::new(Fault::Crash);
    sandbox.push(&Tree::new(), &file("old"), 1).unwrap();
    sandbox.backend.arm(0);
    catch_unwind(AssertUnwindSafe(|| sandbox.push(&file("old"), &file("new"), 2))).unwrap_err();
    let lose = |dir: &std::path::Path| std::fs::remove_dir_all(dir.join("state/staging")).unwrap();
    let sandbox = sandbox.restart(false, lose);
    assert_eq!((sandbox.check_index(), sandbox.cursor()), (file("old"), 1.into()));
}

proptest! {
    #![proptest_config(config(1))]

    #[test]
    fn the_index_and_its_followers_describe_the_tree(operations in any_operations(60)) {
        let mut sandbox = play(&operations, Fault::Crash);
        sandbox.check_follower();
        sandbox.check_index();
        sandbox.check_nothing_is_held();
    }
}

proptest! {
    #![proptest_config(config(4))]

    #[test]
    fn a_crash_at_any_point_of_a_push_rolls_forward(
        operations in any_operations(16),
        entries in any_entries(),
    ) {
        at_every_point(&operations, &entries, Fault::Crash);
    }

    #[test]
    fn a_crash_at_any_point_of_a_restore_rolls_forward(
        operations in any_operations(16),
        commands in prop::collection::vec(any_command(), 1..8),
    ) {
        restore_at_every_point(&operations, &commands);
    }

    #[test]
    fn a_failure_at_any_point_of_a_push_loses_and_leaks_nothing(
        operations in any_operations(16),
        entries in any_entries(),
    ) {
        at_every_point(&operations, &entries, Fault::Failure);
    }
}
